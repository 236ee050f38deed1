"""Each call of the API, written once. The clients turn these functions into their methods."""

from bn_client.calls import batches, deliveries, drift, fitting, history, incidents, layers, local, models, streams

__all__ = ["batches", "deliveries", "drift", "fitting", "history", "incidents", "layers", "local", "models", "streams"]
