"""Months of a keyed table's life on the real engine and store, and what the alarm owes it.

A life is a seed and a list of acts. An act that makes no sense when its turn comes is left out, so any part of a life
is a life too, and a failing one can be shrunk. `python -m tests.alarm.life FIRST_SEED SECONDS` plays many.
"""

import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from bn_core.names import key_layer
from bn_core.profile.accumulator import Accumulator, Keys
from bn_core.profile.groups import Groups
from bn_core.steps import DAY, HOUR, WEEK
from bn_engine import LayerConfig, Pin
from bn_engine.layers.batch import Batch
from bn_engine.monitor.record.series import Series
from bn_engine.operations import keyed, model_writes
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.fitting import TableFit
from bn_engine.operations.measured_table import MeasuredTable
from bn_engine.store import alarms
from tests.alarm.moved_clock import World

COLUMNS = ["price", "rating", "weight"]
CONFIG = {"feature_names": COLUMNS, "missing": "skip", "averaging": "exact"}
ROWS = 150  # of one source in an average step
LEARNING = WEEK
ODDS = {"spoil": 6, "silence": 2, "mend": 7, "accept": 2, "mute": 1, "fit": 2, "roll_out": 2, "roll_back": 1}
ODDS |= {"rename_sources": 1, "rename_keys": 0.5, "restart": 2, "backfill": 1, "jump_clock": 1}
PLAIN_ACTS = ("spoil", "silence", "mend")  # that a file can hold too


class Act(NamedTuple):
    step: int
    name: str
    seed: int


class Life(NamedTuple):
    seed: int
    step: int
    steps: int
    acts: list[Act]
    is_plain: bool = False  # no fit, source or tag, so that a backtest can be given the same rows

    @classmethod
    def of(cls, seed, steps=150, is_plain=False):
        rng, names = np.random.default_rng(seed), PLAIN_ACTS if is_plain else list(ODDS)
        odds, step = np.array([ODDS[name] for name in names]), int(rng.choice([4, 6, 12, 24])) * HOUR
        first = LEARNING // step + 3
        times = np.sort(rng.integers(first, first + steps, steps // 4)).tolist()
        acts = [Act(at, str(rng.choice(names, p=odds / odds.sum())), int(rng.integers(1 << 30))) for at in times]
        return cls(seed, step, first + steps + 5, acts, is_plain)


@dataclass
class Fault:
    how: str  # "×100", "null", "stuck", "silent" or "new keys"
    column: str | None
    kind: str  # "whole", "source" or "key"
    label: str
    may_be_whole: bool  # its own feed is still learning, so the whole feed may answer for it
    began: int = 0
    steps: int = 0  # in which it could show, since it began or was mended
    incident: str | None = None
    is_mended: bool = False
    share: float = 1  # of the next step's rows have it, since a fault begins and ends within a step

    def covers(self, source, keys):
        return keys == self.label if self.kind == "key" else np.full(len(keys), self.label in ("", source))


class Version(NamedTuple):
    tag: str
    units: dict  # by kind, label and column: the factors that are usual under it


class Player:
    """Plays one life, and fails at the first step in which the alarm does not do what it owes."""

    def __init__(self, life, world):
        self.life, self.world, self.tally = life, world, Counter()
        self.sources, self.keys = [None] if life.is_plain else ["s0", "s1", "s2"], ["k0", "k1", "k2", "k3"]
        self.faults, self.known, self.muted, self.sent, self.story = [], set(), [], [], []
        self.free_at, self.learnt_at = Counter(), Counter()  # the step from which a column or a kind of feed is so
        self.versions, self.outdated, self.is_pinned = [], set(), life.seed % 2 == 1 and not life.is_plain
        self.serving, self.leaving, self.number, self.rows_factor = Version("", {}), None, 0, 1

    def play(self, after_step=lambda: None):
        world, life = self.world, self.life
        if life.is_plain or life.seed % 4 == 0:
            world.create("t", LEARNING // life.step, **CONFIG)
            world.engine.observe("t", self._rows(np.random.default_rng(life.seed), 0, None, {})[1])
        else:
            self.teach({}, replace=False, rng=np.random.default_rng(life.seed))
            self.serving = self.versions[0]
        self.first = int(world.now // life.step * life.step)
        for self.number in range(life.steps):
            before, self.rows_factor = world.now, 1
            for act in (act for act in life.acts if act.step == self.number):
                if told := getattr(self, act.name)(np.random.default_rng(act.seed)):
                    self.story.append(f"{self.number}: {act.name} {told}")
                    self.tally[act.name] += 1
            self.send(np.random.default_rng([life.seed, self.number]))
            world.skip(before + life.step - world.now)
            self._check()
            after_step()
        return self.tally

    def spoil(self, rng):
        taken = {fault.column for fault in self.faults} | {*self.muted}
        columns = [name for name in COLUMNS if name not in taken and self.free_at[name] <= self.number]
        if columns and not any(fault.column is None for fault in self.faults) and self.free_at["rows"] <= self.number:
            kinds = ["whole", "key"] if self.life.is_plain else ["whole", "source", "key"]
            return self._begin(str(rng.choice(["×100", "null", "stuck"])), str(rng.choice(columns)), kinds, rng)
        return None

    def silence(self, rng):
        is_settled = all(fault.incident and fault.column and not fault.is_mended for fault in self.faults)
        kinds = ["whole"] + [kind for kind in ("source", "key") if self.learnt_at[f"{kind} rows"] <= self.number]
        kinds = [kind for kind in kinds if kind != "source" or len(self.sources) > 2]
        is_settled &= not any(fault.may_be_whole for fault in self.faults)  # a silence could mend the whole feed
        if is_settled and self.free_at["rows"] <= self.number:
            return self._begin("silent", None, kinds, rng)
        return None

    def mend(self, rng):
        if fault := _one_of(rng, [x for x in self.faults if x.incident and not x.is_mended]):
            fault.is_mended, fault.steps, fault.share = True, 0, rng.choice([0, 0.5])
            self.keys = self.old_keys if fault.how == "new keys" else self.keys
            return fault
        return None

    def accept(self, rng):
        """Only an incident that is all a change of unit, a source that is gone, or new keys."""
        fault = _one_of(rng, [fault for fault in self.faults if fault.incident])
        together = [each for each in self.faults if fault and each.incident == fault.incident]
        is_fine = [(x.how in ("×100", "new keys") or (x.how, x.kind) == ("silent", "source")) for x in together]
        others = [each for each in self.faults if each.how == "silent" and each is not fault]
        if not together or not all(is_fine) or others or self.leaving or any(x.is_mended for x in together):
            return None
        if fault.how == "silent" and len(self.faults) > 1:
            return None
        self.world.accept(self._incidents()[fault.incident])
        for each in together:
            self._forget(each)
            if each.how == "×100":
                self.outdated.add(self.serving.tag)
                place = each.kind, each.label, each.column
                self.serving.units[place] = self.serving.units.get(place, 1) * 100
            elif each.how == "silent":
                self.sources.remove(each.label)
        return together

    def mute(self, rng):
        column = str(rng.choice(COLUMNS))
        self.muted = [] if self.muted else [column]
        self.world.patch("t", muted=tuple(self.muted))
        for fault in [fault for fault in self.faults if fault.column in self.muted]:
            self._forget(fault)
        return str(self.muted)

    def fit(self, rng):
        """A candidate, perhaps in a new unit. Traffic that is not pinned is served by it at once."""
        units, is_replacing = dict(self.serving.units), bool(rng.random() < 0.7)
        if not self.is_pinned and not self._is_settled():
            return None
        if not is_replacing and self.versions and self.versions[-1] is not self.serving:
            return None
        if is_replacing and not self.faults and rng.random() < 0.5:
            units["whole", "", "weight"] = units.get(("whole", "", "weight"), 1) * 1000
        self.teach(units, is_replacing, rng)
        if not self.is_pinned:
            self._serve(self.versions[-1])
        return f"{self.versions[-1]} replace={is_replacing}"

    def roll_out(self, rng):
        if self.is_pinned and self.versions[-1] is not self.serving and self._is_settled():
            self.leaving = (self.serving, self.number, int(rng.choice([0, 1, 4])))
            return self._serve(self.versions[-1])
        return None

    def roll_back(self, rng):
        """Not to a version under which a new unit was accepted, since its statistics are those of the old one."""
        may_return = len(self.versions) > 1 and self.versions[-2].tag not in self.outdated
        if may_return and self.serving is self.versions[-1] and self._is_settled():
            self.versions.pop()
            for kind in [kind for kind in ("source", "key") if self.learnt_at[kind]]:  # a new name may not know it
                self.learnt_at[kind] = self.number + (LEARNING + DAY) // self.life.step + 4
            self.world.engine.commit(model_writes.rollback("t", self.versions[-1].tag, Conditions()))
            return self._serve(self.versions[-1])
        return None

    def rename_sources(self, rng):
        if self._may_rename("source"):
            renamed = rng.permutation(self.sources)[: rng.choice([1, 3])]
            self.sources = [f"{name}.{self.number}" if name in renamed else name for name in self.sources]
            return self._have_new_names("source", self.sources)
        return None

    def rename_keys(self, rng):
        if self._may_rename("key") and not self.faults:
            self.old_keys = self.keys
            self.keys = [f"K{place}-{self.number}" if place < 2 else key for place, key in enumerate(self.keys)]
            self.faults.append(Fault("new keys", None, "whole", "", False, self.number))
            return self._have_new_names("key", self.keys)
        return None

    def restart(self, rng):
        self.world.stop(self.world.engine)
        self.world.now += (seconds := int(rng.choice([3, 300])))
        self.world.engine = self.world.start()
        self.world.skip(0)
        return f"{seconds} s"

    def backfill(self, rng):
        self.rows_factor = 8
        return "×8"

    def jump_clock(self, rng):
        self.world.error = error = int(rng.choice([DAY, -DAY, 120, 400 * DAY]))
        self.world.skip(5)
        self.world.error = 0
        return f"{error} s"

    def _is_settled(self):
        """Whether the version may change: a change of unit during a fault would leave the fault in doubt."""
        same_units = all(version.units == self.serving.units for version in self.versions[-2:])
        return not self.leaving and (not self.faults or (same_units and all(x.incident for x in self.faults)))

    def _may_rename(self, kind):
        has_own_unit = any(x[0] == kind for version in [self.serving, *self.versions] for x in version.units)
        is_troubled = any(fault.kind == kind or fault.column is None for fault in self.faults)
        return not (has_own_unit or is_troubled) and max(self.free_at["rows"], self.learnt_at[kind]) <= self.number

    def _have_new_names(self, kind, names):
        self.learnt_at[kind] = self.learnt_at[f"{kind} rows"] = self.number + LEARNING // self.life.step + 4
        self.free_at["rows"] = self.number + 3
        return names

    def _serve(self, version):
        self.serving = version
        return version.tag

    def _begin(self, how, column, kinds, rng):
        kind = str(rng.choice(kinds))
        label = str(rng.choice({"whole": [""], "source": self.sources, "key": self.keys}[kind]))
        self.faults.append(Fault(how, column, kind, label, self.learnt_at[kind] > self.number, self.number))
        self.faults[-1].share = rng.choice([1, 0.5])
        return self.faults[-1]

    def _forget(self, fault):
        self.faults.remove(fault)
        self.free_at[fault.column or "rows"] = self.number + 3
        for kind in (kind for kind, learnt_at in self.learnt_at.items() if learnt_at > fault.began):
            self.learnt_at[kind] = self.number + (LEARNING + DAY) // self.life.step + 4  # it could not learn meanwhile

    def _rows(self, rng, start, source, units, factor=1.0):
        """Busy by day and on weekdays, with prices that follow the hour and the key."""
        hours = start + rng.random(round(2 * ROWS * factor * (3 if source is None else 1))) * self.life.step
        daily, is_weekend = np.sin(2 * np.pi * hours / DAY), (hours // DAY + 3) % 7 >= 5
        is_kept = rng.random(len(hours)) < (0.6 + 0.3 * daily) * np.where(is_weekend, 0.7, 1)
        places, daily = rng.integers(len(self.keys), size=is_kept.sum()), daily[is_kept]
        price = rng.normal(100 + 20 * daily + 10 * is_weekend[is_kept], 10) * (1 + places / 4)
        rows = np.c_[price, rng.normal(4, 0.3, len(places)), rng.lognormal(1, 0.4, len(places))]
        keys = np.array(self.keys)[places]
        for (kind, label, column), unit in units.items():
            rows[Fault("", column, kind, label, False).covers(source, keys), COLUMNS.index(column)] *= unit
        return keys, rows

    def teach(self, units, replace, rng):
        step, measuring = self.life.step, Accumulator(seed=0)
        now = int(self.world.now // step * step)
        for start in range(now - 4 * WEEK, now, step):
            keys, rows = map(
                np.concatenate, zip(*(self._rows(rng, start, x, units) for x in self.sources), strict=True)
            )
            measuring.add(rows, np.full(len(rows), start), _as_keys(keys))
        whole, *others = measuring.finished().values()
        table = MeasuredTable.of(LayerConfig.of(**CONFIG), whole.shard(0), Groups.chained(others), step)
        self.versions.append(Version(f"v{self.number}-{self.tally['fit']}", units))
        fit = TableFit(self.world.engine, "t", table, Conditions(), replace=replace, tag=self.versions[-1].tag)
        self.world.engine.commit(fit.write)

    def send(self, rng):
        engine, start, shares = self.world.engine, self.first + self.number * self.life.step, [(self.serving, 1)]
        if self.leaving:
            version, since, steps = self.leaving
            moved = (self.number - since + 1) / (steps + 1)
            shares, self.leaving = [(self.serving, moved), (version, 1 - moved)], self.leaving if moved < 1 else None
        for source, (version, share) in ((source, each) for source in self.sources for each in shares):
            keys, rows = self._rows(rng, start, source, version.units, share * self.rows_factor)
            for fault in self.faults:
                covered = fault.covers(source, keys) & (rng.random(len(keys)) < fault.share)
                if fault.how == "silent":
                    keys, rows = keys[~covered], rows[~covered]
                elif fault.column:
                    column = rows[:, COLUMNS.index(fault.column)]
                    column[covered] = {"×100": column[covered] * 100, "null": np.nan, "stuck": 7.0}[fault.how]
            if len(rows):
                grouping, tag = _as_keys(keys), version.tag if self.is_pinned else None
                own, layers = keyed.layers_of(engine, "t", grouping.labels, tag)
                batch = Batch(rows.copy(), own.config)
                keyed.infer(engine, own, layers, batch, grouping, 30, Series(Pin(tag), source))
                self.sent += [(start, keys, rows)] * self.life.is_plain

    def _incidents(self):
        return {incident.id: incident for incident in self.world.incidents()}

    def _check(self):
        incidents, engine = self._incidents(), self.world.engine
        with engine.database.reading() as session:
            judged_until = alarms.read(session, "t").judged_until
        is_up_to_date = judged_until == self.first + (self.number + 1) * self.life.step
        assert is_up_to_date or engine.blindness.why("judging"), "it judges nothing, and says that it is fine"
        silences = [x for x in self.faults if x.how == "silent" and not x.is_mended]
        for fault in list(self.faults):
            fault.share = float(not fault.is_mended)
            fault.steps += not any(x is not fault and x.label in ("", fault.label) for x in silences)
            naming = [each.id for each in incidents.values() if each.ends_at is None and _names(each, fault)]
            fault.incident = fault.incident or next(iter(naming), None)
            if not fault.is_mended:
                assert naming or (fault.incident is None and fault.steps < 2), f"no open incident names {fault}"
            elif fault.incident not in naming:
                self._forget(fault)
            else:
                assert fault.steps < 4, f"the incident outlasts {fault}"
        self.known |= {fault.incident for fault in self.faults if fault.incident}
        for incident in (each for each in incidents.values() if each.id not in self.known):
            raise AssertionError(f"no fault accounts for: {incident.details['summary']}")
        self.tally["steps"] += 1
        self.tally["incidents"] = len(self.known)


def _names(incident, fault):
    is_own = (incident.kind, incident.label) == (fault.kind, fault.label)
    if not (is_own or (fault.may_be_whole and incident.kind == "whole")):
        return False
    if fault.column is None:
        reasons = ["new_values"] if fault.how == "new keys" else ["silent", "volume"] if fault.steps < 2 else ["silent"]
        return bool({*reasons} & {*incident.details["present_reasons"]})
    return any(x["name"] == fault.column and x["until"] is None for x in incident.details["channels"])


def _one_of(rng, items):
    return items[rng.integers(len(items))] if items else None


def _as_keys(keys):
    distinct, codes = np.unique(keys, return_inverse=True)
    return Keys.of([key_layer("t", key) for key in distinct.tolist()], codes)


def played(life, then=lambda player: None):
    """Return the player after its life, and what went wrong, if anything."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        world = World(f"{folder}/store.db", monkeypatch, life.step)
        world.now = (3000 * 7 + life.seed % 7) * DAY + 1.0
        with world:
            player = Player(life, world)
            try:
                player.play()
                then(player)
            except AssertionError as error:
                return player, str(error)
            return player, None


def shrunk(life):
    """Return the story of a short life that fails as this one does."""
    player, failure = played(life)
    life = life._replace(steps=player.number + 1, acts=[act for act in life.acts if act.step <= player.number])
    size = max(len(life.acts) // 2, 1)
    while size:
        for at in reversed(range(0, len(life.acts), size)):
            shorter = life._replace(acts=life.acts[:at] + life.acts[at + size :])
            other, reason = played(shorter)
            if reason and reason[:16] == failure[:16]:
                life, player, failure = shorter._replace(steps=other.number + 1), other, reason
        size //= 2
    return "\n".join([f"seed {life.seed}, a step of {life.step} s", *player.story, f"{player.number}: {failure}"])


if __name__ == "__main__":
    seed, until, totals = int(sys.argv[1]), time.monotonic() + float(sys.argv[2]), Counter()
    while time.monotonic() < until:
        player, failure = played(Life.of(seed))
        totals.update(player.tally + Counter(lives=1, failed=bool(failure)))
        if failure:
            print(f"seed {seed}, step {player.number}: {failure}", flush=True)
        seed += 1
    print(dict(totals))
