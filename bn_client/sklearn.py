"""scikit-learn's `StandardScaler` and the service. This is the only part of the client that imports scikit-learn."""

import os
from functools import lru_cache
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
    from sklearn.preprocessing import StandardScaler
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError:
    raise ImportError("bn_client.sklearn needs `pip install 'scikit-learn>=1.6'`") from None

from bn_client import Client, InvalidInput, LayerInfo, NotFound
from bn_client.arrays import Array
from bn_client.tables import is_table

__all__ = ["RemoteScaler", "publish"]

_FEWEST_BASELINE_ROWS = 30
_VALUES_A_CALL = 1 << 22
_FLOATS: dict[str, Any] = {"dtype": [np.float64, np.float32, np.float16], "ensure_all_finite": "allow-nan"}


def publish(scaler: StandardScaler, client: Client, name: str, *, baseline: Any = None) -> LayerInfo:
    """Make the layer `name` answer as a fitted scaler does. `baseline` is normal rows, such as the training set."""
    if not isinstance(scaler, StandardScaler):
        raise InvalidInput("invalid_value", f"expected a StandardScaler, got {type(scaler).__name__}")
    check_is_fitted(scaler)
    if baseline is not None:  # checked first, so that a wrong one changes nothing
        baseline = validate_data(scaler, baseline, reset=False, ensure_min_samples=_FEWEST_BASELINE_ROWS, **_FLOATS)
    channels, names = scaler.n_features_in_, getattr(scaler, "feature_names_in_", None)
    count = np.broadcast_to(np.ceil(scaler.n_samples_seen_), channels)
    mean = np.zeros(channels) if scaler.mean_ is None else np.where(count > 0, scaler.mean_, 0)
    scale = np.ones(channels) if scaler.scale_ is None else np.where(count > 0, scaler.scale_, 1)
    constant = np.zeros(channels, bool) if scaler.var_ is None else (scale == 1) & ~np.isclose(scaler.var_, 1)
    config = {"averaging": "exact", "missing": "skip", "variance": "biased", "scaling": "standard"}
    state: dict[str, Any] = {
        "running_mean": mean,
        "running_var": np.where(constant & (count > 0), 0, scale**2),
        "weight": np.ones(channels),
        "bias": np.zeros(channels) if scaler.with_mean else mean / scale,  # the mean is kept, for drift
        "count": count,
    }
    kept = {}
    try:
        kept = {field: client.get(name).config[field] for field in ("eps", "drift_threshold")}
    except NotFound as error:
        if error.code != "layer_not_found":
            raise
    client.create(name, channels, feature_names=None if names is None else [*names], **config, **kept)
    layer = client.put_state(name, **state)
    return layer if baseline is None else client.get(name, version=client.put_baseline(name, baseline).version)


class _Secret(str):
    """A key that stays in its process, and out of what is printed."""

    def __repr__(self) -> str:
        return "'***'"

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class RemoteScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Scales with the layer `name`, and never changes it: `fit` only checks that the columns are the layer's.

    With `record`, the rows that `transform` is given count towards drift. A pickle holds no `api_key`, so another
    process takes it from BN_API_KEY.
    """

    def __init__(
        self,
        name: str,
        url: str | None = None,
        snapshot: str | None = None,
        *,
        api_key: str | None = None,
        record: bool = False,
    ) -> None:
        self.name, self.url, self.snapshot, self.api_key, self.record = name, url, snapshot, api_key, record

    def __setattr__(self, field: str, value: Any) -> None:
        super().__setattr__(field, _Secret(value) if field == "api_key" and type(value) is str else value)

    def fit(self, X: Any, y: Any = None) -> Self:
        self._call("infer", validate_data(self, X, **_FLOATS)[:1], record=False)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Training rows are not traffic, whatever `record` says."""
        return self._call("infer", validate_data(self.fit(X), X, reset=False, **_FLOATS), record=False)

    def transform(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._call("infer", validate_data(self, X, reset=False, **_FLOATS), record=self.record)

    def inverse_transform(self, X: Any) -> Array:
        check_is_fitted(self)
        rows = validate_data(self, X, reset=False, **_FLOATS) if is_table(X) else check_array(X, **_FLOATS)
        return self._call("inverse", rows)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.transformer_tags.preserves_dtype = True, ["float64", "float32"]
        return tags

    def _call(self, operation: str, rows: Array, **options: Any) -> Array:
        settings = self.url or os.environ.get("BN_URL"), self.api_key or os.environ.get("BN_API_KEY")
        call = getattr(_shared_client(*settings, os.getpid()), operation)
        names = getattr(self, "feature_names_in_", None)

        def scaled(part: Array) -> Array:
            if names is not None:  # as a table, so that the layer matches them by name
                import pyarrow as pa

                answer = call(self.name, pa.table([*part.T], [*names]), snapshot=self.snapshot, **options)
                return np.column_stack([column.to_numpy() for column in answer.columns[: len(names)]])
            return np.asarray(call(self.name, part, snapshot=self.snapshot, **options))

        step = max(_VALUES_A_CALL // rows.shape[1], 1)
        return np.concatenate([scaled(rows[start : start + step]) for start in range(0, len(rows), step)])


@lru_cache(16)
def _shared_client(url: str | None, api_key: str | None, process: int) -> Client:
    """Clones share their connections, but a fork must not."""
    return Client(url, api_key)
