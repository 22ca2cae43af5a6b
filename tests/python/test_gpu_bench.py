"""The "gpu" benchmark, as far as it runs without a GPU."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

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


STAND_IN_STAGES = r"""#!/bin/bash
case $1 in
probe) echo 'cuda:0 (a card)' ;;
suites) sleep 600 ;;
benchmark_steps) printf 'slow\t3\tms\t<= 2\t3 3\nfast\t1e-1\tms\t<= 2\t0.1\n' && exit 1 ;;
esac
"""


def test_the_bundles_stages_run_whatever_failed_before_them(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "gpu/run", tmp_path)
    (tmp_path / "stage").write_text(STAND_IN_STAGES)
    (tmp_path / "stage").chmod(0o755)
    env = os.environ | {"LIMIT": "20"}
    assert subprocess.run(["./run"], cwd=tmp_path, env=env, timeout=120).returncode == 1
    report = (tmp_path / "report/report.md").read_text()
    assert "| suites | FAILED: out of time |" in report and "| benchmark_steps | FAILED" in report
    assert "| slow | 3 | ms | <= 2 | MISSED | 3 3 |" in report and "| <= 2 | met | 0.1 |" in report
    assert report.count("| passed |") == 12


@pytest.mark.parametrize(("target", "verdict"), [("<= 2", "MISSED"), (">= 2", "met"), ("", "")])
def test_a_figure_is_held_against_its_target(target, verdict):
    report = Report(quick=True)
    gpu.add_line(report, f"a: b\t3\tms\t{target}\t1 3 4e+01")
    assert [(figure.median, figure.verdict) for figure in report.figures] == [(3, verdict)]
