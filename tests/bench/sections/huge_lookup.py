"""How long a cached lookup waits while another model looks up millions of distinct keys."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import embcache
from bench.report import Report
from bench.workload import SCATTER, THREADS
from harness.daemon import Daemon

DIM, BAG = 32, 16


def run(report: Report) -> None:
    count = 2 << 20 if report.quick else 8 << 20
    settings = {"cache.size": "2GiB", "cache.device": "cpu", "server.threads": THREADS}
    with Daemon(settings | {"server.request_memory": "2GiB"}, variant="release") as daemon:
        small, large = daemon.start().connect("small"), daemon.connect("large")
        one = [embcache.Feature(small.table("t", dim=DIM, optimizer="sgd"), [0], [0, 1])]
        keys = np.random.default_rng(0).permutation(count) * SCATTER
        table = large.table("t", dim=DIM, optimizer="sgd")
        many = [embcache.Feature(table, keys, np.arange(0, count + 1, BAG))]

        def seconds(client: embcache.Client, features: list[embcache.Feature]) -> float:
            start = time.perf_counter()
            client.lookup(features, train=False)
            return time.perf_counter() - start

        longest, huge = [], []
        with ThreadPoolExecutor(1) as thread:
            for _ in range(6):
                waits, running = [seconds(small, one)], thread.submit(seconds, large, many)
                while not running.done():
                    waits.append(seconds(small, one))
                    time.sleep(0.0005)
                longest.append(max(waits))
                huge.append(running.result())
    name = f"a cached lookup's longest wait ÷ another model's lookup of {count >> 20}M keys"
    report.ratio(f"{name}, all new", longest[:1], huge[:1], at_most=0.05)
    report.ratio(f"{name}, all cached", longest[1:], huge[1:], at_most=0.05)
