"""Asking for a layer that may not exist."""

from bn_client import Client, LayerInfo, NotFound


def find(client: Client, name: str) -> LayerInfo | None:
    """Return the layer, or None if there is none of this name."""
    try:
        return client.get(name)
    except NotFound as error:
        if error.code != "layer_not_found":
            raise
        return None
