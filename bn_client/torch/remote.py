"""A BatchNorm module whose state lives in the service."""

import copy
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from bn_client import BatchNormError, Client, Conflict, InvalidInput, LayerInfo
from bn_client.lookup import find
from bn_client.torch.entries import COUNTER, layer_entries, read_state
from bn_client.torch.gradients import NOT_FINITE, Forward, ServerBackward
from bn_client.torch.stand_in import ReadOnly, is_recomputing, normalized_by_itself, refuse_update_bn

_writers: "weakref.WeakSet[RemoteBatchNorm]" = weakref.WeakSet()
_only_reading = ContextVar("only_reading", default=False)


@contextmanager
def without_writing() -> Iterator[None]:
    """Make `load_state_dict` leave remote layers as they are. Their modules take the service's state instead.

    >>> with without_writing():
    ...     RemoteBatchNorm(client, "cnn.1").load_state_dict(torch.nn.BatchNorm2d(2).state_dict())
    <All keys matched successfully>
    """
    token = _only_reading.set(True)
    try:
        yield
    finally:
        _only_reading.reset(token)


class RemoteBatchNorm(nn.Module):
    """A stand-in for `nn.BatchNorm1d`, `2d` and `3d` whose state lives in the service.

    `weight` and `bias` are local copies of γ and β. A local change is sent after an optimizer's step, or
    else before the next call. A change on the server is taken over by the first call that meets it.
    Args:
        client, name: The service, and the layer's name there. The layer is created if it does not exist.
        num_features, **config: The layer's settings, as for `Client.create`. An existing layer must match them.
        snapshot, version: A tag or a version to pin. The module then only reads, and infers in either mode.
        device, dtype: Those of `weight` and `bias`.
    >>> RemoteBatchNorm(client, "features", 3)(images).shape
    torch.Size([64, 3, 8, 8])
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    _agreed: Tensor | None  # γ and β as the server last had them; a buffer, so that a cast is not a change
    _layer: LayerInfo  # where they came from
    _seen: int  # the version of the last answer

    def __init__(
        self,
        client: Client,
        name: str,
        num_features: int | None = None,
        *,
        snapshot: str | None = None,
        version: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **config: Any,
    ) -> None:
        super().__init__()
        self.client, self.name, self.snapshot, self.version = client, name, snapshot, version
        layer = self._open(config if num_features is None else config | {"num_features": num_features})
        self.num_features: int = layer.config["num_features"]
        self.affine: bool = layer.config["affine"]
        trainable = not (self.pinned or layer.config["frozen"])
        blank = torch.zeros(2, self.num_features, device=device, dtype=dtype)
        for field, row in zip(("weight", "bias"), blank, strict=True):
            self.register_parameter(field, nn.Parameter(row.clone(), trainable) if self.affine else None)
        self.register_buffer("_agreed", blank if self.affine else None, persistent=False)
        self._adopt(layer)
        if not self.pinned:
            _writers.add(self)

    @property
    def pinned(self) -> bool:
        return self.snapshot is not None or self.version is not None

    @property
    def running_mean(self) -> Tensor:
        """A read-only float64 copy, read from the service."""
        return torch.tensor(self._fetch().running_mean).as_subclass(ReadOnly)

    @property
    def running_var(self) -> Tensor:
        """A read-only float64 copy, read from the service."""
        return torch.tensor(self._fetch().running_var).as_subclass(ReadOnly)

    @property
    def num_batches_tracked(self) -> Tensor:
        return torch.tensor(self._fetch().num_batches_tracked).as_subclass(ReadOnly)

    @property
    def track_running_stats(self) -> bool:
        return True

    @property
    def eps(self) -> float:
        return float(self._fetch().config["eps"])

    @eps.setter
    def eps(self, value: float) -> None:
        self._configure("eps", value)

    @property
    def momentum(self) -> float | None:
        return self._fetch().config["momentum"]  # type: ignore[no-any-return]

    @momentum.setter
    def momentum(self, value: float | None) -> None:
        self._configure("momentum", value)

    def reset_running_stats(self) -> None:
        """Set the layer's statistics and counters back to their start, in the service.

        >>> RemoteBatchNorm(client, "sensors").reset_running_stats()
        """
        self._require_unpinned()
        self.client.reset(self.name)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            refuse_update_bn(self.name)
        return super().named_modules(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        """Normalize a batch in the service. In `train()` mode an unpinned module also updates the statistics.

        Args:
            input: The batch.
        >>> RemoteBatchNorm(client, "sensors").eval()(torch.tensor([[4.0, 10.0]])).tolist()
        [[2.0, -1.0]]
        """
        # A compiler cannot trace a request.
        return torch.compiler.disable(self._call)(input) if torch.compiler.is_compiling() else self._call(input)

    def _call(self, input: Tensor) -> Tensor:
        self.push()
        training = self.training and not self.pinned
        output, version = self._output(input, training)
        others_wrote = version not in (self._seen, self._seen + training)  # so other γ and β may have made this output
        needs_statistics = not training and torch.is_grad_enabled() and version != self._layer.version
        if others_wrote or needs_statistics:
            self._adopt(self._fetch() if self.pinned else self._fetch_near(version))
        self._seen = version
        call = Forward(self.client, self._layer, version, training, self.snapshot)
        return ServerBackward.apply(input, self.weight, self.bias, call, [output])  # type: ignore[no-any-return, no-untyped-call]

    def _output(self, x: Tensor, training: bool) -> tuple[Tensor, int]:
        if training and is_recomputing():  # the service has counted this batch already
            eps = self._layer.config["eps"] if self._layer.sigma is None else None
            return normalized_by_itself(x, self._layer.config["axis"], eps, self.weight, self.bias), self._seen
        try:
            return self.client.forward(
                self.name, x.detach(), training=training, snapshot=self.snapshot, version=self.version
            )
        except InvalidInput as error:
            mixed_precision = x.dtype == torch.float16 or torch.is_autocast_enabled(x.device.type)
            if not (training and mixed_precision and error.code in NOT_FINITE):
                raise
            return torch.full_like(x, torch.nan), self._seen  # so a GradScaler skips the step

    def push(self) -> None:
        """Send γ and β now, if they were changed here.

        >>> module = RemoteBatchNorm(client, "sensors")
        >>> bias = torch.nn.init.ones_(module.bias)
        >>> module.push()
        """
        if self.weight is not None and self.bias is not None and self._changed():
            self._write(weight=_as_array(self.weight), bias=_as_array(self.bias))

    def pull(self) -> None:
        """Take the server's γ and β now, and drop any local change.

        >>> RemoteBatchNorm(client, "sensors").pull()
        """
        self._adopt(self._fetch())

    def extra_repr(self) -> str:
        pins = {"snapshot": self.snapshot, "version": self.version}
        given = "".join(f", {field}={value!r}" for field, value in pins.items() if value is not None)
        return f"{self.name!r}, {self.num_features}{given}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy pinned to the present version: two writers of one layer would not be independent."""
        self.push()
        if not self.pinned:
            self.pull()
        memo[id(self.client)], memo[id(self._layer)] = self.client, self._layer
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(self.__dict__, memo))
        if not self.pinned:
            clone.version = self._seen
        return clone.requires_grad_(False)

    def __getstate__(self) -> NoReturn:
        raise TypeError("RemoteBatchNorm holds a connection and its key, so it is not pickled; save the state_dict()")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        layer = self._fetch()
        if not self._changed():
            self._adopt(layer)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for field, tensor in _checkpoint_entries(layer).items():
            destination.setdefault(prefix + field, tensor)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        held = _checkpoint_entries(self._fetch())
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        missing_keys += [prefix + field for field in held if field not in given and field != COUNTER]
        unexpected_keys += [prefix + field for field in given if field not in held]
        given = {field: value for field, value in given.items() if field in held}
        state = read_state({prefix + field: value for field, value in (held | given).items()}, prefix[:-1])
        if _only_reading.get() or all(_same(value, held[field]) for field, value in given.items()):
            self.pull()  # needs no write, so a pinned or frozen layer can load its own checkpoint
        else:
            if not self.pinned and state[COUNTER] < (batches := int(held[COUNTER])):
                warnings.warn(
                    f"this load rewinds the layer {self.name!r} from {batches} batches to {state[COUNTER]}, for all "
                    "who use it; to leave it alone, load within bn_client.torch.without_writing()",
                    stacklevel=2,
                )
            self._write(**state | {field: _as_array(given[field]) for field in given.keys() & {"count", "batches"}})

    def _open(self, config: dict[str, Any]) -> LayerInfo:
        layer = self._fetch() if self.pinned else find(self.client, self.name)
        if layer is None:
            return self.client.create(self.name, **config)
        known: dict[str, Any] = {
            "scaling": "batchnorm",
            "half_life": None,
        } | layer.config  # documents leave these defaults out
        for field, value in config.items():
            if field not in known:
                raise InvalidInput("invalid_value", f"unknown setting {field!r}; a layer has {[*known]}")
            if not np.array_equal(known[field], value):
                raise Conflict("config_conflict", f"layer {self.name!r} has {field} {known[field]!r}, not {value!r}")
        return layer

    def _fetch(self) -> LayerInfo:
        return self.client.get(self.name, snapshot=self.snapshot, version=self.version)

    def _fetch_near(self, version: int) -> LayerInfo:
        """That version or, if busy writers have pushed it out already, the current one."""
        try:
            return self.client.get(self.name, version=version)
        except BatchNormError as error:
            if error.code != "version_gone":
                raise
            return self._fetch()

    def _changed(self) -> bool:
        # By value, because fused optimizers and edits of `.data` leave a tensor's version counter alone.
        pairs = () if self._agreed is None else zip((self.weight, self.bias), self._agreed, strict=True)
        return any(own is not None and not torch.equal(own, agreed) for own, agreed in pairs)

    def _write(self, **fields: Any) -> None:
        self._require_unpinned()
        self._adopt(self.client.put_state(self.name, **fields))

    def _configure(self, field: str, value: float | None) -> None:
        if value != self._fetch().config[field]:
            self._require_unpinned()
            self.client.patch(self.name, if_version=None, **{field: value})

    def _require_unpinned(self) -> None:
        if self.pinned:
            raise Conflict(
                "layer_frozen", f"RemoteBatchNorm({self.extra_repr()}) is pinned, so it cannot change; pull() resets it"
            )

    def _adopt(self, layer: LayerInfo) -> None:
        if (layer.config["num_features"], layer.config["affine"]) != (self.num_features, self.affine):
            raise Conflict("config_conflict", f"layer {self.name!r} was recreated with other channels or parameters")
        self._layer, self._seen = layer, layer.version
        if self.weight is not None and self.bias is not None and self._agreed is not None:
            self._agreed.copy_(torch.tensor(np.array([layer.weight, layer.bias])))
            for own, agreed in zip((self.weight, self.bias), self._agreed, strict=True):
                if not torch.equal(own, agreed):  # a needless write would invalidate graphs that hold the parameter
                    own.detach().copy_(agreed)


def _checkpoint_entries(layer: LayerInfo) -> dict[str, Tensor]:
    """torch's own entries, and the counters without which this kind of layer could not resume."""
    entries = layer_entries(layer)
    if layer.config["averaging"] in ("exact", "decay"):
        entries["count"] = torch.tensor(layer.count)
    if layer.config["missing"] == "skip":
        entries["batches"] = torch.tensor(layer.batches)
    return entries


def _same(given: object, held: Tensor) -> bool:
    return isinstance(given, Tensor) and torch.equal(given, held.to(given))


def _as_array(tensor: Tensor) -> np.typing.NDArray[np.float64]:
    return tensor.detach().cpu().double().numpy()


def _push_after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Without this, the last step of a training run would never reach the service."""
    if _writers:
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for module in list(_writers):
            if id(module.weight) in stepped or id(module.bias) in stepped:
                module.push()


register_optimizer_step_post_hook(_push_after_step)
