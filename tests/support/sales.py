"""A made table of sales, and a check that two layers were fitted to the same one."""

import numpy as np
import pandas as pd

SHOPS = {"Zürich": 1, "Oslo": 2, "Bern": 4}
BY_DAY_AND_SHOP = {"time": "when", "step": 86_400, "by": "shop"}


def sales(days=20, rows_a_day=300, start="2013-03-01", level=1, seed=0):
    rng, rows = np.random.default_rng(seed), days * rows_a_day
    when = pd.Timestamp(start) + pd.to_timedelta(np.arange(rows) * 86_400 // rows_a_day, "s")
    table = pd.DataFrame({"when": when.astype("datetime64[us]"), "shop": rng.choice(list(SHOPS), rows), "note": "-"})
    table["price"] = level * rng.lognormal(3, 0.2, rows) * table.shop.map(SHOPS)
    table["items"] = 1 + rng.poisson(3, rows)
    table["stamp"] = np.where(
        (table.index < rows_a_day // 10) | (table.index % 7 == 0), np.nan, rng.normal(1e9, 1, rows)
    )
    table["paid"] = rng.random(rows) < 0.8
    return table


def rank_error(quantiles, values):
    """How far any quantile is from its rank among the values."""
    ordered, ranks = np.sort(values.dropna()), (np.arange(len(quantiles)) + 0.5) / len(quantiles)
    low, high = (np.searchsorted(ordered, quantiles, side) / len(ordered) for side in ("left", "right"))
    return np.maximum(low - ranks, ranks - high).max()


def assert_fitted_to(client, name, table, tolerance=0.02):
    layer, baseline = client.get(name), client.baseline(name)
    columns = table[layer.config["feature_names"]].astype(float)
    assert layer.count.tolist() == columns.count().tolist()
    np.testing.assert_allclose(layer.running_mean, columns.mean(), rtol=1e-12)
    np.testing.assert_allclose(layer.running_var, columns.var(), rtol=1e-6)
    assert baseline.samples == len(table)
    for channel in baseline.channels:
        assert abs(channel.missing_rate - columns[channel.name].isna().mean()) < 1e-12
        assert rank_error(channel.quantiles, columns[channel.name]) < tolerance


def assert_knows_the_shops(client, name, table):
    """The statistics, the baselines and the usual ranges, of the table and of a key."""
    oslo, day = table[table.shop == "Oslo"], table.when.dt.day == 9
    assert_fitted_to(client, name, table)
    assert_fitted_to(client, f"{name}.Oslo", oslo, tolerance=0.05)
    feeds = {feed.key: feed.state for feed in client.alarm(name).feeds}
    assert feeds == dict.fromkeys([None, *SHOPS], "watching")
    for layer, rows in ((name, table[day]), (f"{name}.Oslo", oslo[day[oslo.index]])):
        assert client.compare(layer, rows, extra="ignore").unusual is False
        assert client.compare(layer, rows.assign(price=rows.price * 3), extra="ignore").unusual is True
