"""One sentence on how a column of a file differs from its reference."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bn_engine.monitor.judging.numbers import number, percent

_FAR = 8.0  # in the reference's σ. A repeated value beyond that, and beyond its quantiles, is a code
_COMMON = 0.15  # of the rows, beyond the value's share in the reference

Column = Mapping[str, Any]  # with `mean`, `var` and `missing_rate`


def sentence(column: Column, quantiles: Sequence[float] | None, reference: Column) -> str:
    """`column` is a channel of a drift report, with its `title`."""
    reasons = {*column["reasons"], *(column["unusual"] or ())}
    clauses = [*_clauses(column, reasons, quantiles, reference)]
    if not clauses and reasons:
        clauses = [f"has values that are distributed differently ({', '.join(sorted(reasons))})"]
    if not clauses:
        clauses = [f"is like the {reference['name'].lower()}: {_moments(column)}, beside {_moments(reference)}"]
    return f"{column['title']} {', and '.join(clauses)}."


def _clauses(column: Column, reasons: set[str], quantiles: Sequence[float] | None, reference: Column) -> Iterator[str]:
    if "missing" in reasons:
        before = percent(reference["missing_rate"] or 0)
        yield f"is missing in {percent(column['missing_rate'])} of the rows, where {before} is usual"
    if column["mean"] is None or reference["mean"] is None:
        return
    sigma, usual = math.sqrt(reference["var"]), reference.get("quantiles") or []
    repeated = Counter(quantiles or ()).most_common()
    for value, count in (each for each in repeated if each[1] > 1):
        share, usual_share = count / len(quantiles or ()), usual.count(value) / max(len(usual), 1)
        is_far = abs(value - reference["mean"]) > _FAR * sigma and not (usual and usual[0] <= value <= usual[-1])
        is_code = is_far and abs(value - column["mean"]) > math.sqrt(column["var"])  # and not the column's new level
        if is_code or (usual and reasons and share > usual_share + _COMMON):
            before = percent(usual_share) if usual_share else _moments(reference)
            yield f"is {number(value, digits=12)} in about {percent(share)} of the rows, where {before} is usual"
            return
    gap = abs(column["mean"] - reference["mean"])
    if "statistics" in reasons:
        yield "does not fit the statistics that would scale it"
    if "mean" in reasons:
        yield f"has moved from a mean of {number(reference['mean'], gap)} to {number(column['mean'], gap)}"
    if "spread" in reasons:
        yield f"has gone from a σ of {number(sigma)} to {number(math.sqrt(column['var']))}"


def _moments(column: Column) -> str:
    if column["mean"] is None:
        return "no values"
    sigma = math.sqrt(column["var"])
    return f"{number(column['mean'], sigma)} ± {number(sigma)}"
