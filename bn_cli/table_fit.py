"""`bnserve fit`: measure a whole file here, then send its statistics and its baseline as one update."""

import argparse
import math
from typing import Any

import numpy as np

from bn_cli.connection import connect
from bn_cli.display import counted, print_json, print_line, print_table
from bn_cli.failure import Failure
from bn_cli.table_survey import Survey, surveyed
from bn_client import Client, NotFound
from bn_engine.baseline import FEWEST_ROWS
from bn_engine.config import LayerConfig, check_name
from bn_engine.errors import InvalidInput
from bn_engine.shards import require_enough
from bn_engine.state import require_finite_result


def fit(arguments: argparse.Namespace) -> None:
    check_name(arguments.name)
    settings = {flag: value for flag in ("variance", "axis") if (value := getattr(arguments, flag)) is not None}
    with connect(arguments) as client:
        config = _existing_config(client, arguments.name, settings)
        with surveyed(arguments, config, settings) as survey:
            _require_usable(survey)
        if config is None:  # only now, so that a bad file leaves no layer behind
            client.create(arguments.name, **survey.config.model_dump(mode="json", exclude_unset=True))
        baseline = survey.rows >= FEWEST_ROWS
        version = client.moments(arguments.name, [survey.shard()], baseline=baseline)
    _report(arguments, survey, version, created=config is None, baseline=baseline)


def _existing_config(client: Client, name: str, settings: dict[str, Any]) -> LayerConfig | None:
    try:
        config = LayerConfig(**client.get(name).config)
    except NotFound:
        return None
    if config.frozen:  # known before the file is read
        raise Failure(f"the layer {name} is frozen")
    for flag, value in settings.items():
        if getattr(config, flag) != value:
            raise Failure(f"--{flag} is for a new layer, and {name} exists with {flag} {getattr(config, flag)}")
    return config


def _require_usable(survey: Survey) -> None:
    if not survey.moments.count.any():
        raise InvalidInput("empty_batch", "there are no values to learn from")
    require_enough(survey.config, survey.moments)
    require_finite_result(survey.config, "the mean", survey.moments.mean)
    require_finite_result(survey.config, "the variance", survey.moments.var)


def _report(arguments: argparse.Namespace, survey: Survey, version: int, *, created: bool, baseline: bool) -> None:
    """The file's own statistics, with σ as the layer defines it."""
    config, moments = survey.config, survey.moments
    lost = config.variance == "unbiased"
    columns = [
        {
            "column": config.feature_name(channel) or channel,
            "count": int(count),
            "missing": 1 - count / survey.values,
            "mean": mean if count else None,
            "std": math.sqrt(var * (count / max(count - lost, 1))) if count else None,
        }
        for channel, (count, mean, var) in enumerate(np.array([moments.count, moments.mean, moments.var]).T.tolist())
    ]
    if arguments.json:
        left_out = [{"column": name, "reason": reason} for name, reason in survey.left_out]
        summary = {"name": arguments.name, "version": version, "created": created, "rows": survey.rows}
        print_json(summary | {"baseline": baseline, "columns": columns, "left_out": left_out})
        return
    print_table(
        ["column", "count", "missing", "mean", "σ"],
        ((c["column"], c["count"], f"{c['missing']:.1%}", c["mean"], c["std"]) for c in columns),
        text_columns=["column"],
    )
    survey.print_left_out()
    rows = counted(survey.rows, "row")
    done = f"Created {arguments.name} from {rows}" if created else f"Added {rows} to {arguments.name}"
    if baseline:
        print_line("These rows are now in its baseline, which drift is judged against.")
    else:
        print_line(f"A baseline takes {FEWEST_ROWS} rows at once, so the layer only learnt from these.")
    print_line(f"{done}; it is at version {version}.")
