"""A made table of trips, with categories, private text and two columns that move together."""

import numpy as np
import pandas as pd

BY_DAY = {"time": "when", "step": 86_400}
FIRST_DAY = pd.Timestamp("2021-01-04")
CARRIERS = {"UA": 0.4, "B6": 0.3, "<b>EV</b>": 0.2, "=1+1": 0.1}


def trips(days, first=0, rows=300):
    """Each day has the same rows, whichever call makes it."""
    return pd.concat([day(number, rows) for number in range(first, first + days)], ignore_index=True)


def day(number, rows=300):
    rng = np.random.default_rng(number)
    rows = int(rows * rng.uniform(0.9, 1.1))
    table = pd.DataFrame({"when": date(number) + pd.to_timedelta(np.sort(rng.integers(86_400, size=rows)), "s")})
    table["carrier"] = rng.choice(list(CARRIERS), rows, p=list(CARRIERS.values()))
    table.loc[rng.integers(rows), "carrier"] = f"Secret Air {number % 5}"
    customers = np.where(rng.random(rows) < 0.3, rng.integers(3, size=rows), rng.integers(10**6, size=rows))
    table["email"] = [f"secret{customer}@example.org" for customer in customers]
    table["zip"] = rng.choice([10001, 10002, 94103], rows)
    table["distance"] = rng.uniform(300, 2500, rows).round()
    table["minutes"] = (table.distance / 7 + rng.normal(20, 15, rows)).round()
    table["planned"] = rng.normal(50, 10, rows).round(1)
    table["actual"] = rng.normal(50, 10, rows).round(1)
    return table


def date(number):
    return FIRST_DAY + pd.Timedelta(days=number)


def shuffled(table):
    return table.assign(minutes=np.random.default_rng(0).permutation(table.minutes))


def _in_some(table, column, every, value):
    return table.assign(**{column: table[column].mask(np.arange(len(table)) % every == 0, value)})


# Each gives a spoilt day, with its incident's reasons and a part of its sentence.
FAULTS = {
    "letter case": (
        lambda x: x.assign(carrier=x.carrier.str.lower()),
        ["mix", "new_values"],
        "carrier has new or rare values, such as 'ua', 'b6', '<b>ev</b>', in 9",
    ),
    "unknown": (lambda x: _in_some(x, "carrier", 5, "??"), ["new_values"], "such as '??', in 2"),
    "empty": (
        lambda x: _in_some(x, "carrier", 3, ""),
        ["missing"],
        "carrier is missing in 34% of the rows, up from none",
    ),
    "one value": (lambda x: x.assign(carrier="B6"), ["stuck"], "carrier is stuck at 'B6'"),
    "renamed": (lambda x: x.replace("UA", "United"), ["mix", "new_values"], "and no longer has 'UA'"),
    "dropped": (lambda x: x[x.carrier != "=1+1"], ["mix"], "carrier is '=1+1' in 0% of the rows"),
    "code": (lambda x: x.replace({"zip": {94103: 9410}}), ["mix", "new_values"], "zip has new values, such as '9410'"),
    "private, empty": (lambda x: x.assign(email=None), ["missing"], "email is missing in 100%"),
    "private, stuck": (lambda x: x.assign(email="secret@example.org"), ["stuck"], "email is stuck at one value"),
    "shuffled": (shuffled, ["relation"], "no longer moves with"),
    "explained": (lambda x: x.assign(minutes=100.0), ["stuck", "mean"], "minutes is stuck"),
    "copies": (lambda x: pd.concat([x[::2]] * 2), ["repeated"], "% of the rows are copies of others, up from none"),
}
