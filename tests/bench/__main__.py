"""Runs the sections, prints one table, and writes it with all samples into build/bench/.

It fails if a section does, as when a result is wrong. A missed target only shows in the table.
"""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import pkgutil
import platform
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from traceback import print_exception

from bench import sections
from bench.report import Report
from harness import builds

HEADINGS = ["Section", "Measure", "Median", "Range", "Target", "Verdict", "Detail"]
QUICK_SECTIONS = ["adam", "cold", "cold_lookahead", "cold_misses", "gpu_host", "hot", "sizes"]
PEERS = ("torch", "fbgemm-gpu-cpu", "deepspeed", "torchrec")


def machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {
        peer: [d.version for d in importlib.metadata.distributions(name=peer)] for peer in PEERS
    }
    return {
        "cpu": model[1] if model else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"),
        "kernel": platform.release(),
        "peers": {peer: versions[0] for peer, versions in found.items() if versions},
    }


def run_section(name: str, quick: bool) -> tuple[Report, bool]:
    """Figures that came before a failure are kept."""
    report = Report(quick)
    try:
        importlib.import_module(f"bench.sections.{name}").run(report)
    except Exception as error:
        print_exception(error)
        return report, False
    return report, True


def table(reports: dict[str, Report]) -> str:
    rows = [[name, *figure.cells()] for name in reports for figure in reports[name].figures]
    widths = [max(map(len, column)) for column in zip(HEADINGS, *rows)]
    lines = [HEADINGS, ["-" * width for width in widths], *rows]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def save(
    folder: Path, reports: dict[str, Report], seconds: dict[str, float], failed: list[str]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results = {
        "machine": machine(),
        "sections": {name: dataclasses.asdict(report) for name, report in reports.items()},
        "seconds": seconds,
        "failed": failed,
    }
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "results.md").write_text(table(reports))


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(sections.__path__)]
    parser = argparse.ArgumentParser("bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, and the main sections")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(known)}; all by default")
    arguments = parser.parse_args()
    for name in set(arguments.sections) - set(known):
        parser.error(f'there is no section "{name}"; there are {", ".join(known)}')

    folder = builds.folder() / "bench"
    reports, seconds, failed = {}, {}, []
    for name in arguments.sections or (QUICK_SECTIONS if arguments.quick else known):
        print(f"{name}:", file=sys.stderr, flush=True)
        start = time.monotonic()
        # A process each, so that no peer's threads or memory outlive its section.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            worker = importlib.import_module("bench.__main__").run_section
            reports[name], passed = process.submit(worker, name, arguments.quick).result()
        seconds[name] = round(time.monotonic() - start, 1)
        if not passed:
            failed.append(name)
        save(folder, reports, seconds, failed)

    print(f"\n{table(reports)}\nAll samples are in {folder / 'results.json'}.")
    if arguments.quick:
        print("These sizes are smaller than those that the targets are for.")
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
