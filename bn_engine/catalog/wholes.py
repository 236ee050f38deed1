"""Which layers are promoted and rolled back together: those of a whole model, or a table and its keys."""

from bn_core.names import above, within
from bn_engine.catalog.cache import Cache
from bn_engine.store.layers import Head


def is_key_of(table: Head, head: Head) -> bool:
    """Whether a layer is one of a table's keys: it lies directly under the table's layer, and has its channels."""
    if not (table.layer and head.layer) or head.name.rpartition(".")[0] != table.name:
        return False
    is_part_of_a_network = head.place is not None and head.place.model != table.name
    return not is_part_of_a_network and head.layer.config.reads_batches_like(table.layer.config)


def whole_around(cache: Cache, name: str) -> str | None:
    """Return the whole model or the keyed table that a name is, or is a part of."""
    for head in cache.members(name):
        if head.place and within(name, head.place.model):
            return head.place.model
        for table in cache.heads_of(above(head.name)):
            if name in (table.name, head.name) and is_key_of(table, head):
                return table.name
    return None
