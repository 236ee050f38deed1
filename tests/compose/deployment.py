"""A deployment in a folder of its own, driven by the manual's commands, and what its operator can see of it."""

import json
import os
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import yaml

ROOT = Path(__file__).parents[2]
RELEASED = "92b0514"
PROJECT = "batchnorm-test"  # and the images' name, so that a real deployment on this engine is left alone
EXPORTED_KEY = "exported"  # for a server whose key is not in .env
WEBHOOK_PORT = 5001
# Each command gets a new shell, which knows only how to reach the engine.
SHELL = {name: value for name, value in os.environ.items() if re.match("PATH|HOME|DOCKER_|XDG_|TORCH_INDEX", name)}


def pasted(heading):
    """The manual's blocks of commands under one heading."""
    sections = re.split(r"^#+ (.*)\n", (ROOT / "docs/guides/deploying.md").read_text(), flags=re.MULTILINE)
    return re.findall(r"```sh\n(.*?)```", sections[sections.index(heading) + 1], re.DOTALL)


class Deployment:
    def __init__(self, folder, offline):
        self.folder, self.offline = folder, offline
        self.http = httpx.Client(base_url="http://127.0.0.1:8000", timeout=60, trust_env=False, auth=self._with_key)

    def check_out(self, commit=None):
        """Put a commit's files in the folder, or else the working tree's."""
        shutil.rmtree(self.folder / "deploy", ignore_errors=True)
        files = f"git archive {commit}" if commit else "git ls-files -z | tar -c --null -T -"
        subprocess.run(f"{files} | tar -x -C '{self.folder}'", shell=True, cwd=ROOT, check=True)
        main = self.folder / "docker-compose.yml"
        text = main.read_text().replace("name: batchnorm\n", f"name: {PROJECT}\n")
        text = text.replace("batchnorm-service:local", f"{PROJECT}:{commit or 'new'}")
        main.write_text(text.replace("  grafana:\n", "  grafana:\n    profiles: [absent]\n") if self.offline else text)

    def run(self, commands, check=True):
        commands = commands.replace("docker compose build", "true") if self.offline else commands
        # `set -e` passes over a failure before &&, so each list's own status is checked.
        script = re.sub(r"(?m)(&&\n.*[^&\n])$", r"\1 || exit 1", commands)
        options = {"cwd": self.folder, "env": SHELL, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-ec", script], **options)
        assert done.returncode == 0 or not check, f"{commands}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
        return done.stdout + done.stderr

    def paste(self, heading, block=0):
        return self.run(pasted(heading)[block])

    def state_of(self, service):
        return yaml.safe_load(self.run(f"docker inspect $(docker compose ps -aq {service})"))[0]["State"]

    @property
    def key(self):
        settings = self.folder / ".env"
        found = settings.exists() and re.search("^BN_API_KEY=(.*)", settings.read_text(), re.MULTILINE)
        return found[1] if found else EXPORTED_KEY

    def query(self, expression):
        answer = httpx.get("http://127.0.0.1:9090/api/v1/query", params={"query": expression}, trust_env=False)
        return [(each["metric"], float(each["value"][1])) for each in answer.json()["data"]["result"]]

    def _with_key(self, request):
        request.headers["Authorization"] = f"Bearer {self.key}"
        return request


@contextmanager
def webhook():
    """Gives the list of what Alertmanager has sent. Containers do not reach the host's loopback."""
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("0.0.0.0", WEBHOOK_PORT), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield received
        finally:
            server.shutdown()
