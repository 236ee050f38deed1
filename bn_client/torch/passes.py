"""Running a model on unlabelled batches for our own ends. The model stays as it was, and other threads may serve it."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bn_client import InvalidInput
from bn_client.torch.batches import Form, described, mapped
from bn_client.torch.layer_input import normalized_input
from bn_client.torch.modules import batchnorm_modules, named_modules, refuse_torchscript, unwrapped
from bn_core.arrays import Floats

Forward = Callable[[Any, Any], Any]
OnInput = Callable[[str, Tensor], None]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Purpose(threading.local):
    measuring = False  # such passes are not traffic


purpose = _Purpose()


class Enough(BaseException):
    """An `on_input` raises it to end a pass. It is no `Exception`, so that the model cannot catch it."""


class Runner:
    """Runs one model. Use it within `not_traffic`."""

    def __init__(self, model: nn.Module, forward: Forward | None = None) -> None:
        self.model, self.modules, self.forward = model, batchnorm_modules(model), forward
        first = next((module for module in model.modules() if isinstance(module, _CONVOLUTIONS)), None)
        self.form = Form(takes_images=isinstance(first, nn.Conv2d))
        self.device = next(iter(self.modules.values())).running_mean.device

    def run(self, batch: Any, on_input: OnInput | None = None, trial: "Trial | None" = None) -> Any:
        """Return the output of one pass, in which `on_input` sees each BatchNorm's input before the module does."""

        def hook(path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
            if on_input and threading.get_ident() == thread:
                with torch._C.DisableTorchFunction():  # a trial slows every call down
                    x = normalized_input(module, args, kwargs or {})
                    if x is not None:
                        on_input(path, x)

        thread = threading.get_ident()
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # compiled code would not notice the hooks
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for path, module in self.modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(hook, path), with_kwargs=True))
            if trial:
                stack.enter_context(trial)
            with suppress(Enough):
                return self._call(batch)

    def _call(self, batch: Any) -> Any:
        """The model gets a copy, since it may change its input in place."""
        model = unwrapped(self.model)
        try:
            if self.forward:
                return self.forward(model, mapped(batch, Tensor.clone))
            argument = mapped(self.form.argument(batch), lambda x: x.to(self.device, copy=True))
            if isinstance(batch, Mapping):
                return model(**argument)
            return model(list(argument) if self.form.is_list_of_inputs(argument) else argument)
        except InvalidInput:
            raise
        except Exception as error:  # a model fails in any way at all
            advice = "" if self.forward else ". To call it in another way, give forward=lambda model, batch: ..."
            cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
            detail = f"the model refuses a batch, {described(batch)}: {cause}{advice}"
            raise InvalidInput("invalid_value", detail) from error


class Trial(TorchFunctionMode):
    """Other running statistics, for this thread alone. Torch's functions get them in place of the modules' own."""

    def __init__(self, runner: Runner, statistics: Mapping[str, Floats] | None = None) -> None:
        super().__init__()
        self._modules = runner.modules
        self._stand_ins: dict[int, Tensor] = {}
        for path, own in (statistics or {}).items():
            self.set(path, own)

    def set(self, path: str, statistics: Floats) -> None:
        """Give a module this mean and variance, [2, C]."""
        module = self._modules[path]
        for held, values in zip((module.running_mean, module.running_var), statistics, strict=True):
            self._stand_ins[id(held)] = torch.from_numpy(values).to(held.dtype).to(held.device)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        other = self._stand_ins.get
        return func(*[other(id(x), x) for x in args], **{key: other(id(x), x) for key, x in (kwargs or {}).items()})


@contextmanager
def not_traffic(model: nn.Module) -> Iterator[None]:
    """In eval mode and without gradients, unseen by watchers. Every module gets its own mode back."""
    refuse_torchscript(model)
    modes, was_measuring = {module: module.training for module in model.modules()}, purpose.measuring
    purpose.measuring = True
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        purpose.measuring = was_measuring
        for module, training in modes.items():
            module.training = training


@contextmanager
def order_of_running(model: nn.Module) -> Iterator[dict[str, nn.Module]]:
    """Yield a dict that fills with the model's modules, by path, in the order in which they first run."""
    ran: dict[str, nn.Module] = {}

    def hook(path: str, module: nn.Module, _: object) -> None:
        if purpose.measuring:
            ran.setdefault(path, module)

    with ExitStack() as stack:
        for path, module in named_modules(model).items():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(hook, path)))
        yield ran
