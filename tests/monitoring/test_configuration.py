"""The shipped files, against promtool, the real /metrics and each other."""

import re

import numpy as np
import pytest
import yaml

from tests.monitoring.prometheus import DEPLOY, GRAFANA_DASHBOARD, ROOT, local_copy, promtool
from tests.support.api import ok

ALERTS = (DEPLOY / "prometheus/alerts.yml").read_text(encoding="utf-8")
MANUAL = (ROOT / "docs/reference/settings-and-metrics.md").read_text(encoding="utf-8")


def read_yaml(path):
    return yaml.safe_load((DEPLOY / path).read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def exposition(http, new_layer):
    layer = new_layer(feature_names=['a "quoted" \\ größe', "plain"])
    batch = np.random.default_rng(0).normal(size=(500, 2))
    ok(layer.post("train", batch))
    ok(layer.post("infer", batch + np.array([5, 0])))
    new_layer(300)
    return ok(http.get("/metrics")).text


def test_the_metrics_pass_the_linter(exposition):
    assert promtool("check", "metrics", input=exposition) == ""


@pytest.mark.parametrize("name", ["prometheus.yml", "replicas.yml"])
def test_the_configuration_is_valid(tmp_path, name):
    assert f"{ALERTS.count('- alert:')} rules found" in promtool("check", "config", local_copy(tmp_path, "", name))


def test_the_alerts_fire_when_they_should():
    assert "SUCCESS" in promtool("test", "rules", "alerts_test.yml", cwd=DEPLOY / "prometheus")


def test_the_alerts_use_metrics_that_exist(exposition):
    used = set(re.findall(r"\bbn_\w+?(?=_bucket|\b)", ALERTS))
    assert set() < used <= set(re.findall(r"# TYPE (\w+)", exposition))


def test_the_manual_has_every_metric_and_alert(exposition):
    listed = set(re.findall(r"^\| `((?:bn_|BatchNorm)\w+)` \|", MANUAL, re.MULTILINE))
    assert listed == set(re.findall(r"# TYPE (bn_\w+)", exposition) + re.findall(r"- alert: (\w+)", ALERTS))


def test_grafanas_panels_use_the_provisioned_datasource():
    [source] = read_yaml("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    users = [*GRAFANA_DASHBOARD["panels"], *GRAFANA_DASHBOARD["templating"]["list"]]
    assert {user["datasource"]["uid"] for user in users if user["type"] != "row"} == {source["uid"]}
    assert source["jsonData"]["timeInterval"] == read_yaml("prometheus/prometheus.yml")["global"]["scrape_interval"]
