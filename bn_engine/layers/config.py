"""A layer's settings."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from bn_core.arrays import MAX_FEATURES, MAX_RANK
from bn_core.columns import describe_channel
from bn_core.errors import InvalidInput, excerpt
from bn_engine.errors import explain

Eps = Annotated[float, Field(gt=0, strict=True, description="Added to the variance under the square root.")]
Momentum = Annotated[float, Field(ge=0, le=1, strict=True)]
Frozen = Annotated[bool, Field(strict=True, description="Refuse every change to statistics or parameters.")]
DriftThreshold = Annotated[float, Field(gt=0, strict=True, description="The drift score to alarm at, in σ.")]
FeatureName = Annotated[str, Field(min_length=1, max_length=256)]


class StrictSchema(BaseModel):
    """Immutable, finite, and closed to unknown fields, so that a misspelling is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_flood_of_fields(cls, given: Any) -> Any:
        """pydantic would build an error, of a kilobyte, for each unknown one."""
        if isinstance(given, dict) and len(given) > 64:
            raise ValueError(f"{len(given)} fields are given, and only {len(cls.model_fields)} are known")
        return given


class LayerConfig(StrictSchema):
    """A layer's settings.
    \f
    Args:
        num_features, feature_names: The number of channels, or a distinct name for each.
        axis: The channel axis. -1 is the last.
        eps, scaling: "batchnorm" divides by √(var + eps). "standard" divides by σ, or by 1 for a constant channel.
        averaging: "ema" is a moving average, "cumulative" the batches' average, "exact" the statistics of all values,
            and "decay" those with fading weights.
        half_life: Under "decay", the number of later values that halve a value's weight.
        momentum: Under "ema", the weight of a new batch. None alone selects "cumulative".
        variance: Whether `running_var` is "unbiased", as in PyTorch, or "biased".
        init: Under "ema", "standard" starts at mean 0 and variance 1, and "first_batch" at the first batch. The
            second is the default with `scaling="standard"`.
        affine: Whether the layer has γ and β.
        missing: "error" refuses NaN, and "skip" leaves it out of the statistics.
        frozen: Refuse every change to statistics or parameters.
        drift_threshold: The least change that counts as drift, in σ.
    >>> LayerConfig(num_features=3, momentum=None).averaging
    'cumulative'
    """

    num_features: int = Field(
        default=None,  # type: ignore[assignment]  # filled in from feature_names, or refused
        ge=1,
        le=MAX_FEATURES,
        strict=True,
        description="The number of channels. Required unless `feature_names` is given.",
    )
    feature_names: Annotated[tuple[FeatureName, ...], Field(fail_fast=True)] | None = Field(
        default=None, min_length=1, max_length=MAX_FEATURES, description="One distinct name a channel."
    )
    axis: int = Field(
        default=1, ge=-MAX_RANK, lt=MAX_RANK, strict=True, description="The channel axis; -1 is the last."
    )
    eps: Eps = 1e-5
    scaling: Literal["batchnorm", "standard"] = Field(
        default="batchnorm",
        description="Divide by √(var + ε), or by σ itself and by 1 where a channel is constant.",
    )
    averaging: Literal["ema", "cumulative", "exact", "decay"] = Field(
        default="ema",
        description="A moving average, the batches' average, all values' own statistics, or those with fading weights.",
    )
    half_life: Annotated[float, Field(gt=0, le=2**53, strict=True)] | None = Field(
        default=None,
        description="Under `decay`: after so many more values, a value's weight has halved.",
    )
    momentum: Momentum | None = Field(
        default=0.1, description="The weight of the new batch under `ema`. Null alone selects `cumulative`."
    )
    variance: Literal["unbiased", "biased"] = Field(
        default="unbiased", description="Whether `running_var` divides by m-1, as in PyTorch, or by m."
    )
    init: Literal["standard", "first_batch"] = Field(
        default="standard",
        description="Under `ema`: start at mean 0 and variance 1, or at the first batch. "
        "With `scaling: standard`, the default is `first_batch`.",
    )
    affine: bool = Field(default=True, strict=True, description="Whether the layer has γ and β.")
    missing: Literal["error", "skip"] = Field(
        default="error", description="Refuse NaN and null, or leave them out of the statistics."
    )
    frozen: Frozen = False
    drift_threshold: DriftThreshold = 0.25

    @model_validator(mode="after")
    def _settle_implied_fields(self) -> Self:
        fields, names = self.__dict__, self.feature_names  # the model is frozen to everyone else
        if names is not None:
            if len(set(names)) < len(names):
                raise ValueError(f"feature_names repeats {excerpt(Counter(names).most_common(1)[0][0])}")
            if self.num_features not in (None, len(names)):
                raise ValueError(f"num_features is {self.num_features}, but {len(names)} names are given")
            fields["num_features"] = len(names)
        elif self.num_features is None:
            raise ValueError("give num_features or feature_names")
        if self.momentum is None and self.averaging == "ema":
            if "averaging" in self.model_fields_set:
                raise ValueError("averaging 'ema' needs a momentum from 0 to 1, got null")
            fields["averaging"] = "cumulative"
        if self.averaging != "ema":
            fields["momentum"] = None
        elif self.scaling == "standard" and "init" not in self.model_fields_set:
            fields["init"] = "first_batch"
        if (self.averaging == "decay") != (self.half_life is not None):
            raise ValueError("averaging 'decay' and a half_life go together; give both, or neither")
        if self.averaging == "decay":
            if "variance" in self.model_fields_set and self.variance != "biased":
                raise ValueError("averaging 'decay' keeps the biased variance")
            fields["variance"] = "biased"
        return self

    @property
    def weighs_values(self) -> bool:
        """Whether a batch counts by its number of values, so that one row will do and the state needs its `count`."""
        return self.averaging in ("exact", "decay")

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """Make a config as the constructor does, but raise `InvalidInput` instead of pydantic's error.

        Args:
            **fields: The settings.
        >>> LayerConfig.of(feature_names=["age", "income"]).num_features
        2
        """
        try:
            return cls(**fields)
        except ValidationError as error:
            raise InvalidInput("invalid_value", explain(error)) from None

    def describes(self, stored: "LayerConfig") -> bool:
        """Say whether a stored config is this one. An `init` that is not given fits any, as its default has changed.

        Args:
            stored: An existing layer's config.
        >>> LayerConfig(num_features=2).describes(engine.layer("sensors").config)
        False
        """
        follows_scaling = self.scaling == "standard" and "init" not in self.model_fields_set
        return dict(self) | ({"init": stored.init} if follows_scaling else {}) == dict(stored)

    def reads_batches_like(self, other: "LayerConfig") -> bool:
        """Say whether moments that were measured under this config mean the same under another.

        Args:
            other: The other config.
        >>> LayerConfig(num_features=2).reads_batches_like(LayerConfig(num_features=2, eps=0.1))
        True
        """
        return self is other or all(
            getattr(self, field) == getattr(other, field)
            for field in ("num_features", "feature_names", "axis", "missing")
        )

    def feature_name(self, channel: int) -> str | None:
        """Return a channel's name, or None if the channels have no names.

        Args:
            channel: The channel's index.
        >>> LayerConfig(feature_names=["age", "income"]).feature_name(1)
        'income'
        """
        return self.feature_names[channel] if self.feature_names else None

    def describe_channel(self, channel: int) -> str:
        """Return the words for a channel in a message.

        Args:
            channel: The channel's index.
        >>> LayerConfig(num_features=2).describe_channel(1)
        'channel 1'
        """
        return describe_channel(self.feature_names, channel)


class ConfigPatch(StrictSchema):
    """The settings that can change in a layer's life. Absent fields stay as they are.
    \f
    Args:
        momentum, eps, frozen, drift_threshold: As for `LayerConfig`.
    >>> layer = engine.commit(writes.patch("sensors", ConfigPatch(drift_threshold=0.5)))
    """

    momentum: Momentum = Field(default=None, description="Only under `ema`.")  # type: ignore[assignment]
    eps: Eps = None  # type: ignore[assignment]
    frozen: Frozen = None  # type: ignore[assignment]
    drift_threshold: DriftThreshold = None  # type: ignore[assignment]

    def applied_to(self, config: LayerConfig) -> LayerConfig:
        """Return a copy of a config with these changes.

        Args:
            config: The config to start from.
        >>> ConfigPatch(eps=0.1).applied_to(LayerConfig(num_features=2)).eps
        0.1
        """
        if "momentum" in self.model_fields_set and config.averaging != "ema":
            raise InvalidInput(
                "invalid_value", f"momentum applies to averaging 'ema'; this layer uses {config.averaging!r}"
            )
        return config.model_copy(update=self.model_dump(exclude_unset=True))
