import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import httpx
import yaml

from tests.support.programs import eventually, free_port, require_program

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
GRAFANA_DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/batchnorm.json").read_text(encoding="utf-8"))


def promtool(*arguments, **options):
    command = [require_program("promtool"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def local_copy(directory, key, name="prometheus.yml"):
    """The shipped configuration, with its key file in `directory`."""
    shutil.copytree(DEPLOY / "prometheus", directory, dirs_exist_ok=True)
    (directory / "key").write_text(key)
    config = directory / name
    config.write_text(config.read_text().replace("/run/secrets/metrics_key", str(directory / "key")))
    return config


class Prometheus:
    """The shipped configuration against these servers, at a test's pace."""

    def __init__(self, directory, servers, key, alertmanager=None):
        path = local_copy(directory, key)
        config = yaml.safe_load(path.read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{x.port}" for x in servers]}]
        targets = config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"]
        targets[:] = [alertmanager] if alertmanager else []
        path.write_text(yaml.safe_dump(config))
        rules = directory / "alerts.yml"
        rules.write_text(rules.read_text(encoding="utf-8").replace("for: 15s", "for: 0s"), encoding="utf-8")
        address = f"127.0.0.1:{free_port()}"
        self._directory = directory
        self._command = [
            require_program("prometheus"),
            f"--config.file={path}",
            f"--storage.tsdb.path={directory / 'data'}",
            "--rules.alert.resend-delay=1s",
            f"--web.listen-address={address}",
        ]
        self._http = httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False)

    def __enter__(self):
        with (self._directory / "log").open("w") as log:
            self._process = subprocess.Popen(self._command, stderr=log)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._http.close()

    def get(self, path, **query):
        eventually(self._is_ready)
        answer = self._http.get(f"/api/v1/{path}", params=query).json()
        assert answer["status"] == "success", answer
        return answer["data"]

    def values(self, expression):
        """{label values: value}, without the NaN of a quantile of nothing."""
        result = self.get("query", query=expression)["result"]
        return {tuple(x["metric"].values()): float(x["value"][1]) for x in result if x["value"][1] != "NaN"}

    def _is_ready(self):
        assert self._process.poll() is None, (self._directory / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/-/ready").status_code == 200
