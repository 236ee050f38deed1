"""Which layers and versions there are."""

from bn_core.errors import whole_number
from bn_engine.core import Core
from bn_engine.layers.layer import Layer
from bn_engine.store import streams
from bn_engine.store.layers import VersionSummary, list_versions


def layers(core: Core, limit: int, after: str = "", prefix: str = "", visible: str = "") -> list[Layer]:
    """The first by name, among those that the prefix `visible` covers."""
    if not visible.startswith(prefix):
        return core.cache.page(prefix, after, limit) if prefix.startswith(visible) else []
    model = visible.removesuffix(".")  # a prefix with a dot also covers the name before it
    own = core.cache.peek(model) if model != visible and model > after and model.startswith(prefix) else None
    return [*filter(None, [own]), *core.cache.page(visible, after, limit)][:limit]


def versions(core: Core, name: str, limit: int = 100, before: int | None = None) -> list[VersionSummary]:
    """The retained versions, newest first."""
    core.cache.get(name)
    with core.database.reading() as session:
        below = 2**63 - 1 if before is None else whole_number("before", before)
        return list_versions(session, name, whole_number("limit", limit), below)


def positions(core: Core, name: str) -> dict[str, int]:
    """Where each of the layer's streams stands."""
    core.cache.get(name)
    with core.database.reading() as session:
        return streams.positions(session, name)
