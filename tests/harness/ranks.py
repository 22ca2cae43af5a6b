"""Running a function on several ranks. They are forked from a process that has imported torch."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from harness.daemon import PATIENCE_S

# `make test-jobs` sets it, for what takes too long for every run.
FULL = bool(os.environ.get("EMBCACHE_TEST_FULL"))

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["embcache.torch", "pytest", "tqdm"])


def _rank_main(folder, rank, size, timeout, function, arguments):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    try:
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=timeout),
        )
        outcome = function(*arguments), None
    except BaseException:
        outcome = None, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def run_ranks(size, function, *arguments, timeout=PATIENCE_S, dying=()):
    """Returns what `function(*arguments)` gave on each rank, and None for those in `dying`."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(
                target=_rank_main, args=(folder, rank, size, timeout, function, arguments)
            )
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 2 * PATIENCE_S
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        results, failures = [], []
        for rank, process in enumerate(processes):
            path = Path(folder, str(rank))
            silence = None, None if rank in dying else f"it ended with {process.exitcode}"
            result, failure = pickle.loads(path.read_bytes()) if path.exists() else silence
            results.append(result)
            failures += [f"rank {rank}: {failure}"] if failure else []
    assert not failures, "\n".join(failures)
    return results
