"""Prefetching from a DataLoader, its worker processes, and Ctrl-C."""

import os
import signal
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import embcache
from embcache.torch import Embedding, Optimizer, Prefetcher
from harness.twins import Trainer, assert_same, declare, keys_for, rows_of


def test_batches_come_in_order_and_are_announced_early():
    events = []
    loader = Prefetcher(range(4), lambda batch: events.append(f"+{batch}"), depth=2)
    for _ in range(2):
        events.clear()
        for batch in loader:
            events.append(str(batch))
        assert " ".join(events) == "+0 +1 +2 0 +3 1 2 3"
    assert len(loader) == 4
    with pytest.raises(embcache.InvalidError, match="depth must be 1 or more"):
        Prefetcher([], print, depth=0)


@pytest.mark.parametrize(
    ("keys", "expected"), [("abcd", "+a +b +c 0 +d 1 2 3"), ("a", "+a 0 1 2 3")]
)
def test_a_second_iterable_is_announced_and_no_batch_is_read_early(keys, expected):
    events, batches = [], iter(range(4))
    for batch in Prefetcher(batches, lambda item: events.append(f"+{item}"), depth=2, keys=keys):
        assert batches.__length_hint__() == 3 - batch
        events.append(str(batch))
    assert " ".join(events) == expected


def test_a_deep_prefetch_from_a_worker_holds_few_descriptors_and_little_shared_memory(make_daemon):
    client = make_daemon({"server.request_memory": "8MiB"}).connect()
    embedding = Embedding(declare(client, dim=1))
    examples = [{"keys": torch.full((4000,), n)} for n in range(300)]
    loader = DataLoader(examples, batch_size=None, num_workers=1)
    descriptors = len(os.listdir("/proc/self/fd"))
    batches = iter(Prefetcher(loader, lambda batch: embedding.prefetch(batch["keys"]), 1024))
    first = next(batches)
    assert len(os.listdir("/proc/self/fd")) < descriptors + 50
    assert embedding(first["keys"]).shape == (4000, 1)
    assert client.stats()["prefetches"] == 300  # the library dropped none for lack of room
    assert [int(batch["keys"][-1]) for batch in batches] == list(range(1, 300))


@pytest.mark.parametrize("count", [10, 300_001])
def test_keys_may_be_overwritten_after_their_lookup(client, count):
    embedding = Embedding(declare(client, optimizer="sgd", init="zeros", dim=1))
    optimizer, keys = Optimizer(embedding, 1.0), torch.arange(count) % 3
    embedding.prefetch(keys)
    embedding(keys).backward(torch.arange(count).remainder(3).float()[:, None])
    keys.fill_(5)
    for _ in range(2):  # the second looks the keys up again
        optimizer.step()
    expected = [-2 * key * len(range(key, count, 3)) for key in range(3)]
    assert embedding.table.read([0, 1, 2, 5])["weight"].ravel().tolist() == [*expected, 0]


def test_failure_of_the_loader_comes_in_its_turn():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(Prefetcher((6 // n for n in (3, 2, 0)), lambda batch: None))
    assert seen == [2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_prefetching_from_workers_reuses_plans_and_changes_no_bits(daemon, workers):
    expected = Trainer.cached(declare(daemon.connect("plain")))
    expected.train([*range(10)] * 2)
    client = daemon.connect()
    t = Trainer.cached(declare(client))
    examples = torch.cat([keys_for(seed) for seed in range(10)])
    loader = DataLoader(examples, batch_size=6, num_workers=workers)
    for _ in range(2):
        for keys in Prefetcher(loader, t.model.bag.prefetch):
            t.zero_grad()
            t.model(keys).backward()
            t.step()
    assert_same(t.weights(), expected.weights())
    assert client.stats()["prefetches"] == 20
    assert client.stats()["plans_reused"] > 0


def test_worker_that_uses_the_module_gets_an_error_and_leaves_the_parent_alone(client):
    embedding = Embedding(declare(client, optimizer="sgd", init="zeros", dim=1))
    waiting = embedding(torch.tensor([0]))
    loader = DataLoader([0], num_workers=1, collate_fn=lambda keys: embedding(torch.tensor(keys)))
    batches = iter(loader)
    with pytest.raises(embcache.Error, match="fork"):
        next(batches)
    assert not list(batches)  # ends the worker, whose clean-up could swallow a later test's Ctrl-C
    waiting.sum().backward()
    Optimizer(embedding, 1.0).step()
    assert rows_of(embedding.table, 1).item() == -1


@pytest.mark.parametrize("call", ["forward", "step"])
def test_ctrl_c_interrupts_a_waiting_call(daemon, call):
    t = Trainer.cached(declare(daemon.connect(timeout=None)))
    t.model(keys_for(0)).backward()
    interrupt = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.pid, os.WUNTRACED)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            t.model(keys_for(1)) if call == "forward" else t.step()
    finally:
        daemon.process.send_signal(signal.SIGCONT)
        signal.signal(signal.SIGINT, handler)
    assert daemon.connect().step_count in ((0,) if call == "forward" else (0, 1))
