"""scikit-learn's `StandardScaler` and the service. This is the only part of the client that imports scikit-learn.

The examples take as given what those of `bn_client` do, and also `X`, which is `frame[["heat", "load"]]`.
"""

try:
    from sklearn.utils.validation import validate_data as _  # noqa: F401
except ImportError:
    raise ImportError("bn_client.sklearn needs `pip install 'scikit-learn>=1.6'`") from None

from bn_client.sklearn.publishing import publish
from bn_client.sklearn.scalers import LocalScaler, RemoteScaler

__all__ = ["LocalScaler", "RemoteScaler", "publish"]
