"""Servers that are forked from a process with everything loaded. A soak would otherwise be mostly imports."""

import multiprocessing
import os
from types import SimpleNamespace

import service.app  # noqa: F401
from bn_cli import main
from bn_engine.backends.normalizer import Normalizer
from bn_engine.warmup import warm_up
from tests.support.server import Server, environment

warm_up(Normalizer("cpu"))
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])


class ForkedServer(Server):
    def start(self):
        child = _CONTEXT.Process(target=_serve, args=[self.log, environment(**self.settings)])
        child.start()
        self.process = SimpleNamespace(pid=child.pid, wait=child.join, poll=lambda: child.exitcode)
        return self.wait_until_up()


def _serve(log, variables):
    os.setsid()
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update(variables)
    main(["serve"])
