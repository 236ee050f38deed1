"""A measured table as a request's body."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bn_client.arrays import Array
from bn_client.documents import Shard
from bn_client.summaries.measuring import Measured
from bn_client.wire import Body, json_body, tensors_body

_FIELDS = ("rows", "moments", "sampled", "sample")


def table_body(
    config: Mapping[str, Any], whole: Shard, table: Measured, step: int | None = None, unchosen: Sequence[int] = ()
) -> Body:
    """Return the body of `fit` or `traffic`, for a table that was measured for a layer with this config."""
    keys, tensors = group_tensors(table)
    shard = {field: value for field, value in vars(whole).items() if value is not None}
    text = json_body({"config": config, "whole": shard, "keys": keys, "step": step, "unchosen": unchosen}).content
    return tensors_body({"table": np.frombuffer(text, np.uint8), **tensors})


def group_tensors(table: Measured) -> tuple[list[str], dict[str, Array]]:
    """Return the keys, and all the groups but the whole one as one table. That is empty if there are none."""
    parts = [groups for split, groups in table.items() if split != "whole"]
    if not parts:
        return [], {}
    labels: dict[str, int] = {}
    tensors = {
        "start": np.concatenate([part.starts for part in parts]),
        "key": np.concatenate([part.keys_among(labels) for part in parts]),
        **{field: np.concatenate([getattr(part, field) for part in parts]) for field in _FIELDS},
    }
    return list(labels), tensors
