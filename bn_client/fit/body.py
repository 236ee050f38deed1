"""A measured table as a request's body."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bn_client.data.wire import Body, json_body, tensors_body
from bn_core.profile.accumulator import Splits
from bn_core.profile.groups import Groups


def table_body(config: Mapping[str, Any], splits: Splits, step: int | None = None, samples: int | None = None) -> Body:
    """Return the body of `fit` or `traffic`. `samples` are the rows, where each has many values of a channel."""
    whole, others = splits["whole"], [groups for split, groups in splits.items() if split != "whole"]
    groups = Groups.chained(others) if others else None
    head = {"config": config, "whole": whole.shard(0, samples).document(), "step": step, "unchosen": whole.unchosen}
    text = json_body(head | {"keys": groups.labels if groups else []}).content
    return tensors_body({"table": np.frombuffer(text, np.uint8), **(groups.tensors() if groups else {})})
