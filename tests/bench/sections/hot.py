"""Steps with every row in the cache, beside torch, FBGEMM and the floor."""

import dataclasses
import functools
import statistics
from collections.abc import Callable

import numpy as np

from bench.floor import floor
from bench.peers import Fbgemm, Peer, TorchBags
from bench.report import Report, alternate
from bench.trainer import Cached, cached, step_seconds
from bench.workload import CRITEO, FBGEMM, HOT, THREADS, Floats, Keys, Shape

CHECK_STEPS = 3
CHECK_SEED = 1000
STEPS = 12  # in a round
SLOW_STEPS = 3  # of them, for a peer that takes ten times as long
TOLERANCE = 1e-4


def difference(ours: Floats, theirs: Floats | list[Floats], relative: bool = False) -> float:
    gaps = np.abs(ours - np.asarray(theirs))
    largest = float(np.max(gaps / np.abs(ours) if relative else gaps))
    assert largest <= TOLERANCE, f"our results and the peer's differ by {largest}"
    return largest


def peer_seconds(peer: Peer, keys: Keys) -> float:
    return step_seconds(lambda some: [peer.step(step) for step in some], keys)


class Contest:
    """One shape's figures."""

    def __init__(self, report: Report, label: str, shape: Shape) -> None:
        self.report = report
        self.label = label
        self.shape = shape
        self.rounds = 7 if shape == HOT else 3
        self.keys = functools.cache(lambda number: shape.keys(number, STEPS + 1))

    def target(self, value: float) -> float | None:
        return value if self.label == "hot" else None

    def check(self, ours: Cached, peer: Peer) -> float:
        """Trains both from the same rows. Gives the largest difference in rows and outputs."""
        keys = self.shape.keys(CHECK_SEED, CHECK_STEPS)
        touched = [np.unique(keys[:, i]) for i in range(self.shape.tables)]
        for i, table in enumerate(ours.tables):
            peer.weights(i)[touched[i]] = table.read(touched[i])["weight"]
        gaps = [difference(ours.trainer.outputs(step[None]), peer.step(step)) for step in keys]
        for i, table in enumerate(ours.tables):
            rows = table.read(touched[i])
            gaps.append(difference(rows["weight"], peer.weights(i)[touched[i]]))
            if isinstance(peer, Fbgemm):
                sums = peer.sums(i)[touched[i]]
                gaps.append(difference(rows["sum"].ravel(), sums, relative=True))
        return max(gaps)

    def race(self, ours: Cached, other: Callable[[Keys], float], name: str) -> list[list[float]]:
        """Their step times and ours. Each race has keys that the daemon has not seen."""
        first = self.keys.cache_info().currsize
        before = ours.client.stats()
        times = alternate(
            {
                "theirs": lambda number: other(self.keys(first + number)),
                "ours": lambda number: step_seconds(ours.trainer.run, self.keys(first + number)),
            },
            self.rounds,
        )
        after = ours.client.stats()
        self.report.data[f"{self.label}, {name}"] = times | {
            "stats": {k: after[k] - v for k, v in before.items() if not isinstance(v, str | dict)}
        }
        return [times["theirs"], times["ours"]]

    def beside_torch(self, ours: Cached, peer: Peer, name: str, target: float | None) -> None:
        self.check(ours, peer)
        times = self.race(ours, lambda keys: peer_seconds(peer, keys[: SLOW_STEPS + 1]), name)
        self.report.ratio(f"{self.label}: {name} ÷ ours", *times, at_least=target)

    def beside_fbgemm(self, ours: Cached) -> None:
        """On some CPUs its row-wise Adagrad is far slower than its SGD, so the faster counts."""
        peers = {"row-wise Adagrad": Fbgemm(self.shape), "SGD": Fbgemm(self.shape, "EXACT_SGD")}
        gap = self.check(ours, peers["row-wise Adagrad"])
        if self.label == "hot":
            self.report.add("largest difference from FBGEMM's rows", gap, "", at_most=TOLERANCE)
        races = {
            name: self.race(ours, functools.partial(peer_seconds, peer), f"FBGEMM {name}")
            for name, peer in peers.items()
        }
        faster = min(races, key=lambda name: statistics.median(races[name][0]))
        for name, times in races.items():
            self.report.ratio(
                f"{self.label}: FBGEMM {name} ÷ our row-wise Adagrad",
                *times,
                at_least=self.target(3.5) if name == faster else None,
            )

    def above_floor(self, ours: Cached, threads: int) -> list[list[float]]:
        with floor(self.shape, "sparse_adam", threads) as bare:
            return self.race(ours, bare.step_seconds, f"floor on {threads}")

    def scaling(self, two: list[list[float]] | None) -> None:
        """Our time over the floor's on one thread, against that on two: drift cancels in each."""
        name = f"{self.label}: our gain from a second thread ÷ the floor's"
        if THREADS < 2:
            self.report.skip(name, "there is one CPU")
            return
        times = []
        for threads, known in ((1, None), (2, two)):
            if known is None:
                with cached(self.shape, "sparse_adam", threads) as ours:
                    known = self.above_floor(ours, threads)
            times.append(np.array(known))
        gains = times[0] / times[1]
        self.report.add(
            name,
            list(100 * gains[1] / gains[0]),
            "%",
            at_least=self.target(90),
            detail=f"{statistics.median(gains[1]):.2f}× ÷ {statistics.median(gains[0]):.2f}×",
        )

    def run(self) -> None:
        shape = self.shape
        with cached(shape, "sparse_adam") as ours:
            peer = TorchBags(shape, "sparse_adam", ours.tables[0].step)
            self.beside_torch(ours, peer, "torch SparseAdam", self.target(15) or 10)
            del peer
            bare, own = self.above_floor(ours, THREADS)
        self.report.ratio(f"{self.label}: ours ÷ floor, Adam", own, bare, at_most=self.target(1.7))
        self.scaling([bare, own] if THREADS == 2 else None)
        with cached(shape, "adagrad") as ours:
            self.beside_torch(ours, TorchBags(shape, "adagrad"), "torch Adagrad", None)
        with cached(shape, "rowwise_adagrad") as ours:
            self.beside_fbgemm(ours)


def run(report: Report) -> None:
    if report.quick:
        Contest(report, "hot", dataclasses.replace(HOT, rows=HOT.rows // 8)).run()
        return
    for label, shape in (("hot", HOT), ("FBGEMM's shape", FBGEMM), ("Criteo's shape", CRITEO)):
        Contest(report, label, shape).run()
