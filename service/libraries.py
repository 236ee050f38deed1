"""torch and PyArrow, which most requests never need, and which take seconds and hundreds of MiB to load."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

LOADER = ThreadPoolExecutor(1, "bn-loader")  # its own, so that the requests that wait for it hold no thread


class Library:
    def __init__(self, *modules: str, configure: Callable[[], None] = lambda: None) -> None:
        self._modules, self._configure, self.loaded = modules, configure, False

    def require(self) -> None:
        if not self.loaded:
            raise NotLoaded(self)

    def load(self) -> None:
        if not self.loaded:
            for module in self._modules:
                import_module(module)
            self._configure()
            gc.freeze()  # or each full collection would stall requests to walk its objects
            self.loaded = True


class NotLoaded(Exception):
    """Raised before a request has changed anything, so that it can start again once the library is there."""

    def __init__(self, library: Library) -> None:
        self.library = library


# With one thread each, requests run side by side, and results do not depend on the cores.
TORCH = Library("bn_engine.backends.torch_gradients", configure=lambda: import_module("torch").set_num_threads(1))
PYARROW = Library("bn_tables.arrow.claims", "bn_core.arrow", "bn_tables.csv.reader", "bn_tables.csv.writer")
