"""A measured table as a request's body."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bn_client.data.wire import Body, json_body, tensors_body
from bn_client.fit.summary import LayerTable
from bn_core.profile.accumulator import Split, Splits
from bn_core.profile.groups import Groups
from bn_core.profile.profile import Profile
from bn_core.profile.relations import Relations
from bn_core.steps import SHORTEST_STEP


def table_body(
    config: Mapping[str, Any], splits: Splits, step: int | None = None, samples: int | None = None, **parts: Any
) -> Body:
    """Return the body of `fit` or `traffic`. `samples` are the rows, where each has many values of a channel."""
    whole, others = splits["whole"], [groups for split, groups in splits.items() if split != "whole"]
    groups = Groups.chained(others) if others else None
    head = {"config": config, "whole": whole.shard(0, samples).document(), "step": step, "unchosen": whole.unchosen}
    text = json_body(head | parts | {"keys": groups.labels if groups else []}).content
    return tensors_body({"table": np.frombuffer(text, np.uint8), **(groups.tensors() if groups else {})})


def delivery_body(config: Mapping[str, Any], table: LayerTable) -> Body:
    """A delivery travels as a history of one step, which starts at 0."""
    whole = table.splits["whole"]
    splits: dict[Split, Groups] = {"whole": whole, "steps": replace(whole, starts=0 * whole.starts)}
    if keys := table.splits.get("keys"):
        splits["steps and keys"] = replace(keys, starts=0 * keys.starts)
    return table_body(config, splits, SHORTEST_STEP, categories=table.categories.document())


def parts_of_rows(profile: Profile) -> dict[str, Any]:
    """Return the parts that need whole rows, as a table's head carries them."""
    parts: dict[str, Any] = profile.packed()
    if relations := profile.get(Relations):
        parts[Relations.name]["points"] = np.where(np.isnan(relations.points), None, relations.points)  # type: ignore[call-overload]
    return parts
