"""NVIDIA's DynamicEmb shape on the first GPU: 10 tables, 1,048,570 keys a step, dim 128, Adam.

tests/bench/gpu/ measures our side. The peer is torch's sparse EmbeddingBag with SparseAdam.
"""

import subprocess

from bench.report import Report
from harness import builds

NO_GPU = 77
OURS = "all on the GPU: lookup and update, with plans prefetched"


def run_ours(report: Report, shrink: int, steps: int) -> bool:
    """False if there is no GPU."""
    command = [builds.built("bench/gpu"), builds.built("embcached"), "all", shrink, steps]
    process = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, encoding="utf-8")
    if process.returncode == NO_GPU:
        report.skip("all", process.stdout.strip())
        return False
    for line in process.stdout.splitlines():
        name, _, unit, target, samples = line.split("\t")
        bound = {"at_most" if "<" in target else "at_least": float(target[2:])} if target else {}
        report.add(name, [float(sample) for sample in samples.split()], unit, **bound)
    process.check_returncode()
    return True


def run(report: Report) -> None:
    shrink, steps = (10, 10) if report.quick else (1, 100)
    if not builds.has_emulator():
        return report.skip("all", "the CUDA toolkit is not installed")
    if not run_ours(report, shrink, steps):
        return
    from bench import gpu_peer

    name = "all on the GPU: torch's EmbeddingBag with SparseAdam ÷ ours"
    if not gpu_peer.torch.cuda.is_available():
        return report.skip(name, "torch finds no GPU")
    (ours,) = (figure.samples for figure in report.figures if figure.name == OURS)
    theirs = gpu_peer.step_seconds("cuda", shrink, steps)
    report.ratio(name, theirs, [milliseconds / 1e3 for milliseconds in ours])
