"""Filling an engine's store with keys and history, and looking into it."""

import numpy as np

from bn_core.profile.accumulator import Keys
from bn_core.profile.moments import Missing, Moments
from bn_core.profile.profile import Profile
from bn_engine.layers.batch import Batch
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.buckets import Bucket
from bn_engine.monitor.record.series import Series
from bn_engine.monitor.record.tails import with_tails
from bn_engine.operations import model_writes
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.keyed import KeyedUpdate


def keyed_write(engine, table, keys, value=1.0, idempotency_key=None):
    """One row of `value` for each key."""
    layer = engine.layer(table)
    batch = Batch(np.full((len(keys), layer.config.num_features), value), layer.config, table=True)
    grouping = Keys.of([engine.cache.key_layer(table, key) for key in keys], np.arange(len(keys)))
    return KeyedUpdate(engine, layer, batch, grouping, Conditions(key=idempotency_key)).write


def observe_keys(engine, *arguments, **options):
    return engine.commit(keyed_write(engine, *arguments, **options))


def delete_model(engine, model):
    engine.commit(model_writes.delete(model, True, Conditions()))


def count_rows(engine, table):
    with engine.database.reading() as session:
        return session.run(f"SELECT COUNT(*) FROM {table}")[0][0]


def ten_rows(channels):
    moments = Moments.of(10, np.zeros(channels), 1)
    return with_tails(Profile.of(10, moments, Missing(np.zeros(channels))), np.repeat([[0.0], [1.0]], channels, axis=1))


def send_from_sources(engine, layer, moments, sources=100):
    buckets = []
    for source in range(sources):
        facts = layer.state.table[:2], ten_rows(layer.config.num_features), Series(source=f"s{source}")
        buckets += [Bucket(layer.name, 0, 0, at, at + 1, 0, None, *facts) for at in moments]
    with engine.database.writing() as session:
        bucket_rows.insert(session, buckets)
