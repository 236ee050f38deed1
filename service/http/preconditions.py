"""If-Match and If-None-Match. They are about the layer or model in the path, on every route."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from bn_core.errors import Conflict
from bn_core.names import within
from bn_engine.catalog.cache import in_order
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.writer import Write
from bn_engine.core import Core
from bn_engine.layers.layer import Layer, Pin
from bn_engine.operations import models
from service.http.exchange import Headers

T = TypeVar("T")


def layer_etag(layer: Layer) -> str:
    """A name's versions never repeat, so the number stands for all that the layer holds."""
    return str(layer.version)


def names_etag(header: bytes, etag: str | None) -> bool:
    """Whether a list of ETags has this one, or `*`. A proxy that compresses marks one as weak, which is ignored."""
    listed = {tag.strip().removeprefix("W/").strip('"') for tag in header.decode("latin-1").split(",")}
    return etag is not None and not listed.isdisjoint({etag, "*"})


@dataclass(frozen=True)
class Preconditions:
    if_match: bytes | None
    if_none_match: bytes | None
    layer: str | None
    model: str | None

    @classmethod
    def of(cls, method: str, headers: Headers, path: Mapping[str, str]) -> Self | None:
        """Return a request's conditions, if it has any. On a GET, If-None-Match only allows a 304."""
        if_match = headers.get(b"if-match")
        if_none_match = None if method in ("GET", "HEAD") else headers.get(b"if-none-match")
        if if_match is None and if_none_match is None:
            return None
        return cls(if_match, if_none_match, path.get("name"), path.get("model"))

    def check_read(self, core: Core, pin: Pin) -> None:
        """Refuse a read unless the pinned versions meet the conditions. It asks the store."""
        etag = ""
        if self.model:
            etag = models.etag(models.read(core, self.model, pin.snapshot, partial=True))
        elif self.layer:
            core.cache.refresh([self.layer])
            etag = layer_etag(core.cache.get(self.layer, pin))
        if refusal := self._refusal(etag):
            raise refusal

    def guarding(self, write: Write[T]) -> Write[T]:
        """Return the write with the conditions inside its transaction. A repeat need not meet them again."""

        def apply(drafts: Mapping[str, Draft]) -> T:
            refusal = self._refusal(self._stored_etag(drafts))
            if refusal is None:
                return write.apply(drafts)
            if not any(write.idempotency_key in draft.receipts for draft in drafts.values()):
                raise refusal
            heads = [(draft, draft.head) for draft in drafts.values()]
            outcome = write.apply(drafts)
            if any(draft.head is not head for draft, head in heads):
                raise refusal
            return outcome

        compound = write.compound or write.idempotency_key is not None
        return replace(write, apply=apply, model=write.model or self.model, compound=compound)

    def _stored_etag(self, drafts: Mapping[str, Draft]) -> str | None:
        """None if the layer or model does not exist, and empty if the path has neither."""
        if self.model:
            members = in_order(self.model, (draft.head for name, draft in drafts.items() if within(name, self.model)))
            return models.etag(members) if members else None
        if self.layer:
            layer = drafts[self.layer].head.layer
            return layer_etag(layer) if layer else None
        return ""

    def _refusal(self, etag: str | None) -> Conflict | None:
        if self.if_match is not None and not names_etag(self.if_match, etag):
            header = "If-Match"
        elif self.if_none_match is not None and names_etag(self.if_none_match, etag):
            header = "If-None-Match"
        else:
            return None
        subject = f"model {self.model!r}" if self.model else f"layer {self.layer!r}" if self.layer else "this route"
        state = "does not exist" if etag is None else f'has the ETag "{etag}"' if etag else "has no ETag"
        return Conflict("precondition_failed", f"{header} does not hold: {subject} {state}")
