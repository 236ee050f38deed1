"""A timeline that is fed one step of made-up rows after another."""

import numpy as np

from bn_engine import LayerConfig
from bn_engine.alarm_settings import DAY, HOUR, AlarmSettings
from bn_engine.monitor.alarm import documents
from bn_engine.monitor.alarm.subject import Normal, Subject
from bn_engine.monitor.alarm.timeline import Step, Timeline
from bn_engine.monitor.record.grouped_rows import GroupedRows
from bn_engine.monitor.sketch import Part, Served, Sketch

MONDAY = 2801 * 7 * DAY + 4 * DAY  # midnight, UTC


def sketch(rows, served=None):
    grouped = GroupedRows(rows.shape[1], 1 << 22)
    grouped.add([0], np.zeros(len(rows), np.intp), rows)
    return Sketch.of(grouped.finished().profile(0), served)


def part(rows, **sender):
    return Part(sketch(rows), **sender)


def by_key(rows_by_key):
    whole = part(np.concatenate(list(rows_by_key.values())))
    return [whole, *(part(rows, key=key) for key, rows in rows_by_key.items())]


def by_source(rows_by_source):
    return [part(rows, source=source) for source, rows in rows_by_source.items()]


class Replay:
    def __init__(self, names=("x", "y"), step=HOUR, learning_steps=30, baseline=None, **settings):
        normal = None
        if baseline is not None:
            normal = Normal(sketch(baseline), Served([0], np.array([baseline.mean(0), baseline.std(0)])))
        settings = AlarmSettings(step, learning_steps * step, **settings)
        layers = [("t", LayerConfig.of(feature_names=names))]
        self.timeline = Timeline(Subject("t", "", settings, layers, baseline=lambda _: normal))
        self.step, self.now = step, MONDAY

    def send(self, rows, complete=True):
        """One step: an array of rows, a list of parts, or None for silence. Returns the verdicts."""
        parts = rows if isinstance(rows, list) else [] if rows is None or not len(rows) else [part(rows)]
        verdicts = self.timeline.advance(Step(self.now, parts, complete))
        self.now += self.step
        return verdicts

    def repeat(self, steps, make):
        """Send so many steps, and return when the first began."""
        start = self.now
        for _ in range(steps):
            self.send(make())
        return start

    @property
    def incidents(self):
        subject = self.timeline.subject
        return [documents.stored(subject, incident) for incident in self.timeline.incidents.values()]

    @property
    def brief(self):
        """Each incident's feed, state and channels."""
        return [
            (each.label or each.kind, each.state, [channel["name"] for channel in each.details["channels"]])
            for each in self.incidents
        ]
