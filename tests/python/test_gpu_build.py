"""What nvcc makes of the kernels, and the build without it."""

import re
import subprocess

import pytest

from harness import builds

ROW_KERNELS = ("gather_and_pool", "reduce_and_update", "sum_chunks", "move_rows", "find_largest")


@pytest.mark.emulator
def test_no_kernel_spills_on_either_architecture():
    report = builds.built("obj/kernels/cuda/kernels.o").with_suffix(".ptxas").read_text()
    kernels = re.findall(r"entry function '(\w+)' for '(\w+)'\n.*\n\s*(.*)", report)
    for architecture in ("sm_80", "sm_90"):
        names = " ".join(name for name, target, _ in kernels if target == architecture)
        assert all(kernel in names for kernel in ROW_KERNELS)
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert [kernel for kernel in kernels if kernel[2] != clean] == []


@pytest.mark.emulator
def test_aligned_rows_move_128_bits_at_a_time():
    ptx = builds.built("obj/kernels/cuda/kernels.o").with_suffix(".ptx").read_text()
    bodies = {body.split("(")[0]: body for body in ptx.split(".entry ")[1:]}
    for kernel in ROW_KERNELS:
        forms = [body for name, body in bodies.items() if kernel in name]
        assert forms, kernel
        for body in forms:
            for access in ("ld", "st"):
                assert re.search(rf"\b{access}(\.global)?(\.nc)?\.v4\.[buf]32", body), kernel


def test_without_nvcc_the_daemon_builds_and_says_that_it_has_no_cuda(tmp_path):
    """Links in a copy of the build, so that only what differs is compiled."""
    release = builds.built("embcached").parent
    subprocess.run(["cp", "-a", release / "obj", tmp_path], check=True)
    program, config = tmp_path / "embcached", tmp_path / "config.toml"
    builds.make("NVCC=none", f"OUT={tmp_path}", str(program), check=True)
    assert b"reduce_and_update" not in program.read_bytes()
    paths = f'server.socket = "{tmp_path}/s"\nstorage.path = "{tmp_path}/store"\n'
    for device, works in (("auto", True), ("cuda", False)):
        config.write_text(f'{paths}cache.device = "{device}"\n')
        command = [program, "--config", config, "--check-config"]
        run = subprocess.run(command, capture_output=True, text=True)
        assert (run.returncode == 0) == works
    assert "built without CUDA" in run.stderr
