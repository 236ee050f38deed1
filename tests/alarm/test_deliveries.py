"""A job's files, checked one by one."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

from bn_cli import main
from bn_client import Client, InvalidInput
from bn_client.fit.body import delivery_body
from bn_client.fit.summarizing import summarize
from tests.alarm.test_routes import fits_the_document
from tests.client.proxy import Proxy, drop_answer
from tests.support.api import SAFETENSORS, ok, unique_name
from tests.support.programs import eventually
from tests.support.server import Server
from tests.support.trips import BY_DAY, FAULTS, date, day, trips


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def history():
    return summarize(trips(35), **BY_DAY, categories=["zip"])


@pytest.fixture
def name(client, history):
    return client.fit(unique_name(), history).name


def states(client, name):
    return [(each.start.day, each.state, each.reasons) for each in client.incidents(name)[::-1]]


def test_days_that_are_checked_one_by_one_get_the_backtests_verdicts(client, name, tmp_path, capsys):
    faults = dict(zip(range(37, 200, 5), (spoil for spoil, _, _ in FAULTS.values()), strict=False))
    days = {number: faults.get(number, lambda x: x)(day(number)) for number in range(35, max(faults) + 5)}
    pd.concat([trips(35), *days.values()]).to_csv(tmp_path / "all.csv", index=False)
    flags = ["--time", "when", "--step", "1d", "--categories", "zip", "--learning", "35d", "--json"]
    main(["backtest", str(tmp_path / "all.csv"), *flags])
    expected = [(x["start"][:10], x["reasons"]) for x in json.loads(capsys.readouterr().out)["incidents"]]
    verdicts = {number: client.check(name, rows, at=date(number)) for number, rows in days.items()}
    assert {number for number, verdict in verdicts.items() if verdict.unusual is not False} == faults.keys()
    assert [(f"{x.start:%F}", x.reasons) for verdict in verdicts.values() for x in verdict.incidents] == expected
    assert {(each.delivery, each.ended_by) for each in client.incidents(name)} == {(True, "mended")}


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (day(36)[:150], "the rows have fallen"),
        (pd.concat([day(36), day(100)]), "the largest usual step had"),
        (pd.concat([day(36)] * 2), "copies of others"),
        (day(35), "the rows are the same as in the step before"),
    ],
    ids=["half", "two days", "doubled", "yesterday's"],
)
def test_the_command_exits_with_3_and_a_mended_file_takes_its_place(
    server, client, name, tmp_path, capsys, rows, words
):
    def check(rows, number):
        rows.to_csv(tmp_path / "day.csv", index=False)
        status = main(["check", name, str(tmp_path / "day.csv"), "--at", f"{date(number):%F}", "--url", server.url])
        return status, capsys.readouterr().out

    assert check(day(35), 35) == (0, "The delivery of 290 rows for 2021-02-08 00:00:00 UTC is usual.\n")
    status, output = check(rows, 36)
    assert (status, words in output) == (3, True), output
    assert check(day(36), 36)[0] == 0
    assert [each.state for each in client.incidents(name)] == ["ended"]
    assert check(day(37), 37)[0] == 0


def test_a_retry_counts_once_from_many_jobs_and_after_a_lost_answer(server, client, name):
    broken = FAULTS["shuffled"][0](day(35))
    with Proxy(server.url) as proxy, Client(proxy.url) as job, ThreadPoolExecutor(4) as jobs:
        proxy.faults.append(drop_answer())
        orders = (broken.sample(frac=1, random_state=seed) for seed in range(4))
        verdicts = [*jobs.map(lambda rows: job.check(name, rows, at=date(35)), orders)]
    assert {(x.unusual, x.incidents[0].id) for x in verdicts} == {(True, client.incidents(name)[0].id)}
    assert client.check(name, day(36), at=date(36)).unusual is False
    assert states(client, name) == [(8, "ended", ["relation"])]


@pytest.mark.slow
def test_a_delivery_outlasts_a_kill(tmp_path, store, history):
    with Server(tmp_path, store=store) as server, Client(server.url) as client:
        client.fit("a", history)
        client.check("a", day(35), at=date(35))
        server.restart()
        assert [client.check("a", day(35), at=date(number)).unusual for number in (35, 36, 36)] == [False, True, True]
        assert states(client, "a") == [(9, "open", ["repeated"])]


@pytest.mark.parametrize("fault", ["renamed", "shuffled", "copies", "private, empty"])
@pytest.mark.parametrize("advice", ["accept", "mute"])
def test_the_advice_ends_a_lasting_change(server, client, name, fault, advice):
    spoil, others = FAULTS[fault][0], range(36, 48)
    [incident] = client.check(name, spoil(day(35)), at=date(35)).incidents
    commands = [x.command.split()[1:] for x in incident.advice if x.command and advice in x.command]
    for command in commands or [["accept", incident.id]]:
        assert main([*command, "--url", server.url]) == 0
    assert client.incidents(name, open=True) == []
    assert [client.check(name, spoil(day(number)), at=date(number)).unusual for number in others] == [False] * 12
    assert client.check(name, spoil(day(48)).assign(planned=0.0), at=date(48)).unusual


def test_each_key_is_judged_by_its_own_history(client):
    client.fit(name := unique_name(), trips(35, rows=900), **BY_DAY, by="zip")
    rows = day(35, rows=900)
    assert client.check(name, rows, at=date(35), by="zip").unusual is False
    rows = day(36, rows=900)
    rows.loc[rows.zip == 94103, "planned"] *= 100
    assert [each.key for each in client.check(name, rows, at=date(36), by="zip").incidents] == ["94103"]


def test_without_a_history_it_learns_first_and_says_so(server, client, tmp_path, capsys):
    client.fit(name := unique_name(), day(0))
    client.patch_alarm(name, step=86_400, learning=7 * 86_400, categories=["carrier"])
    day(0).to_csv(tmp_path / "day.csv", index=False)
    assert main(["check", name, str(tmp_path / "day.csv"), "--at", "2021-01-04", "--url", server.url]) == 0
    assert "still learning" in capsys.readouterr().out
    verdicts = [client.check(name, day(number), at=date(number)).unusual for number in range(1, 20)]
    assert (verdicts[0], verdicts[-1], True in verdicts) == (None, False, False)
    assert client.check(name, FAULTS["renamed"][0](day(20)), at=date(20)).incidents[0].reasons == ["mix", "new_values"]


def test_the_volume_of_a_sample_is_not_held_against_whole_files(client, name):
    assert [client.check(name, day(number, rows=5000), at=date(number)).unusual for number in (35, 36)] == [False] * 2


def test_a_time_must_be_in_order_and_not_far_ahead(client, name):
    client.check(name, day(36), at=date(36))
    for at, cause in ((date(35), "earlier"), (datetime.now(UTC) + timedelta(days=2), "future"), ("soon", "such as")):
        with pytest.raises(InvalidInput, match=cause):
            client.check(name, day(37), at=at)
    with pytest.raises(InvalidInput, match="no rows"):
        client.check(name, day(37)[:0], at=date(37))
    assert client.check(name, day(37), at=date(37)).unusual is False


def test_a_delivery_that_fails_to_come_is_silent_until_the_next(client, http):
    table = trips(35)
    table["when"] = date(0) + pd.to_timedelta((table.when - date(0)).dt.days * 2, "s")
    layer = client.fit(name := unique_name(), table, time="when", step=2)
    body = delivery_body(layer.config, summarize(day(35)).for_layer(layer.config))
    answer = ok(http.post(f"/v1/layers/{name}/deliveries", content=body.content, headers=SAFETENSORS))
    fits_the_document(http, "/v1/layers/{name}/deliveries", "post", answer.json())
    [incident] = eventually(lambda: client.incidents(name))
    assert (incident.delivery, incident.reasons) == (True, ["silent"])
    assert client.check(name, day(36)).unusual is False
    assert client.incident(incident.id).state == "ended"


@pytest.mark.parametrize("fault", FAULTS)
def test_within_one_step_each_file_gets_its_own_verdict(client, name, fault):
    good = day(35)
    files = good, FAULTS[fault][0](good), good
    assert [client.check(name, rows, at=date(35)).unusual for rows in files] == [False, True, False]


@pytest.mark.parametrize("remedy", ["accept", "mute", "fit"])
def test_a_remedy_lets_the_same_file_pass(client, name, remedy):
    rows = day(35).assign(planned=lambda x: x.planned * 100)
    [incident] = client.check(name, rows, at=date(35)).incidents
    if remedy == "fit":
        client.fit(name, trips(36).assign(planned=lambda x: x.planned * 100), **BY_DAY, replace=True)
    else:
        client.accept(incident.id) if remedy == "accept" else client.patch_alarm(name, muted=["planned"])
    assert client.check(name, rows, at=date(35)).unusual is False
    assert client.check(name, rows[1:], at=date(35)).unusual is False


HISTORYS_FAULTS = {
    "repeated": lambda number: day(number - 1).assign(when=date(number)),
    "doubled": lambda number: pd.concat([day(number), day(number + 100).assign(when=date(number))]),
    "copies": lambda number: FAULTS["copies"][0](day(number)),
    "empty": lambda number: day(number).assign(carrier=None),
    "stuck": lambda number: day(number).assign(email="nobody"),
}


@pytest.mark.parametrize("fault", HISTORYS_FAULTS)
def test_one_bad_day_in_the_history_blinds_nothing(client, fault):
    client.fit(name := unique_name(), pd.concat([trips(30), HISTORYS_FAULTS[fault](30), trips(4, first=31)]), **BY_DAY)
    client.fit(name, trips(10, first=25).query("when.dt.day != 3"), **BY_DAY)  # nor does a fit that overlaps it
    assert [client.check(name, day(number), at=date(number)).unusual for number in (34, 35)] == [False, False]
    assert client.check(name, HISTORYS_FAULTS[fault](36), at=date(36)).unusual


def test_a_category_that_the_deliveries_have_had_is_missed(client, name):
    assert client.check(name, day(35).drop(columns="email"), at=date(35)).unusual is False
    verdict = client.check(name, day(36).drop(columns=["email", "carrier"]), at=date(36))
    assert [(each.name, each.reasons) for each in verdict.incidents[0].channels] == [("carrier", ["missing"])]


def test_a_first_file_that_is_replaced_leaves_the_volume_as_it_was(client, name):
    client.check(name, trips(6, first=35), at=date(35))
    assert [
        client.check(name, day(35), at=date(35)).unusual,
        client.check(name, day(36)[:99], at=date(36)).unusual,
    ] == [False, True]


def test_a_pause_goes_by_the_clock(client, name):
    client.patch_alarm(name, paused_until=datetime.now(UTC) + timedelta(hours=1))
    assert client.check(name, day(35)[:99], at=date(35)).unusual is None
    client.patch_alarm(name, paused_until=datetime.now(UTC) - timedelta(seconds=1))
    assert client.check(name, day(35)[:99], at=date(35)).unusual
