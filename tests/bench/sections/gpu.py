"""NVIDIA's DynamicEmb shape on the first GPU: 10 tables, 1,048,570 keys a step, dim 128, Adam.

tests/bench/gpu/ and gpu_torch.py measure our side. The peer is torch's sparse EmbeddingBag
with SparseAdam.
"""

import subprocess

from bench.report import Report
from harness import builds

NO_GPU = 77
OURS = "all on the GPU: a step from C, planning included"
PARTS = ("cached", "tiered", "kernels", "bus", "cached-threads", "tiered-threads", "turns")


def add_line(report: Report, line: str) -> None:
    name, _, unit, target, samples = line.split("\t")
    if not samples:
        return report.skip(name, "it ran on the emulator")
    bound = {"at_most" if "<" in target else "at_least": float(target[2:])} if target else {}
    values = [float(sample) for sample in samples.split()]
    report.add(name, values, unit, at_least=bound.get("at_least"), at_most=bound.get("at_most"))


def run_ours(report: Report, shrink: int, steps: int) -> None:
    for part in PARTS:
        command = [builds.built("bench/gpu"), builds.built("embcached"), part, shrink, steps]
        process = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, encoding="utf-8")
        if process.returncode == NO_GPU:
            return report.skip("all", process.stdout.strip())
        for line in process.stdout.splitlines():
            add_line(report, line)
        process.check_returncode()


def run_with_torch(report: Report, shrink: int, steps: int) -> None:
    ours = [ms / 1e3 for figure in report.figures if figure.name == OURS for ms in figure.samples]
    if not ours:
        return
    from bench import gpu_peer, gpu_torch

    name = f"{gpu_peer.NAME} ÷ ours"
    if not gpu_peer.torch.cuda.is_available():
        return report.skip(name, "torch finds no GPU")
    for part, (measure, target) in gpu_torch.PARTS.items():
        times = [1e3 * step for step in gpu_torch.step_seconds("cuda", shrink, steps, part)]
        report.add(measure, times, "ms", at_most=float(target[2:]) if target else None)
    report.ratio(name, gpu_peer.step_seconds("cuda", shrink, steps), ours)


def run(report: Report) -> None:
    shrink, steps = (10, 10) if report.quick else (1, 100)
    if not builds.has_emulator():
        return report.skip("all", "the CUDA toolkit is not installed")
    run_ours(report, shrink, steps)
    run_with_torch(report, shrink, steps)
