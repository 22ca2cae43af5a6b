"""Shorthands for tests that train a table through the Python client."""

import numpy as np

import embcache
from harness.player import scan_all


def unpooled(table, keys):
    return embcache.Feature(table, np.asarray(keys), None, pooling="none")


def ones(batch):
    return [np.ones(output.shape, np.float32) for output in batch.outputs]


def train(client, table, keys, gradient=1.0, **hyperparameters):
    """One step in which each key gets this gradient, by default with lr 1."""
    batch = client.lookup([unpooled(table, keys)])
    gradients = [gradient * one for one in ones(batch)]
    return client.step([(batch, gradients)], **{"lr": 1.0, **hyperparameters})


def counting_table(client, name="counts", dim=64, **spec):
    """After train(), a row's weights are minus the number of times that it was trained."""
    return client.table(name, dim=dim, optimizer="sgd", init="zeros", **spec)


def counts(table, keys):
    weight = table.read(np.asarray(keys))["weight"]
    assert (weight == weight[:, :1]).all()
    return (-weight[:, 0]).tolist()


def push_out(client, megabytes=4):
    """Trains other rows, in steps that each need all of a 1 MiB cache, so no old row stays."""
    table = counting_table(client, "filler", dim=256)
    for keys in np.arange(megabytes * 1024).reshape(megabytes, -1):
        train(client, table, keys)


def everything(client):
    """All that a model holds, in a form that == compares bit for bit."""
    state = {"step count": client.step_count}
    for info in client.tables():
        rows = scan_all(client.open_table(info.name))
        state[info.name] = (info.step, {name: array.tobytes() for name, array in rows.items()})
    return state
