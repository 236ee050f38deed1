"""Each call of the API, written once. The clients turn these functions into their methods."""

from bn_client.plans import batches, drift, history, layers, models, streams

__all__ = ["batches", "drift", "history", "layers", "models", "streams"]
