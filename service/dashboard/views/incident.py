"""An incident's page: where it is, how it ended, and what to do."""

import json
from typing import Any

from bn_core.arrays import MAX_FEATURES
from bn_engine.core import Core
from bn_engine.monitor.advice.remedies import Advice, advice
from bn_engine.monitor.alarm.documents import incident_document
from bn_engine.monitor.judging.numbers import utc
from bn_engine.monitor.live import subjects
from bn_engine.operations import incidents
from bn_engine.store.incidents import Filter, StoredIncident

_MOST_OTHERS = 20
_ENDINGS = {
    "mended": "Nothing. The traffic is as usual again.",
    "accepted": "It was accepted as normal. That changed only the alarm, so fit the new rows if the change lasts.",
    "worsened": "It is not over. It got much worse, and goes on as a newer incident.",
    "muted": "Its channel was muted. The fault may go on, and will open no incident.",
    "relearnt": "A fit or a new step made the alarm learn anew. The fault may go on, and count as usual now.",
    "deleted": "Its layer or tag was deleted, or its feed was retired. Nothing shows that the fault was mended.",
}


def incident(core: Core, id: str, visible: str) -> dict[str, Any]:
    found = incidents.read(core, id, visible)
    others = incidents.search(core, Filter(name=found.name, open_only=True), _MOST_OTHERS + 1)
    return incident_document(found, _what_to_do(core, found)) | {
        "address": _address(core, found),
        "width": _width(core, found),
        "evidence": json.loads(incidents.evidence(core, id, visible)),
        "others": [incident_document(each, ()) for each in others if each.id != id][:_MOST_OTHERS],
    }


def _what_to_do(core: Core, found: StoredIncident) -> list[Advice]:
    if found.ends_at is not None:
        return [Advice(_ENDINGS.get(found.ended_by or "", "It has ended."))]
    heads = subjects.heads_of(core.cache, found.name)
    paused_until = (heads[0].alarm.paused_until if heads else None) or 0
    text = f"The alarm is paused until {utc(paused_until)}, so this stays open even if it is mended. To resume:"
    resuming = [Advice(text, f"bnserve alarm {found.name} --pause 0")] * (paused_until > core.clock.now())
    return [*resuming, *advice(core.cache, found)]


def _width(core: Core, found: StoredIncident) -> int:
    """Return the number from which a channel is a category."""
    layer = None if core.cache.whole_model(found.name) else core.cache.peek(found.name)
    return layer.config.num_features if layer else MAX_FEATURES


def _address(core: Core, found: StoredIncident) -> dict[str, str]:
    """Return the page of its key, or else of its layer or model, narrowed to its source or tag."""
    if found.kind == "key" and core.cache.peek(layer := f"{found.name}.{found.label}"):
        return {"page": "layers", "name": layer}
    is_model = bool(core.cache.whole_model(found.name))
    part = {"source": {"source": found.label}, "tag": {} if is_model else {"pin": found.label}}.get(found.kind, {})
    return {"page": "models" if is_model else "layers", "name": found.name, **part}
