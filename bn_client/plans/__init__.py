"""Each call of the API, written once. The clients turn these functions into their methods."""

from bn_client.plans import batches, drift, history, incidents, layers, models, streams

__all__ = ["batches", "drift", "history", "incidents", "layers", "models", "streams"]
