"""Scalers for a scikit-learn pipeline that use a layer, and never change it."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from bn_client import Client, InvalidInput, LocalLayer, NotFound
from bn_client.calls.local import REPORTING
from bn_client.data import tables
from bn_client.data.frames import Frame
from bn_core.arrays import Array
from bn_core.errors import listed

FLOATS: dict[str, Any] = {"dtype": [np.float64, np.float32, np.float16], "ensure_all_finite": "allow-nan"}

_VALUES_A_CALL = 1 << 22


class _Secret(str):
    """A key that stays in its process, and out of what is printed."""

    def __repr__(self) -> str:
        return "'***'"

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Scaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """The output has the columns that `fit` saw, in that order."""

    name: str
    _columns: list[str] | None = None  # at the fit, if they are matched by name

    def __setattr__(self, field: str, value: Any) -> None:
        super().__setattr__(field, _Secret(value) if field == "api_key" and type(value) is str else value)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _note_columns(self, X: Any, features: Sequence[str] | None) -> None:
        """scikit-learn takes only text for a name. Here numbers are names too, if the layer has them."""
        labels = Frame.of(X).names if tables.is_table(X) else []
        is_named = hasattr(self, "feature_names_in_") or (labels and set(labels) <= set(features or ()))
        self._columns = labels if features and is_named else None
        if features and len(features) > 1 and not is_named:
            warnings.warn(
                f"the columns have no names, so they are taken for {listed(features)}, in the order of the layer "
                f'{self.name!r}. After another transformer, set_output(transform="pandas") keeps their names',
                stacklevel=3,
            )

    def _rows(self, X: Any) -> Array:
        check_is_fitted(self)
        rows: Array = validate_data(self, X, reset=False, **FLOATS)
        if self._columns is None or hasattr(self, "feature_names_in_") or not tables.is_table(X):
            return rows
        labels = Frame.of(X).names
        if sorted(labels) != sorted(self._columns):
            raise ValueError(f"expected the columns {listed(self._columns)}; got {listed(labels)}")
        return rows[:, [labels.index(column) for column in self._columns]]

    def _scaled_rows(self, X: Any) -> Array:
        """An output may have lost its names."""
        check_is_fitted(self)
        return self._rows(X) if tables.is_table(X) else check_array(X, **FLOATS)


class LocalScaler(_Scaler):
    """A transformer that scales in this process, with the version of a layer that `fit` fetched.

    After the fit, nothing waits for the service, and `layer_` is the `LocalLayer`. A pickle holds the statistics.
    Args:
        name, snapshot: The layer's name, and the tag to fetch. The default is the current version.
        url, api_key: As for `Client`. A pickle holds no key, so another process takes it from BN_API_KEY.
        record, source: Whether the rows of `transform` are reported as traffic, and under which sender.
    >>> LocalScaler("sensors", snapshot="prod").fit(X).layer_
    LocalLayer('sensors', version=1)
    """

    def __init__(
        self,
        name: str,
        url: str | None = None,
        snapshot: str | None = None,
        *,
        api_key: str | None = None,
        record: bool = True,
        source: str | None = None,
    ) -> None:
        self.name = name
        self.url = url
        self.snapshot = snapshot
        self.api_key = api_key
        self.record = record
        self.source = source

    def __setattr__(self, field: str, value: Any) -> None:
        super().__setattr__(field, value)
        if field in ("url", "api_key", "source") and "layer_" in vars(self):
            self._redirect()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "layer_" in state and self.url is None and os.environ.get("BN_URL"):
            self._redirect()

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fetch the layer, and match its features with the columns. The layer learns nothing.

        Args:
            X, y: Rows with the columns to scale. `y` is ignored.
        >>> LocalScaler("sensors").fit(X).n_features_in_
        2
        """
        rows = validate_data(self, X, **FLOATS)
        layer = _client(self.url, self.api_key).local(self.name, snapshot=self.snapshot, source=self.source)
        self._note_columns(X, layer._scaling.config["feature_names"])
        self._channels = layer._channels_of(self._columns, rows.shape[1])
        self.layer_: LocalLayer = layer
        if self.record and rows.shape[1] < layer._scaling.config["num_features"]:
            remedy = "give this scaler a layer of its own, or record=False"
            warnings.warn(f"the other columns of {self.name!r} will be recorded as missing; {remedy}", stacklevel=2)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Run `fit` and scale the same rows. They never count as traffic.

        Args:
            X, y: The rows. `y` is ignored.
        >>> LocalScaler("sensors").fit_transform(X)[0]
        array([-1., -1.])
        """
        return self._infer(self.fit(X)._rows(X), record=False)

    def transform(self, X: Any) -> Array:
        """Scale rows in this process.

        Args:
            X: Rows with the columns that `fit` saw.
        >>> LocalScaler("sensors", record=False).fit(X).transform(X)[0]
        array([-1., -1.])
        """
        # scikit-learn's checks would take ten times as long as scaling one row.
        return self._infer(X if self._needs_no_checks(X) else self._rows(X), self.record)

    def inverse_transform(self, X: Any) -> Array:
        """Undo `transform`.

        Args:
            X: Scaled rows.
        >>> LocalScaler("sensors").fit(X).inverse_transform([[2.0, -1.0]])
        array([[ 4., 10.]])
        """
        rows = self._scaled_rows(X)
        if rows.shape[1] != self.n_features_in_:
            raise ValueError(f"X has {rows.shape[1]} features, but LocalScaler is expecting {self.n_features_in_}")
        return self._by_column(self.layer_._scaling.undo(self._by_channel(rows)))

    def __sklearn_is_fitted__(self) -> bool:
        return "layer_" in vars(self)

    def _needs_no_checks(self, X: Any) -> bool:
        if type(X) is not np.ndarray or "layer_" not in vars(self) or "feature_names_in_" in vars(self):
            return False
        return X.dtype == np.float64 and X.shape[1:] == (self.n_features_in_,) and len(X) > 0 and not np.isinf(X).any()

    def _infer(self, rows: Array, record: bool) -> Array:
        return self._by_column(self.layer_._infer_matrix(self._by_channel(rows), record))

    def _by_channel(self, rows: Array) -> Array:
        if self._channels is None:
            return rows
        ordered = np.full((len(rows), self.layer_._scaling.config["num_features"]), np.nan, rows.dtype)
        ordered[:, self._channels] = rows
        return ordered

    def _by_column(self, output: Array) -> Array:
        return output if self._channels is None else output[:, self._channels]

    def _redirect(self) -> None:
        """Keep the statistics, and report as the present settings say."""
        layer = self.layer_
        client = Client(self.url or os.environ.get("BN_URL") or layer._client.url, self.api_key, **REPORTING)
        self.layer_ = LocalLayer(client, layer._scaling, layer._snapshot, self.source, layer._watchlist)


class RemoteScaler(_Scaler):
    """A transformer that has the server scale each batch, with the layer as it is at that time.

    Args:
        name, snapshot: The layer's name, and the tag to use. Moving the tag changes the output.
        url, api_key: As for `Client`. A pickle holds no key, so another process takes it from BN_API_KEY.
        record: Whether the rows of `transform` count as traffic.
        timeout: Try each call once, and raise `Unreachable` after so many seconds of silence.
    >>> RemoteScaler("sensors", snapshot="prod", timeout=5).fit_transform(X)[0]
    array([-1., -1.])
    """

    timeout: float | None = None  # for a pickle from before it had one

    def __init__(
        self,
        name: str,
        url: str | None = None,
        snapshot: str | None = None,
        *,
        api_key: str | None = None,
        record: bool = False,
        timeout: float | None = None,
    ) -> None:
        self.name = name
        self.url = url
        self.snapshot = snapshot
        self.api_key = api_key
        self.record = record
        self.timeout = timeout

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check that the layer takes these columns. The layer learns nothing.

        Args:
            X, y: Rows with the columns to scale. `y` is ignored.
        >>> RemoteScaler("sensors").fit(X).n_features_in_
        2
        """
        rows = validate_data(self, X, **FLOATS)
        with suppress(NotFound):  # the call below says so
            layer = _client(self.url, self.api_key, self.timeout).get(self.name, snapshot=self.snapshot)
            self._note_columns(X, layer.config["feature_names"])
        self._call("infer", rows[:1], record=False)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Run `fit` and scale the same rows. They never count as traffic.

        Args:
            X, y: The rows. `y` is ignored.
        >>> RemoteScaler("sensors").fit_transform(X)[0]
        array([-1., -1.])
        """
        return self._call("infer", self.fit(X)._rows(X), record=False)

    def transform(self, X: Any) -> Array:
        """Scale rows on the server.

        Args:
            X: Rows with the columns that `fit` saw.
        >>> RemoteScaler("sensors").fit(X).transform(X)[0]
        array([-1., -1.])
        """
        return self._call("infer", self._rows(X), record=self.record)

    def inverse_transform(self, X: Any) -> Array:
        """Undo `transform`, on the server.

        Args:
            X: Scaled rows.
        >>> RemoteScaler("sensors").fit(X).inverse_transform([[2.0, -1.0]])
        array([[ 4., 10.]])
        """
        return self._call("inverse", self._scaled_rows(X))

    def _call(self, operation: str, rows: Array, **options: Any) -> Array:
        call = getattr(_client(self.url, self.api_key, self.timeout), operation)
        columns = self._columns or list(getattr(self, "feature_names_in_", ()))

        def scaled(part: Array) -> Array:
            if not columns:
                return np.asarray(call(self.name, part, snapshot=self.snapshot, **options))
            table = tables.pyarrow().table(list(part.T), columns)  # so that the layer matches them by name
            answer = call(self.name, table, snapshot=self.snapshot, **options)
            return np.column_stack([column.to_numpy() for column in answer.columns[: len(columns)]])

        step = max(_VALUES_A_CALL // rows.shape[1], 1)
        return np.concatenate([scaled(rows[start : start + step]) for start in range(0, len(rows), step)])


def _client(url: str | None, api_key: str | None, timeout: float | None = None) -> Client:
    if timeout is not None and not timeout > 0:
        raise InvalidInput("invalid_setting", f"timeout must be above 0 seconds, got {timeout}")
    return _shared_client(
        url or os.environ.get("BN_URL"), api_key or os.environ.get("BN_API_KEY"), timeout, os.getpid()
    )


@lru_cache(16)
def _shared_client(url: str | None, api_key: str | None, timeout: float | None, process: int) -> Client:
    """Clones share their connections, but a fork must not."""
    return Client(url, api_key) if timeout is None else Client(url, api_key, timeout=timeout, retries=0)
