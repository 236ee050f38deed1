"""`bnserve fit`: measure a whole file here, then send its statistics and its baseline as one update."""

import argparse
import math
import re
import shlex
from typing import Any

import numpy as np

from bn_cli.connection import connect
from bn_cli.display import counted, print_json, print_line, print_note, print_table
from bn_cli.failure import Failure
from bn_cli.table_history import print_lessons, teach
from bn_cli.table_survey import Survey, surveyed
from bn_client import Client, NotFound, Shard
from bn_engine.baseline import FEWEST_ROWS
from bn_engine.config import LayerConfig, check_name
from bn_engine.errors import InvalidInput
from bn_engine.monitor.alarm import replay
from bn_engine.shards import require_enough
from bn_engine.state import require_finite_result


def fit(arguments: argparse.Namespace) -> None:
    check_name(arguments.name)
    settings = {flag: value for flag in ("variance", "axis", "eps") if (value := getattr(arguments, flag)) is not None}
    with connect(arguments) as client:
        config = _existing_config(client, arguments.name, settings)
        if config is None:
            _mind_earlier_keys(client, arguments.name, by_key=bool(arguments.by))
        with surveyed(arguments, config, settings | ({} if "eps" in settings else {"scaling": "standard"})) as survey:
            _require_usable(survey)
        baseline = survey.rows >= FEWEST_ROWS
        if config is None and not arguments.by:  # only now, so that a bad file leaves no layer behind
            client.create(arguments.name, **survey.config.model_dump(mode="json", exclude_unset=True))
        elif config is None:
            _create_keys(client, arguments.name, survey)
        # Before the statistics, since a key that may not change the step is refused here.
        usual = survey.history and teach(client, arguments.name, survey.history, arguments.step)
        if arguments.by:
            version = _fit_by_key(client, arguments.name, survey, baseline, is_new=config is None)
        else:
            version = client.moments(arguments.name, [survey.shard()], baseline=baseline)
    _report(arguments, survey, version, usual, created=config is None, baseline=baseline)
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


def _fit_by_key(client: Client, name: str, survey: Survey, baseline: bool, is_new: bool) -> int:
    """The new layers come at once and empty. Then all learn at once."""
    if not is_new:
        _create_keys(client, name, survey)
    shards = {name: [survey.shard()], **_shards_by_key(survey)}
    return client.model_moments(shards, baseline=[name] if baseline else False)[name]


def _create_keys(client: Client, name: str, survey: Survey) -> None:
    known, config = {layer.name for layer in client.layers(name)}, survey.config.model_dump(mode="json")
    if new := [layer for layer in (name, *_shards_by_key(survey)) if layer not in known]:
        client.put_model(name, [{"name": layer[len(name) + 1 :], "config": config} for layer in new], ordered=False)


def _shards_by_key(survey: Survey) -> dict[str, list[Shard]]:
    """A key without a value has nothing to teach, and the model's own layer serves it."""
    return {
        layer: [Shard(moments.count, moments.mean, moments.var, rows)]
        for layer, (rows, moments) in survey.by_key.items()
        if moments.count.any()
    }


def _existing_config(client: Client, name: str, settings: dict[str, Any]) -> LayerConfig | None:
    try:
        config = LayerConfig(**client.get(name).config)
    except NotFound:
        return None
    if config.frozen:  # known before the file is read
        raise Failure(f"the layer {name} is frozen")
    if "eps" in settings and config.scaling == "standard":
        raise Failure(f"--eps is for a new layer, and {name} exists and adds none")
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
    if survey.history:
        replay.require_enough(survey.history)


def _report(
    arguments: argparse.Namespace,
    survey: Survey,
    version: int,
    usual: dict[str, Any] | None,
    *,
    created: bool,
    baseline: bool,
) -> None:
    """The file's own statistics, with σ as the layer defines it."""
    config, moments = survey.config, survey.moments
    lost = config.variance == "unbiased"
    columns = [
        {
            "column": config.feature_name(channel) or int(survey.labels.get(channel, channel)),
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
        summary |= {"keys": len(survey.by_key)} if arguments.by else {}
        summary |= {"usual": usual} if usual else {}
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
    if arguments.by:
        done += f", with statistics for {counted(len(survey.by_key), 'key')}"
    if baseline:
        print_line("These rows are now in its baseline, which drift is judged against.")
    else:
        print_line(f"A baseline takes {FEWEST_ROWS} rows at once, so the layer only learnt from these.")
    if usual:
        print_lessons(usual, arguments.step)
    print_line(f"{done}; it is at version {version}.")
