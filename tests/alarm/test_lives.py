"""Whatever a feed has been through, each fault opens one incident that names it, and nothing else opens any."""

import numpy as np
import pytest

from bn_cli.tables.backtest import history_of
from bn_core.profile.accumulator import Accumulator, Keys
from bn_engine import LayerConfig
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.monitor.alarm import documents, replay
from bn_engine.monitor.alarm.subject import layer_subject
from tests.alarm.life import CONFIG, LEARNING, Act, Life, Player, played, shrunk

STEPS = 60  # after the first week. That is ten days to two months


@pytest.mark.parametrize("seed", range(24))
def test_a_life(seed):
    life = Life.of(seed, STEPS)
    player, failure = played(life)
    assert failure is None, shrunk(life)
    assert player.tally["steps"] == life.steps


def assert_a_backtest_agrees(player):
    step, measuring = player.life.step, Accumulator(seed=0)
    for start, keys, rows in player.sent:
        measuring.add(rows, np.full(len(rows), start), Keys.of(keys.tolist()))
    history, until = history_of(measuring.finished(), step), player.first + LEARNING
    subject = layer_subject("t", "", AlarmSettings(step, LEARNING), LayerConfig.of(**CONFIG))
    timeline, _ = replay.taught(subject, history, until)
    for each in replay.steps_of(history, step, until):
        replay.judge(timeline, each)
    backtest = [documents.stored(subject, each) for each in timeline.incidents.values()]
    agreed_until = min([history.last, *(each.ends_at for each in backtest if each.ended_by == "lasting")])

    def essence(incidents):
        return sorted(
            (x.opened_at, x.label, x.starts_at, x.what, min(x.ends_at or np.inf, agreed_until - 3 * step))
            for x in incidents
            if x.opened_at <= agreed_until
        )

    assert essence(backtest) == essence(player.world.incidents()) != []


@pytest.mark.parametrize("seed", range(100, 106))
@pytest.mark.slow
def test_a_backtest_agrees_with_a_life_up_to_its_first_lasting_change(seed):
    assert played(Life.of(seed, STEPS, is_plain=True), assert_a_backtest_agrees)[1] is None


def test_a_failing_life_shrinks_to_the_act_that_breaks_it(monkeypatch):
    monkeypatch.setattr(Player, "backfill", lambda player, _: player.world.patch("t", paused_until=1e12) or "paused")
    acts = [Act(9, "restart", 0), Act(10, "backfill", 0), Act(11, "jump_clock", 0), Act(12, "spoil", 0)]
    story = shrunk(Life(2, 86_400, 30, [*acts, Act(20, "mend", 0)])).splitlines()
    assert [line.split()[1] for line in story[1:]] == ["backfill", "spoil", "no"]
