"""Outputs and gradients on the GPU.

Torch cannot run on the emulator. So without a GPU, CPU tensors over the emulated device's pages
stand in for CUDA tensors: that checks every request that names device memory, but no stream.
"""

import ctypes
import math
import mmap
import os
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import embcache
from embcache.torch import (
    Embedding,
    EmbeddingBag,
    Optimizer,
    _bags,
    _buffers,
    _ranks,
    clip_grad_norm_,
    shard_of,
)
from harness import builds
from harness.ranks import run_ranks
from harness.twins import (
    DIM,
    ROWS,
    Trainer,
    assert_close,
    declare,
    keys_for,
    loss_of,
    plain_optimizer,
    rows_of,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")


def second_mapping(array, device):
    """A tensor over a DeviceArray's pages. Its own address stays closed to the host."""
    libc = ctypes.CDLL(None)
    libc.mremap.restype = ctypes.c_void_p
    skip, count = array.address % mmap.PAGESIZE, math.prod(array.shape)
    size, may_move = ctypes.c_size_t(skip + 4 * count), 1
    start = libc.mremap(ctypes.c_void_p(array.address - skip), ctypes.c_size_t(0), size, may_move)
    assert libc.mprotect(ctypes.c_void_p(start), size, mmap.PROT_READ | mmap.PROT_WRITE) == 0
    values = (ctypes.c_float * count).from_address(start + skip)
    values.owner = array
    return torch.from_numpy(np.ctypeslib.as_array(values).reshape(array.shape))


def train_through_the_emulator(socket, driver, trainers_gpu):
    torch.cuda.is_available()  # torch looks for its driver once, and must not find the emulator
    os.environ["EMBCACHE_EMULATE_GPU"] = "1"
    ctypes.CDLL(driver)
    rank, size = dist.get_rank(), dist.get_world_size()
    table = declare(embcache.connect(socket, f"job.{trainers_gpu}.{size}.{rank}"))
    ours, theirs = Trainer.cached(table, process_group=dist.group.WORLD), Trainer.plain(table)
    with (
        mock.patch.object(_buffers, "_ordinal", return_value=trainers_gpu),
        mock.patch.object(_buffers, "_on_gpu", side_effect=second_mapping) as mapped,
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        for t, ranks in ((ours, [rank]), (theirs, range(size))):
            for seed in range(3):
                t.sparse.zero_grad()
                for bags, length in ((0, 1), (3, 2), (2, 20)):
                    outputs = [t.model.bag(keys_for(seed + r, bags, length)) for r in ranks]
                    (sum(map(loss_of, outputs)) / len(ranks)).backward()
                clip_grad_norm_(t.model.bag, 1.0)
                t.sparse.step()
    owned = shard_of(np.arange(ROWS), size) == rank
    assert_close(ours.weights()[0][owned], theirs.weights()[0][owned])
    return mapped.called, sum("on another GPU" in str(warning.message) for warning in warned)


@pytest.mark.emulator
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is in the way")
def test_device_buffers_are_used_on_the_daemons_gpu_alone(make_daemon):
    daemon = make_daemon({"cache.device": "cuda"}, variant="check")
    driver = str(builds.built("emulator/libcuda.so.1", "check"))
    for ranks, gpu in ((1, 0), (2, 0), (1, 1)):
        used = run_ranks(ranks, train_through_the_emulator, daemon.socket, driver, gpu)
        assert used == [(gpu == 0, int(gpu != 0))] * ranks


def pooled_gradient(device, mode, learned, count):
    """Of a few rows that are used many times, by the path that pools in the trainer."""
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(9, DIM, generator=random).to(device).requires_grad_()
    places = torch.randint(8, (count,), generator=random).numpy()
    weights = torch.randn(count, generator=random).requires_grad_() if learned else None
    offsets = None if mode == "none" else np.r_[0, np.arange(0, count + 1, 4)]
    output = _bags.Bags(None, places, offsets, mode, weights).pool(rows, places)
    output.backward(torch.randn(output.shape, generator=random).to(device))
    return [output.detach().cpu(), rows.grad.cpu(), *([weights.grad] if learned else [])]


POOLINGS = [("none", False), ("max", False), ("sum", True)]


@pytest.mark.parametrize("count", [0, 40])
@pytest.mark.parametrize(("mode", "learned"), POOLINGS)
def test_the_ordered_backward_gives_torchs_gradients(mode, learned, count):
    with mock.patch.object(_bags, "_sums_in_order", return_value=False):
        ours = pooled_gradient("cpu", mode, learned, count)
    torch.testing.assert_close(ours, pooled_gradient("cpu", mode, learned, count))


@needs_gpu
@pytest.mark.parametrize(("mode", "learned"), POOLINGS)
def test_a_backward_on_the_gpu_gives_the_same_bits_each_time(mode, learned):
    first, *others = (pooled_gradient("cuda", mode, learned, 200_000) for _ in range(5))
    torch.testing.assert_close(others, [first] * 4, rtol=0, atol=0)


def test_an_nccl_only_group_exchanges_on_its_modules_gpu():
    ranks = _ranks.Ranks(None)
    ranks.group, ranks._backends = mock.Mock(bound_device_id=None), {"cuda": "nccl"}
    ranks.note_device(torch.device("cuda", 3))
    assert ranks.carrier() == torch.device("cuda", 3)


def train_with_cuda_tensors(socket, backend):
    rank, size = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda", rank if backend == "nccl" else 0)
    table = declare(embcache.connect(socket, f"job.{rank}"), optimizer="sgd")
    theirs = nn.Embedding(ROWS, DIM, _weight=rows_of(table))
    ours = Embedding(table, dist.new_group(backend=backend), device=device)
    optimizers = Optimizer(ours, 0.1), plain_optimizer("sgd", theirs.parameters(), 0.1)
    for seed in range(3):
        ours.prefetch(keys_for(seed + rank))
        ours(keys_for(seed + rank).to(device)).square().sum().backward()
        (sum(theirs(keys_for(seed + r)).square().sum() for r in range(size)) / size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    owned = shard_of(np.arange(ROWS), size) == rank
    assert_close(rows_of(table)[owned], theirs.weight.detach()[owned])


@needs_gpu
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_ranks_with_cuda_tensors_train_as_torch_does(make_daemon, backend):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    daemon = make_daemon({"cache.device": "cuda"}, variant="release")
    run_ranks(2, train_with_cuda_tensors, daemon.socket, backend)


@needs_gpu
def test_memory_that_a_second_stream_is_using_is_neither_overwritten_nor_read(make_daemon):
    client = make_daemon({"cache.device": "cuda"}, variant="release").connect()
    table = declare(client, optimizer="sgd")
    module, side = Embedding(table, device="cuda"), torch.cuda.Stream()
    before, keys = rows_of(table), torch.arange(4)
    with torch.no_grad():
        output = module(keys)
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            copy = output.clone()
        del output
        module(keys + 4)
    side.synchronize()
    assert torch.equal(copy.cpu(), before[:4])

    def slow_fill(*arguments):
        torch.cuda._sleep(200_000_000)
        _buffers.fill(*arguments)

    with torch.cuda.stream(side), mock.patch("embcache.torch._lookup.fill", slow_fill):
        module(keys).sum().backward()
    Optimizer(module, 1.0).step()
    assert_close(rows_of(table)[:4], before[:4] - 1)


@needs_gpu
@pytest.mark.parametrize("daemon_device", ["cuda", "cpu"])
@pytest.mark.parametrize("keys_device", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_cuda_outputs_train_as_torch_does(make_daemon, daemon_device, keys_device, dtype):
    client = make_daemon({"cache.device": daemon_device}, variant="release").connect()
    table = declare(client, optimizer="sgd")
    ours = EmbeddingBag(table).to("cuda", dtype)
    assert _buffers.shares_gpu(client, ours.device) == (daemon_device == "cuda")
    theirs = nn.EmbeddingBag(ROWS, DIM, mode="sum", _weight=rows_of(table)).cuda()
    optimizers = Optimizer(ours, 0.1), plain_optimizer("sgd", theirs.parameters(), 0.1)
    for seed in range(3):
        keys, gradient = keys_for(seed), torch.randn(6, DIM, dtype=dtype, device="cuda")
        outputs = ours(keys.to(keys_device)), theirs(keys.cuda()).to(dtype)
        assert_close(*outputs, tolerance=max(torch.finfo(dtype).eps, 1e-5))
        for output, optimizer in zip(outputs, optimizers):
            optimizer.zero_grad()
            output.backward(gradient)
            optimizer.step()
    assert_close(rows_of(table), theirs.weight.detach().cpu())


@needs_gpu
def test_daemon_waits_for_a_slow_stream_under_loss_scaling(make_daemon):
    table = declare(make_daemon({"cache.device": "cuda"}, variant="release").connect())
    twins = Trainer.plain(table), Trainer.cached(table)
    with torch.cuda.stream(torch.cuda.Stream()):
        for t in twins:
            t.model.cuda()
            t.dense = plain_optimizer("sgd", t.model.head.parameters(), 0.01)
            if not isinstance(t.sparse, Optimizer):
                t.sparse = plain_optimizer("adagrad", t.model.bag.parameters(), 0.05)
            scaler = torch.amp.GradScaler()
            for seed in range(4):
                t.zero_grad()
                loss = scaler.scale(t.model(keys_for(seed).cuda()))
                torch.cuda._sleep(50_000_000)
                loss.backward()
                scaler.step(t.sparse)
                scaler.step(t.dense)
                scaler.update()
        assert_close(twins[0].weights(), twins[1].weights())
