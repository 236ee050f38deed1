"""A real Prometheus scrapes two replicas that have keys, and a server that has none."""

import re
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from tests.monitoring.prometheus import GRAFANA_DASHBOARD, Prometheus
from tests.support.api import HttpLayer, ok, refused
from tests.support.programs import eventually
from tests.support.server import Server

QUERIES = {
    panel["title"]: [target["expr"] for target in panel["targets"]]
    for panel in GRAFANA_DASHBOARD["panels"]
    if panel["type"] != "row"
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, server):
    directory = tmp_path_factory.mktemp("replicas")
    replicas = [Server(directory, api_keys="scraper:read,owner:admin") for _ in range(2)]
    with ExitStack() as running:
        # Each Prometheus takes 5 s to begin scraping, so they start first.
        keyed = running.enter_context(Prometheus(tmp_path_factory.mktemp("keyed"), replicas, "scraper\n"))
        keyless = running.enter_context(Prometheus(tmp_path_factory.mktemp("keyless"), [server, replicas[0]], ""))
        for replica in replicas:
            running.enter_context(replica).http.headers["Authorization"] = "Bearer owner"
        HttpLayer.create(replicas[0].http, name="narrow", feature_names=["age", "income"], momentum=0.0, missing="skip")
        HttpLayer.create(replicas[0].http, 300, name="wide")
        eye = {"layers": [{"name": "bn", "config": {"num_features": 4}}]}
        ok(replicas[0].http.put("/v1/models/eye", json=eye), 201)
        rng = np.random.default_rng(0)

        def traffic():
            for replica in replicas:
                narrow, wide = HttpLayer(replica.http, "narrow"), HttpLayer(replica.http, "wide")
                ok(narrow.post("train", rng.normal(size=(64, 2))))
                ok(narrow.post("infer", rng.normal([np.nan, 3], 1, (64, 2)), source="oslo"))
                ok(wide.post("train", rng.normal(size=(64, 300))))
                ok(wide.post("infer", rng.normal(size=(64, 300)), source="oslo"))
                for source, rows, mean in (("cam1", 2000, 0), ("cam2", 64, 1)):
                    ok(HttpLayer(replica.http, "eye.bn").post("infer", rng.normal(mean, 1, (rows, 4)), source=source))
                refused(narrow.post("train", [[1, 2, 3]]), 422)

        eventually(lambda: HttpLayer(replicas[1].http, "eye.bn").get().is_success)
        # Until each replica has been scraped with drift twice, and the counters have risen in between.
        settled = "count_over_time(bn_drifted_channel_score[1m]) > 2"
        eventually(lambda: traffic() or len(keyed.values(settled)) == 4, timeout=60)
        yield SimpleNamespace(keyed=keyed, keyless=keyless, replicas=replicas)


def panel(stack, title, layer="narrow"):
    variables = {"$layer": layer, "$model": "eye", "$__rate_interval": "1m"}
    expressions = [re.sub(r"\$\w+", lambda found: variables[found[0]], x) for x in QUERIES[title]]
    return [stack.keyed.values(expression) for expression in expressions]


@pytest.mark.parametrize("title", [x for x in QUERIES if x != "What is open"])  # test_notification.py has an incident
def test_every_query_of_the_grafana_dashboard_returns_data(stack, title):
    for layer in ("narrow", "wide"):
        eventually(lambda layer=layer: all(panel(stack, title, layer)))


def test_the_variables_list_the_layers_and_the_models(stack):
    listed = {}
    for variable in GRAFANA_DASHBOARD["templating"]["list"]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        listed[variable["name"]] = stack.keyed.get(f"label/{label}/values", **{"match[]": metric})
    assert listed == {"layer": ["eye.bn", "narrow", "wide"], "model": ["eye"]}


def test_a_lost_column_and_a_models_bad_source_show(stack):
    eventually(lambda: panel(stack, "Reasons") == [{("narrow", "mean"): 1, ("narrow", "missing"): 1}])
    eventually(lambda: panel(stack, "Models") == [{("eye",): 0}])
    eventually(lambda: panel(stack, "Sources of the model") == [{("cam1",): 0, ("cam2",): 1}])
    eventually(lambda: panel(stack, "Drifted sources") == [{("eye", "cam2"): 1, ("narrow", "oslo"): 1}])


def test_two_replicas_double_nothing_that_they_share(stack):
    eventually(lambda: panel(stack, "Replicas up") == [{(): 2}])
    eventually(lambda: panel(stack, "Open incidents") == panel(stack, "Monitor") == [{(): 0}])
    eventually(lambda: panel(stack, "Layers") == [{(): 3}] and panel(stack, "Drifted layers") == [{(): 1}])
    eventually(lambda: panel(stack, "Running variance by channel") == [{("age",): 1, ("income",): 1}])
    layer = HttpLayer(stack.replicas[0].http, "narrow")
    eventually(lambda: panel(stack, "Version") == [{(): layer.document()["version"]}])

    def score():  # asked afresh, since the other replica may not have flushed its last batch yet
        return pytest.approx(layer.get("drift").json()["score"])

    eventually(lambda: panel(stack, "Drifted channels") == [{("age", "narrow"): 0, ("income", "narrow"): score()}])


def test_each_trouble_fires_one_alert_that_names_it(stack):
    def firing():
        alerts = [alert for alert in stack.keyed.get("alerts")["alerts"] if alert["state"] == "firing"]
        return sorted((alert["labels"]["alertname"], alert["annotations"]["summary"]) for alert in alerts)

    eventually(lambda: len(firing()) >= 2)
    assert firing() == [
        ("BatchNormDrift", "Layer narrow has drifted in age, income: mean, missing"),
        ("BatchNormModelSourceDrift", "Source cam2 of model eye has drifted"),
    ]


def test_an_empty_key_file_opens_only_a_server_without_keys(stack, server):
    def errors():
        targets = stack.keyless.get("targets")["activeTargets"]
        return {x["scrapeUrl"]: x["lastError"] for x in targets if x["health"] != "unknown"}

    refusal = "server returned HTTP status 401 Unauthorized"
    eventually(lambda: errors() == {f"{server.url}/metrics": "", f"{stack.replicas[0].url}/metrics": refusal})
