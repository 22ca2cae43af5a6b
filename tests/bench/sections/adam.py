"""Our Adam beside DeepSpeedCPUAdam: the same numbers through the daemon, and the kernel's time."""

import ctypes
import time
from collections.abc import Callable

import numpy as np

import embcache
from bench.native import call
from bench.peers import DeepSpeedAdam
from bench.report import Report, alternate
from bench.workload import THREADS
from harness.daemon import Daemon

DIM = 64
CHECK_ROWS = 2000
CHECK_STEPS = 10
TOLERANCE = 1e-5


def largest_difference(client: embcache.Client, adamw_mode: bool) -> float:
    """Relative to each array's largest value, after steps that touch every row."""
    random = np.random.default_rng(0)
    table = client.table(f"adamw_mode={adamw_mode}", dim=DIM, optimizer="adam", init_scale=1.0)
    keys = np.arange(CHECK_ROWS)
    # DeepSpeed rounds the betas to fp32 before it takes them from 1, so both get them rounded.
    betas = (float(np.float32(0.9)), float(np.float32(0.999)))
    settings = {"lr": 0.01, "betas": betas, "eps": 1e-4, "weight_decay": 0.1}
    peer = DeepSpeedAdam(table.read(keys)["weight"], adamw_mode=adamw_mode, **settings)
    for _ in range(CHECK_STEPS):
        gradient = random.standard_normal((CHECK_ROWS, DIM), np.float32)
        batch = client.lookup([embcache.Feature(table, keys, None, pooling="none")], train=True)
        client.step(
            [(batch, [gradient])], decay_mode="decoupled" if adamw_mode else "l2", **settings
        )
        peer.set_gradient(gradient)
        peer.step()
    ours, theirs = table.read(keys), peer.arrays()
    gaps = [
        np.max(np.abs(ours[name] - theirs[name])) / np.max(np.abs(ours[name])) for name in theirs
    ]
    return float(np.max(gaps))


def seconds_per_element(step: Callable[[], None], elements: int) -> float:
    step()
    start = time.perf_counter()
    for _ in range(5):
        step()
    return (time.perf_counter() - start) / 5 / elements


def run(report: Report) -> None:
    with Daemon({"cache.device": "cpu"}, variant="release") as daemon:
        client = daemon.start().connect()
        for mode in (True, False):
            gap = largest_difference(client, mode)
            name = f"largest difference from DeepSpeed's rows, adamw_mode={mode}"
            report.add(name, gap, "", at_most=TOLERANCE)
            assert gap <= TOLERANCE, f"our results and DeepSpeed's differ by {gap}"

    rows = 1 << (18 if report.quick else 20)
    gradient = np.random.default_rng(0).standard_normal((rows, DIM), np.float32)
    peer = DeepSpeedAdam(np.zeros_like(gradient), lr=0.01)
    peer.set_gradient(gradient)
    kernel = call("kernel", "kernel_open", ctypes.c_void_p, rows, DIM, gradient, THREADS)
    times = alternate(
        {
            "theirs": lambda _: seconds_per_element(peer.step, gradient.size),
            "ours": lambda _: seconds_per_element(
                lambda: call("kernel", "kernel_step", None, kernel), gradient.size
            ),
        },
        3 if report.quick else 9,
    )
    call("kernel", "kernel_close", None, kernel)
    report.ratio(
        "DeepSpeedCPUAdam ÷ our kernel, per element", times["theirs"], times["ours"], at_least=1
    )
