"""Fitting a layer to a whole table: its statistics, its baseline, its keys, what is usual and a tag, in one commit."""

from dataclasses import replace as replaced

from bn_core.errors import Conflict, InvalidInput
from bn_core.names import check_name, check_tag
from bn_core.profile.profile import Profile
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.wholes import is_key_of
from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.errors import naming
from bn_engine.layers.averaging import fold
from bn_engine.layers.baseline import FEWEST_ROWS
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer
from bn_engine.layers.shards import merge_shards, require_enough
from bn_engine.monitor.judging.lineages import Fit
from bn_engine.monitor.score import batch_shift
from bn_engine.operations import alarms, baselines, writes
from bn_engine.operations.changes import Change, Described
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.keyed_tables import drop_order, is_keyed_table, key_config, require_tag_stays_whole
from bn_engine.operations.measured_table import MeasuredTable
from bn_engine.operations.model_writes import Drafts, ModelOutcome, on_model, tag_all
from bn_engine.store.layers import Head


class TableFit:
    """Commit `write`, then `finish`. The long work is done when this is made, outside the transaction."""

    def __init__(
        self,
        core: Core,
        name: str,
        table: MeasuredTable,
        once: Conditions,
        *,
        replace: bool = False,
        tag: str | None = None,
        as_admin: bool = True,
    ) -> None:
        """`replace` drops the statistics of earlier data. Moving a tag, or changing a set step, needs `as_admin`."""
        check_name(name)
        if tag is not None:
            check_tag(tag)
        self._core, self._name, self._table, self._once = core, name, table, once
        self._replace, self._tag, self._as_admin = replace, tag, as_admin
        self._profiles = {name: merge_shards(table.config, [table.whole])}
        if table.by_key:
            keys, groups = table.by_key.labels, table.by_key
            if len(set(keys)) < len(keys):
                raise InvalidInput("invalid_value", "two keys differ only in the spaces around them; strip those")
            # A key without a value has nothing to teach, and the table's own layer serves it.
            self._profiles |= {key: groups.profile(at) for at, key in enumerate(keys) if groups.moments[at].any()}
        for layer, profile in self._profiles.items():
            with naming(layer):
                require_enough(table.config, profile.moments)
        self.keys_left_alone = 0  # known once it is committed
        self.lessons = None
        if table.history and table.step:
            self.lessons = alarms.lessons_of(core, name, table.config, table.history, table.step, as_admin)

    @property
    def write(self) -> Write[ModelOutcome]:
        return on_model(self._name, self._apply, self._once, self._profiles.keys())

    def finish(self, outcome: ModelOutcome) -> Layer:
        """Return the version that the table's own layer made."""
        layer = next(layer for layer in outcome.layers if layer.name == self._name)
        if not outcome.replayed:
            self._core.on_rows(layer, "train", self._profiles[self._name].rows)
        return layer

    @property
    def keys(self) -> int:
        return len(self._profiles) - 1

    def _apply(self, drafts: Drafts, members: list[Head]) -> bool:
        own = drafts[self._name]
        is_new = own.head.layer is None
        strangers = [head for head in members if self._once.key not in drafts[head.name].receipts]
        if is_new and strangers and self._table.by_key and not self._replace:
            raise Conflict(
                "config_conflict",
                f"there is no layer {self._name!r}, but there are layers under it, such as {strangers[0].name!r}, "
                "which its keys would add to; replace them, or delete the model first",
            )
        if is_keyed_table(own.head, members, gets_keys=bool(self._table.by_key)):
            drop_order(drafts, self._name, members)
        if own.head.place and self._table.by_key:
            raise Conflict("model_conflict", f"layer {self._name!r} is part of a whole model, so it can have no keys")
        # A repeat gets here only if some layers have been deleted since. It leaves the others alone.
        pending = [name for name in self._profiles if self._once.key not in drafts[name].receipts]
        is_first_time = self._name in pending
        self._create_layers(drafts)
        parent = own.layer.lineage
        for name, profile in self._profiles.items():
            table = None if name == self._name else own.layer.config
            change = _replacing(profile) if self._replace else _adding(profile, table)
            self._update(drafts, name, _starting_a_lineage(change) if self.lessons and name == self._name else change)
        # Nothing marks a key's layer. So without keys, the layers under this one are not taken for any.
        others = [head.name for head in members if head.name not in self._profiles and is_key_of(own.head, head)]
        self.keys_left_alone = 0 if self._table.by_key else len(others)
        absent_keys = others if self._table.by_key and is_first_time else []
        for name in absent_keys if self._replace else ():
            if drafts[name].layer.state.count.any() or drafts[name].layer.baseline:
                self._update(drafts, name, _forgetting)
        if is_first_time and self._table.watchlist:
            alarms.watch_categories(self._core, own, self._table.watchlist)
        if self.lessons and self._table.step and is_first_time:
            fit = Fit(own.layer.lineage, parent, adds=not self._replace)
            alarms.teach(self._core, own, self.lessons, self._table.step, fit, self._as_admin)
        if self._tag is not None:
            if not self._table.by_key:
                require_tag_stays_whole(own.head, self._tag, own.layer, members)
            tag_all(drafts, [*pending, *absent_keys], self._tag, True, self._as_admin)
        return is_new

    def _create_layers(self, drafts: Drafts) -> None:
        own, config = drafts[self._name], self._table.config
        new = [name for name in self._profiles if drafts[name].head.layer is None]
        if new:
            own.ledger.require_room(len(new))
        of_keys = key_config(own.head.layer.config if own.head.layer else config)
        for name in new:
            drafts[name].create(config if name == self._name else of_keys)
        for name in self._profiles:
            if not drafts[name].layer.config.reads_batches_like(config):
                remedy = "fit it again" if name == self._name else "delete it"
                raise Conflict("config_conflict", f"layer {name!r} has other channels than the table; {remedy}")

    def _update(self, drafts: Drafts, name: str, change: Change) -> None:
        with naming(name):
            writes.update(name, change, self._once).apply(drafts)


def _adding(profile: Profile, table: LayerConfig | None) -> Change:
    """Too few rows for a baseline only update the statistics. `table` is the config of a key's table."""

    def learn(draft: Draft) -> Layer:
        layer = draft.layer
        return writes.learnt(layer, key_config(table, layer.config) if table else layer.config, profile.moments)

    return Described(baselines.extending(learn, profile) if profile.rows >= FEWEST_ROWS else learn, "moments", {})


def _replacing(profile: Profile) -> Change:
    def change(draft: Draft) -> Layer:
        earlier = draft.layer
        # A moving average would keep nine tenths of its starting values.
        pooling = earlier.config.model_copy(update={"averaging": "exact"})
        state = fold(pooling, earlier.state.reset(), profile.moments)
        layer = earlier.next(state, batch_shift=batch_shift(earlier, profile.moments))
        if profile.rows < FEWEST_ROWS:
            return replaced(layer, baseline=None)
        return baselines.with_baseline(layer, profile, layer.yardstick, "the table")

    return Described(change, "moments", {})


def _starting_a_lineage(change: Change) -> Change:
    def start(draft: Draft) -> Layer:
        layer = change(draft)
        return replaced(layer, lineage=layer.version)

    return Described(start, "moments", {})


_forgetting: Change = Described(lambda draft: replaced(writes.resetting(draft), baseline=None), "reset", {})
