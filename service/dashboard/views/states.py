"""The one state of each layer, model, key and source, which every page, tally and search shows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from bn_core.names import key_of, label_of, matches, within
from bn_engine.core import Core
from bn_engine.monitor.drift.ranking import Ranked
from bn_engine.operations import alarm_list
from bn_engine.operations.alarm_list import AlarmLine
from bn_engine.operations.model_drift import ModelDrift
from bn_engine.store import alarms, incidents
from service.schemas.drift import model_line, ranking_line

T = TypeVar("T")

STATES = ("incident", "refused", "unfit", "paused", "learning", "watching", "idle")  # the first that applies counts
_URGENT = STATES[:4]
_TALLIED = ("refused", "unfit", "paused", "muted", "learning")


class Refusal(NamedTuple):
    operation: str
    status: int
    batches: int


@dataclass
class Row:
    """Something that has a state: an alarm's whole traffic, a whole model's layer, a key or a source."""

    kind: str  # "layer", "table" or "model"; or "member", "key" or "source" within one of those
    alarm: AlarmLine
    title: str
    layer: str | None  # whose page it has, if it has none of its alarm's
    marks: set[str] = field(default_factory=set)  # every state that applies, and "muted"
    remarks: list[str] = field(default_factory=list)

    @property
    def state(self) -> str:
        return next(state for state in STATES if state in self.marks)

    @property
    def address(self) -> dict[str, str | None]:
        if self.layer:
            return {"page": "layers", "name": self.layer}
        page = "models" if self.alarm.watches == "model" else "layers"
        part = {self.kind: self.title} if self.kind in ("key", "source") else {}
        return {"page": page, "name": self.alarm.name, **part}


class States:
    """The alarms that an API key may see, or only those about one name, at one moment."""

    def __init__(
        self,
        core: Core,
        visible: str,
        present: Sequence[Ranked],
        shown: Sequence[Ranked],
        refusals: Mapping[str, list[Refusal]],
        of: str | None = None,
    ) -> None:
        """`present` is the drift of the last few minutes, and `shown` that of the window on the page."""
        self._core, self._refusals = core, refusals
        self.alarms = alarm_list.lines(core, visible, of)
        self._by_name = {alarm.name: alarm for alarm in self.alarms}
        # Of the keys that have an alarm of their own, too.
        self._tables = {x: y for y in self.alarms if y.watches == "table" for x in y.layers if x in self._by_name}
        self._present, self._shown = ({entry.layer.name: entry for entry in own} for own in (present, shown))

    def whole(self, alarm: AlarmLine) -> Row:
        row = Row(alarm.watches, alarm, alarm.name, None)
        refused = self.refused(row)
        muted, learning = len(alarm.settings.muted), alarm.feeds["learning"]
        has_traffic = learning or alarm.feeds["watching"] or self._verdicts(alarm)
        applies = {"incident": alarm.open, "refused": refused, "unfit": self.unfit(row), "muted": muted}
        row.marks = {mark for mark, yes in applies.items() if yes}
        row.marks.add("idle" if alarm.state == "learning" and not has_traffic else alarm.state)
        if table := self._tables.get(alarm.name):
            row.marks |= self._part(table, "key", label_of(alarm.name), alarm.name).marks
        remarks = {
            f"{alarm.open:,} open": alarm.open > 1,
            f"{counted(sum(each.batches for each in refused), 'batch', 'batches')} refused": refused,
            "paused": "paused" in row.marks and row.state != "paused",
            f"{counted(learning, 'feed')} learning": learning and row.state != "learning",
            f"{counted(muted, 'channel')} muted": muted,
        }
        row.remarks = [remark for remark, yes in remarks.items() if yes]
        return row

    def parts(self, alarm: AlarmLine) -> Iterator[Row]:
        """Yield an alarm's layers or keys, and its sources. A key may lack a layer, or a feed."""
        layers = {label_of(layer): layer for layer in alarm.layers if alarm.watches == "table"}
        sources = (("source", source) for entry in self._verdicts(alarm) for source in entry.sources)
        if alarm.watches == "model":
            yield from self._members(alarm)
        known = {*(("key", label) for label in layers), *sources, *self._feeds[alarm.name], *self._troubled[alarm.name]}
        for kind, label in sorted(each for each in known if each[0] in ("key", "source")):
            row = self._part(alarm, kind, label, layers.get(label) if kind == "key" else None)
            if row.layer in self._tables:
                row.marks = self.whole(self._by_name[row.layer]).marks
            yield row

    def refused(self, row: Row) -> list[Refusal]:
        names = [row.layer] if row.layer else {row.alarm.name, *row.alarm.layers} if self._refusals else ()
        return [each for name in names for each in self._refusals.get(name, ())]

    def unfit(self, row: Row) -> Ranked | None:
        """Return a layer whose latest version would fit the pinned traffic clearly worse."""
        entries = [self._present.get(row.layer)] if row.layer else self._verdicts(row.alarm)
        return next((entry for entry in entries if entry and entry.latest_misfit), None)

    def document(self, row: Row) -> dict[str, Any]:
        size = counted(len(row.alarm.layers), "layer")
        kinds = {
            "layer": None,
            "table": "keyed table",
            "model": f"model of {size}",
            "member": f"layer of {row.alarm.name}",
        }
        return {
            "kind": row.kind,
            "title": row.title,
            "what": kinds.get(row.kind, f"{row.kind} of {row.alarm.name}"),
            "address": row.address,
            "state": row.state,
            "remarks": row.remarks,
            "drift": self._drift_of(row),
        }

    def overview(self, text: str, mark: str | None, model: str | None, limit: int) -> dict[str, Any]:
        """Return the tallies, and the rows that pass a search and a filter, the most urgent first."""
        wholes = [self.whole(alarm) for alarm in self.alarms if model is None or within(alarm.name, model)]
        tallies, rows = Counter(mark for row in wholes for mark in row.marks), list[Row]()
        for whole in sorted(wholes, key=self._urgency):
            rows.append(whole)
            if text or whole.alarm.name == model or (mark == "incident" and whole.alarm.open):
                parts = (row for row in self.parts(whole.alarm) if row.layer not in self._tables)
                rows += sorted(parts, key=self._urgency)
        return {
            "alarms": len(wholes),
            "open": sum(row.alarm.open for row in wholes),
            "tallies": {mark: tallies[mark] for mark in _TALLIED if tallies[mark]},
            **self.page(rows, text, mark, limit),
        }

    def page(self, rows: list[Row], text: str, mark: str | None, limit: int) -> dict[str, Any]:
        """Return the first rows that pass a search and a filter."""
        rows = searched(rows, text, lambda row: [row.title])
        passing = [row for row in rows if mark in (None, row.state) or (mark in _TALLIED and mark in row.marks)]
        return {"found": len(rows), "total": len(passing), "rows": [*map(self.document, passing[:limit])]}

    def keys(self, table: AlarmLine) -> list[Row]:
        keys = (row for row in self.parts(table) if row.kind == "key")
        return sorted(keys, key=lambda row: (self._urgency(row), row.title))

    def _part(self, alarm: AlarmLine, kind: str, label: str, layer: str | None) -> Row:
        troubled = self._troubled[alarm.name]
        state = self._feeds[alarm.name].get((kind, label), "learning" if kind == "source" else "idle")
        row = Row(kind, alarm, key_of(label) if kind == "key" else label, layer)
        row.marks.add("paused" if alarm.state == "paused" else "idle" if state == "retired" else state)
        row.remarks = ["the whole feed has an incident"] * (("whole", "") in troubled)
        return self._marked(row, (kind, label) in troubled)

    def _marked(self, part: Row, has_incident: bool) -> Row:
        own = {"refused": self.refused(part), "unfit": self.unfit(part)} if part.layer else {}
        part.marks.update(mark for mark, applies in {"incident": has_incident, **own}.items() if applies)
        return part

    def _members(self, alarm: AlarmLine) -> Iterator[Row]:
        """A layer has its model's state, but only the incidents that name it, or that name no layer."""
        with self._core.database.reading() as session:
            wanted = incidents.Filter(name=alarm.name, open_only=True)
            found = incidents.search(session, wanted, alarm.open) if alarm.open else []
        named = [{channel["layer"] for channel in each.details["channels"]} for each in found]
        calm = self.whole(alarm).marks - {"incident", "refused", "unfit"}
        for layer in alarm.layers:
            is_troubled = any(layer in own or not own for own in named)
            yield self._marked(Row("member", alarm, layer, layer, {*calm}), is_troubled)

    def _verdicts(self, alarm: AlarmLine, is_shown: bool = False) -> list[Ranked]:
        names = alarm.layers if alarm.watches == "model" else [alarm.name]
        return [*filter(None, map((self._shown if is_shown else self._present).get, names))]

    def _urgency(self, row: Row) -> int:
        """Rows of one urgency stay in the order of their names, so that a refresh does not shuffle them."""
        state = row.state
        return _URGENT.index(state) if state in _URGENT else len(_URGENT) + (state == "idle")

    def _drift_of(self, row: Row) -> dict[str, Any] | None:
        """Drift is a measurement under the state."""
        if row.kind == "model":
            verdicts = self._verdicts(row.alarm, is_shown=True)
            return model_line(ModelDrift.of(row.title, True, verdicts)) if verdicts else None
        entry = None if row.kind == "source" else self._shown.get(row.layer or row.title)
        return ranking_line(entry) if entry and (row.layer or row.kind != "key") else None

    @cached_property
    def _feeds(self) -> Mapping[str, dict[tuple[str, str], str]]:
        names, found = [alarm.name for alarm in self.alarms], defaultdict[str, dict[tuple[str, str], str]](dict)
        with self._core.database.reading() as session:
            for name, kind, label, state in alarms.sources_and_keys(session, min(names), max(names)):
                found[name][kind, label] = state
        return found

    @cached_property
    def _troubled(self) -> Mapping[str, set[tuple[str, str]]]:
        found = defaultdict[str, set[tuple[str, str]]](set)
        with self._core.database.reading() as session:
            for name, kind, label in incidents.open_feeds(session):
                found[name].add((kind, label))
        return found


def searched(rows: list[T], text: str, names_of: Callable[[T], Sequence[str]]) -> list[T]:
    """Return the rows that a search finds. One whose name is exactly the text comes first."""
    if not (exact := text.strip().casefold()):
        return rows
    found = (row for row in rows if matches(text, *names_of(row)))
    return sorted(found, key=lambda row: exact not in map(str.casefold, names_of(row)))


def counted(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
