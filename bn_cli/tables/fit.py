"""`bnserve fit`: measure a whole file here, and hand its summary to `client.fit`."""

import argparse
import math
import re
import shlex
import warnings
from typing import Any

import numpy as np

from bn_cli.connection import connect
from bn_cli.display import counted, print_json, print_line, print_note, print_table
from bn_cli.failure import Failure
from bn_cli.incidents import print_lessons
from bn_cli.survey import Survey
from bn_cli.tables.surveying import surveyed
from bn_client import Client, LayerInfo, NotFound
from bn_client.calls.fitting import require_settings
from bn_core.errors import InvalidInput
from bn_core.names import check_name, check_tag
from bn_core.options import Caller
from bn_engine.layers.config import LayerConfig
from bn_engine.tuning import TUNING

_FEWEST_ROWS = TUNING.drift.fewest_rows  # for a baseline


def fit(arguments: argparse.Namespace) -> None:
    check_name(arguments.name)
    if arguments.snapshot is not None:
        check_tag(arguments.snapshot)
    given = {flag: getattr(arguments, flag) for flag in ("variance", "axis", "eps")}
    settings = {flag: value for flag, value in given.items() if value is not None}
    with connect(arguments) as client:
        config = _existing_config(client, arguments.name, settings)
        if config is None and not arguments.replace:
            _mind_earlier_keys(client, arguments.name, by_key=bool(arguments.by))
        known = client.alarm(arguments.name).common_values if config and arguments.time else {}
        with surveyed(arguments, config, settings, known) as survey:
            if not np.any(survey.whole.count):
                raise InvalidInput("empty_batch", "there are no values to learn from")
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as surprises:
            layer = client.fit(
                arguments.name, survey.summary, replace=arguments.replace, snapshot=arguments.snapshot, **settings
            )
    _report(arguments, survey, layer)
    for surprise in surprises or ():
        print_note(str(surprise.message))
    if config is None and not arguments.columns:
        _mention_indices(arguments.name, survey.config)


def _mind_earlier_keys(client: Client, name: str, *, by_key: bool) -> None:
    """Deleting a layer alone leaves its keys' layers, and a new one of that name would take them for its own."""
    if others := client.layers(f"{name}."):
        found = f"{counted(len(others), 'layer')} under it, such as {others[0].name}"
        remedy = f"to start over, run `bnserve delete {name} --model`"
        if by_key:
            raise Failure(f"there is no layer {name}, but {found}, which --by would add to; {remedy}")
        print_note(f"{name} is new, but has {found}, which --by would take for its keys; {remedy}")


def _mention_indices(name: str, config: LayerConfig) -> None:
    """They stay features, as they have always been: callers may send them."""
    if indices := [x for x in config.feature_names or () if re.fullmatch(r"Unnamed: \d+(\.\d+)?", x)]:
        print_note(
            f"{', '.join(map(repr, indices))} looks like pandas' index, and is now a feature; to leave it out, "
            f"delete {name} and fit again with --exclude {shlex.quote(','.join(indices))}"
        )


def _existing_config(client: Client, name: str, settings: dict[str, Any]) -> LayerConfig | None:
    try:
        config = client.get(name).config
    except NotFound:
        return None
    if config["frozen"]:  # these are known before the file is read
        raise Failure(f"the layer {name} is frozen")
    require_settings(name, config, settings, Caller.COMMAND)
    return LayerConfig(**config)


def _report(arguments: argparse.Namespace, survey: Survey, layer: LayerInfo) -> None:
    columns, has_baseline = _columns(survey), survey.summary.rows >= _FEWEST_ROWS
    created, keys, usual = (layer.document[field] for field in ("created", "keys", "usual"))
    if arguments.json:
        left_out = [{"column": name, "reason": reason} for name, reason in survey.left_out]
        summary = {"name": arguments.name, "version": layer.version, "created": created, "rows": survey.summary.rows}
        summary |= {"keys": keys} if arguments.by else {}
        summary |= {"usual": usual} if usual else {}
        summary |= {"categories": layer.categories} if layer.categories else {}
        summary |= {"snapshot": arguments.snapshot} if arguments.snapshot else {}
        print_json(summary | {"baseline": has_baseline, "columns": columns, "left_out": left_out})
        return
    print_table(
        ["column", "count", "missing", "mean", "σ"],
        ((c["column"], c["count"], f"{c['missing']:.1%}", c["mean"], c["std"]) for c in columns),
        text_columns=["column"],
    )
    survey.print_left_out()
    if not has_baseline:
        outcome = "now has none" if arguments.replace else "only learnt from these"
        print_line(f"A baseline takes {_FEWEST_ROWS} rows at once, so the layer {outcome}.")
    elif arguments.replace:
        print_line("These rows alone are now its baseline, which drift is judged against.")
    else:
        print_line("These rows are now in its baseline, which drift is judged against.")
    if usual:
        print_lessons(usual, arguments.step)
    rows = counted(survey.summary.rows, "row")
    if created:
        done = f"Created {arguments.name} from {rows}"
    elif arguments.replace:
        done = f"Refitted {arguments.name} to {rows} alone"
    else:
        done = f"Added {rows} to {arguments.name}"
    if arguments.by:
        done += f", with statistics for {counted(keys, 'key')}"
    tagged = f", tagged {arguments.snapshot}" if arguments.snapshot else ""
    print_line(f"{done}; it is at version {layer.version}{tagged}.")


def _columns(survey: Survey) -> list[dict[str, Any]]:
    """Return the file's own statistics, with σ as the layer defines it."""
    config, whole = survey.config, survey.whole
    lost = config.variance == "unbiased"
    table = np.array([whole.count, whole.missing, whole.mean, whole.var]).T.tolist()
    return [
        {
            "column": config.feature_name(channel) or int(survey.labels.get(channel, channel)),
            "count": int(count),
            "missing": missing / (count + missing) if count else 1.0,
            "mean": mean if count else None,
            "std": math.sqrt(var * (count / max(count - lost, 1))) if count else None,
        }
        for channel, (count, missing, mean, var) in enumerate(table)
    ]
