"""Filling an engine's store with keys and history, and looking into it."""

import numpy as np

from bn_engine.batch import Batch
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.buckets import Bucket
from bn_engine.monitor.record.traffic import Series, Traffic
from bn_engine.operations import model_writes
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.keyed import Grouping, KeyedUpdate


def keyed_write(engine, table, keys, value=1.0, idempotency_key=None):
    """One row of `value` for each key."""
    layer = engine.layer(table)
    batch = Batch(np.full((len(keys), layer.config.num_features), value), layer.config, table=True)
    grouping = Grouping.of([engine.cache.key_layer(table, key) for key in keys], np.arange(len(keys)))
    return KeyedUpdate(engine, layer, batch, grouping, Conditions(key=idempotency_key)).write


def observe_keys(engine, *arguments, **options):
    return engine.commit(keyed_write(engine, *arguments, **options))


def delete_model(engine, model):
    engine.commit(model_writes.delete(model, True, Conditions()))


def count_rows(engine, table):
    with engine.database.reading() as session:
        return session.run(f"SELECT COUNT(*) FROM {table}")[0][0]


def send_from_sources(engine, layer, moments, sources=100):
    buckets = []
    for source in range(sources):
        traffic = Traffic.empty(layer.config.num_features, Series(source=f"s{source}"))
        traffic.samples = traffic.table[0] = traffic.table[2] = 10
        statistics = layer.state.table[:2]
        buckets += [Bucket(layer.name, 0, 0, at, at + 1, 0, None, statistics, traffic) for at in moments]
    with engine.database.writing() as session:
        bucket_rows.insert(session, buckets)
