"""The "gpu" benchmark, as far as it runs without a GPU."""

import functools

import pytest

from bench.report import Report
from bench.sections import gpu
from harness import builds


@pytest.mark.emulator
def test_the_benchmark_runs_to_its_end_on_the_emulator_and_gives_no_figure(monkeypatch):
    monkeypatch.setenv("EMBCACHE_EMULATE_GPU", "1")
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", str(builds.built("emulator/libcuda.so.1", "check").parent)
    )
    monkeypatch.setattr(builds, "built", functools.partial(builds.built, variant="check"))
    report = Report(quick=True)
    gpu.run_ours(report, shrink=10_000, steps=5)
    names = [figure.name for figure in report.figures]
    assert gpu.OURS in names and names[-1].startswith("without MPS")
    assert {figure.verdict for figure in report.figures} == {"skipped"}


@pytest.mark.parametrize(("target", "verdict"), [("<= 2", "MISSED"), (">= 2", "met"), ("", "")])
def test_a_figure_is_held_against_its_target(target, verdict):
    report = Report(quick=True)
    gpu.add_line(report, f"a: b\t3\tms\t{target}\t1 3 4e+01")
    assert [(figure.median, figure.verdict) for figure in report.figures] == [(3, verdict)]
