"""What admit_after saves and costs, and what the options cost a step, beside the last release."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

import embcache
from bench.report import Report, alternate
from bench.trainer import Trainer, row_bytes, step_seconds
from bench.workload import HOT, THREADS, Floats, Keys, Shape, zipf_keys
from harness import builds
from harness.daemon import Daemon

DIM = 16
ADMIT_AFTER = (1, 2, 5)
STEPS = 12  # in a round

Clicks = tuple[Floats, Keys]  # labels [N] and ids [N, fields]


def criteo() -> Clicks | None:
    path = Path(os.environ.get("EMBCACHE_TEST_DATA", ""), "criteo-10k.tsv")
    if not path.exists():
        return None
    sys.path.append(str(builds.ROOT / "client/examples"))
    from readers import read_criteo

    labels, _, ids = read_criteo(path)
    return labels, ids


def one_off_stream(rows: int, fields: int = 8) -> Clicks:
    """Seven ids in ten come once. The others are Zipf's, and all have a part in the label."""
    random = np.random.default_rng(0)
    ids = zipf_keys(random, rows * fields, 100_000, 1.05)
    once = random.random(len(ids)) < 0.7
    effects = np.where(once, random.normal(size=len(ids)), random.normal(size=100_000)[ids])
    ids = np.where(once, 100_000 + np.arange(len(ids)), ids).reshape(rows, fields)
    labels = random.logistic(size=rows) < effects.reshape(rows, fields).sum(axis=1) - 1
    return labels.astype(np.float32), ids


def auc(labels: Floats, scores: Floats) -> float:
    negatives, positives = np.sort(scores[labels == 0]), scores[labels == 1]
    below = sum(np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    return float(np.mean(below) / 2 / len(negatives))


def factorise(client: embcache.Client, table: embcache.Table, clicks: Clicks, batch: int) -> float:
    """Trains a factorisation machine on four fifths, and gives its AUC on the rest.

    A row's first value is its linear weight, and the others are its factors.
    """
    labels, ids = clicks
    keys = ids * ids.shape[1] + np.arange(ids.shape[1])
    end, scores = len(labels) * 4 // 5, []
    bias = np.log(labels[:end].mean() / (1 - labels[:end].mean()))
    starts = [*range(0, end, batch), *range(end, len(labels), batch)]
    for start, stop in zip(starts, [*starts[1:], len(labels)]):
        feature = embcache.Feature(table, keys[start:stop].ravel(), None, pooling="none")
        found = client.lookup([feature], train=start < end)
        rows = found.outputs[0].reshape(stop - start, -1, DIM)
        slopes = rows.sum(axis=1, keepdims=True) - rows
        pairs = (rows * slopes)[..., 1:].sum(axis=(1, 2)) / 2
        score = bias + rows[..., 0].sum(axis=1) + pairs
        if start >= end:
            scores.append(score)
            continue
        slopes[..., 0] = 1
        errors = 1 / (1 + np.exp(-score)) - labels[start:stop]
        client.step([(found, [(errors[:, None, None] * slopes).reshape(-1, DIM)])], lr=0.05)
    return auc(labels[end:], np.concatenate(scores))


def admission(report: Report, label: str, clicks: Clicks, batch: int) -> None:
    for steps in ADMIT_AFTER:
        with Daemon({"cache.size": "2MiB", "cache.device": "cpu"}, variant="release") as daemon:
            client = daemon.start().connect()
            table = client.table("t", DIM, "adagrad", initial_accumulator=1.0, admit_after=steps)
            score = factorise(client, table, clicks, batch)
            client.commit()
            info, written = table.describe(), client.stats()["disk_written_bytes"]
        name = f"{label}, admit_after={steps}"
        report.add(f"{name}: rows", info.rows, "", detail=f"{info.waiting:,} keys wait")
        report.add(f"{name}: written", written / 2**20, "MiB")
        report.add(f"{name}: AUC", 100 * score, "%")


def hot_trainer(
    stack: contextlib.ExitStack, shape: Shape, program: str | None, **options: Any
) -> Trainer:
    """Every row exists, in the cache."""
    size = shape.tables * shape.rows * row_bytes("adam", shape.dim) * 5 // 4
    settings = {"cache.size": size, "cache.device": "cpu", "server.threads": THREADS}
    daemon = stack.enter_context(Daemon(settings, variant="release", program=program))
    client = daemon.start().connect()
    stack.callback(client.drop_model)
    for index in range(shape.tables):
        table = client.table(str(index), shape.dim, "adam", **options)
        table.write(shape.arrival_order(), np.zeros((shape.rows, shape.dim), np.float32))
    trainer = Trainer(daemon.socket, "default", shape)
    stack.callback(trainer.close)
    return trainer


def step_times(report: Report) -> None:
    shape = dataclasses.replace(HOT, rows=HOT.rows // (32 if report.quick else 4))
    built = builds.make("released-daemon", capture_output=True, text=True)
    release = built.stdout.splitlines()[-1] if built.returncode == 0 else None
    ttl = {"ttl_steps": 10**6}
    races = {
        "a step with no options ÷ the release's": ({}, {}, release),
        "a step with ttl_steps ÷ the release's": (ttl, ttl, release),
        "a step with admit_after ÷ one without": ({"admit_after": 3}, {}, None),
        "a step with max_rows ÷ one without": ({"max_rows": shape.rows}, {}, None),
    }
    for name, (ours, theirs, program) in races.items():
        if "release" in name and not release:
            report.skip(name, "the release cannot be built without the repository's history")
            continue
        with contextlib.ExitStack() as stack:
            trainers = {
                "ours": hot_trainer(stack, shape, None, **ours),
                "theirs": hot_trainer(stack, shape, program, **theirs),
            }
            times = alternate(
                {
                    who: lambda number, t=trainer: step_seconds(t.run, shape.keys(number, STEPS))
                    for who, trainer in trainers.items()
                },
                3 if report.quick else 15,
            )
        report.ratio(name, times["ours"], times["theirs"], at_most=1.03 if program else None)


def run(report: Report) -> None:
    if sample := criteo():
        admission(report, "Criteo", sample, 128)
    else:
        report.skip("Criteo", "EMBCACHE_TEST_DATA has no criteo-10k.tsv")
    admission(report, "one-off keys", one_off_stream(30_000 if report.quick else 500_000), 512)
    step_times(report)
