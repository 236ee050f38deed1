"""Reporting traffic in the background, for whatever runs in the caller's process: local layers and watched models."""

import atexit
import copy
import logging
import multiprocessing.util
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Self

from bn_core.errors import InvalidInput

if TYPE_CHECKING:
    from bn_client.clients import Client

_EXIT_SECONDS = 2.0  # that an exiting process waits for all its last reports together


class Reporter(ABC):
    """Sends the gathered traffic every `interval` seconds from a thread of its own, and once more when closed.

    Nothing that goes wrong here reaches the caller: it is logged once an outage, and kept in `last_error`.
    A subclass gathers under `_gathering`, and calls `_start` whenever it does, since a fork leaves no thread running.
    """

    _logger: ClassVar[logging.Logger]
    _label: ClassVar[str]  # begins each log line
    _thread: threading.Thread | None
    _starting: threading.Lock

    def __init__(self, client: "Client", interval: float) -> None:
        self.last_error: Exception | None = None  # None again after a report has arrived
        self._client = client
        self._client_process = os.getpid()
        self._interval = interval
        self._closing = threading.Event()
        self._reset_threading()
        _REPORTERS.add(self)

    @abstractmethod
    def _send(self) -> None:
        """Take what has been gathered, and report it through `_client`."""

    @abstractmethod
    def _forget(self) -> None:
        """Drop what has been gathered. A forked process does, since its parent reports that."""

    def flush(self) -> bool:
        """Report now, and wait for the answer. False if the report was dropped."""
        return self._report_now()

    def _report_now(self) -> bool:
        with self._sending:
            try:
                self._leave_inherited_connections()
                self._send()
            except Exception as error:  # kept for later, this traffic would be dated wrongly
                self._note(error)
                return False
            return True

    def close(self, timeout: float = 5.0) -> None:
        """Stop, and wait up to `timeout` seconds for the last report."""
        self._closing.set()
        if self._thread and timeout > 0:
            self._thread.join(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        """Start the thread, unless it has been started in this process."""
        if self._thread:
            return
        with self._starting:
            if not self._thread:
                thread = threading.Thread(target=self._run, name=f"bn-{self._label}", daemon=True)
                thread.start()
                self._thread = thread
                _close_all_when_worker_ends()

    def _run(self) -> None:
        while not self._closing.wait(self._interval):
            self._tick()
        self._report_now()

    def _tick(self) -> None:
        self._report_now()

    def _note(self, error: Exception) -> None:
        if self.last_error is None:
            self._logger.warning("%s: traffic goes unreported: %s", self._label, error)
        self.last_error = error.with_traceback(None)  # its frames would keep the traffic alive

    def _reset_threading(self) -> None:
        self._thread = None
        self._gathering = threading.Lock()  # never held across a request
        self._sending = threading.Lock()
        self._starting = threading.Lock()

    def _after_fork(self) -> None:
        """Make the locks anew, since a thread that held one does not exist in this process."""
        was_closing, self._closing = self._closing.is_set(), threading.Event()
        if was_closing:
            self._closing.set()
        self._reset_threading()
        self._forget()

    def _leave_inherited_connections(self) -> None:
        """Take a client with a new pool after a fork. Two processes on one socket would read each other's answers."""
        if self._client_process != os.getpid():
            self._client = copy.deepcopy(self._client)
            self._client_process = os.getpid()


def check_interval(interval: float) -> None:
    if not 0 < interval <= threading.TIMEOUT_MAX:
        raise InvalidInput("invalid_value", f"interval must be a finite number of seconds above 0, got {interval}")


_REPORTERS = weakref.WeakSet[Reporter]()
_worker_finalizer: multiprocessing.util.Finalize | None = None


def _close_all() -> None:
    reporters = list(_REPORTERS)
    for reporter in reporters:
        reporter.close(timeout=0)
    deadline = time.monotonic() + _EXIT_SECONDS
    for reporter in reporters:
        reporter.close(timeout=deadline - time.monotonic())


def _close_all_when_worker_ends() -> None:
    """A worker of multiprocessing or joblib ends without running `atexit`, but runs these finalizers."""
    global _worker_finalizer
    if multiprocessing.parent_process() and not (_worker_finalizer and _worker_finalizer.still_active()):
        _worker_finalizer = multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _after_fork() -> None:
    for reporter in _REPORTERS:
        reporter._after_fork()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
