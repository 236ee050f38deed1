"""A timeline that is fed one step of made-up rows after another."""

import numpy as np

from bn_core.profile.accumulator import Accumulator
from bn_core.profile.groups import Room
from bn_core.steps import DAY, HOUR
from bn_engine import LayerConfig
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.monitor.alarm import documents
from bn_engine.monitor.alarm.subject import layer_subject
from bn_engine.monitor.alarm.timeline import Step, Timeline
from bn_engine.monitor.judging.subject import FeedId
from bn_engine.monitor.parts import Arrival, Served

MONDAY = 2801 * 7 * DAY + 4 * DAY  # midnight, UTC


def profile(rows, served=None):
    accumulator = Accumulator(Room(2048), seed=0)
    accumulator.add(rows)
    return accumulator.finished()["whole"].profile(0).having(served)


def part(rows, **sender):
    return Arrival(profile(rows), **sender)


def by_key(rows_by_key):
    whole = part(np.concatenate(list(rows_by_key.values())))
    return [whole, *(part(rows, key=key) for key, rows in rows_by_key.items())]


def by_source(rows_by_source):
    return [part(rows, source=source) for source, rows in rows_by_source.items()]


class Replay:
    def __init__(self, names=("x", "y"), step=HOUR, learning_steps=30, baseline=None, **settings):
        normal = None
        if baseline is not None:
            normal = profile(baseline, Served([0], np.array([baseline.mean(0), baseline.std(0)])))
        settings = AlarmSettings(step, learning_steps * step, **settings)
        config = LayerConfig.of(feature_names=names)
        self.timeline = Timeline(layer_subject("t", "", settings, config, baseline=lambda _: normal))
        self.step, self.now = step, MONDAY

    def send(self, rows, uptime=1):
        """One step: an array of rows, a list of parts, or None for silence. Returns the verdicts."""
        parts = rows if isinstance(rows, list) else [] if rows is None or not len(rows) else [part(rows)]
        verdicts = self.timeline.advance(Step(self.now, parts, uptime))
        self.now += self.step
        return verdicts

    def accept(self, label=""):
        """Accept the newest incident of the feed with this label."""
        row = [each for each in self.incidents if each.label == label and each.state == "open"][-1]
        self.timeline.accept_elsewhere(self.timeline.accept(FeedId(row.kind, row.label), row.id, self.now))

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
