"""Which version a pin means, or why none."""

from bn_core.errors import InvalidInput, NotFound, whole_number
from bn_core.names import check_name, check_tag
from bn_engine.layers.layer import Layer, Pin
from bn_engine.store.layers import Head


def current(head: Head) -> Layer:
    if head.layer is None:
        check_name(head.name)
        raise NotFound("layer_not_found", f"there is no layer {head.name!r}")
    return head.layer


def pinned_version(head: Head, pin: Pin) -> int:
    if pin.snapshot is not None:
        if pin.version is not None:
            raise InvalidInput("invalid_value", "give a snapshot or a version, not both")
        if pin.snapshot not in head.tags:
            check_tag(pin.snapshot)
            raise NotFound("snapshot_not_found", f"layer {head.name!r} has no snapshot {pin.snapshot!r}")
        return head.tags[pin.snapshot].version
    if pin.version is None:
        return head.version
    version = whole_number("version", pin.version)
    if version > head.version:
        raise not_yet(head, version)
    if version < head.oldest_version:
        raise gone(head, version)
    return version


def not_yet(head: Head, version: int) -> NotFound:
    return NotFound("version_not_found", f"layer {head.name!r} is at version {head.version}, not yet {version}")


def gone(head: Head, version: int) -> NotFound:
    holder = next((tag for tag, held in head.tags.items() if held.version == version), None)
    advice = f"snapshot {holder!r} still holds it" if holder else "a snapshot keeps a version for good"
    return NotFound("version_gone", f"version {version} of layer {head.name!r} has expired; {advice}")
