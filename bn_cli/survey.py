"""What a command knows of a file once it has measured it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from bn_cli.display import print_line
from bn_client.fit.summary import LayerTable, Summary
from bn_core.profile.shard import Shard
from bn_core.times.clock_changes import Occupancy
from bn_engine.layers.config import LayerConfig


@dataclass(frozen=True)
class Survey:
    """A file's summary, and what else a command tells of the file."""

    summary: Summary
    config: LayerConfig
    table: LayerTable
    left_out: Sequence[tuple[str, str]] = ()
    labels: Mapping[int, str] = field(default_factory=dict)  # each channel's column number, if there is no header
    empty_rows: int = 0  # that were left out, without a word from the caller
    occupancy: Occupancy | None = None  # if it has a time column

    @classmethod
    def of(cls, summary: Summary, config: LayerConfig | None, settings: Mapping[str, Any], **more: Any) -> "Survey":
        config = config or LayerConfig.of(**summary.new_config(settings))
        return cls(summary, config, summary.for_layer(vars(config)), **more)

    @cached_property
    def whole(self) -> Shard:
        return self.table.splits["whole"].shard(0, self.summary.samples)

    @cached_property
    def shards_by_key(self) -> dict[str, Shard]:
        groups = self.table.splits["keys"]
        return {key: groups.shard(group) for key, group in groups.by_label().items()}

    @property
    def unchosen(self) -> Sequence[int]:
        """The channels that `--columns` leaves out."""
        return self.table.splits["whole"].unchosen

    def title(self, channel: int) -> str:
        """Return what to call a channel's column."""
        return self.config.feature_name(channel) or self.labels.get(channel, str(channel))

    def column_notes(self) -> list[str]:
        """Say which columns were left out, and which are categories."""
        lines = [f"Left out {name!r}: {reason}" for name, reason in self.left_out]
        watchlist = self.table.categories.watchlist
        if named := [name for name, known in watchlist.items() if known is not None]:
            lines.append(f"Watched as categories: {', '.join(map(repr, named))}")
        if private := [name for name, known in watchlist.items() if known is None]:
            names = ", ".join(map(repr, private))
            lines.append(f"Watched only for missing and stuck values, since they may be ids or free text: {names}")
        return lines

    def print_left_out(self) -> None:
        for line in self.column_notes():
            print_line(line)
