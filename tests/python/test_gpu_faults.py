"""What needs a machine made to order: no driver, other GPUs, little memory, a GPU that fails."""

import os
import re
import signal
import subprocess
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest

import embcache
from harness import builds
from harness.daemon import StartFailed, wait_until
from harness.gpu import in_trainer, to_device, to_host
from harness.training import counting_table, counts, everything, ones, push_out, train, unpooled

pytestmark = pytest.mark.emulator
MIB = 1 << 20
CUDA = {"cache.device": "cuda"}


def refusal(make_daemon, settings, **options):
    with pytest.raises(StartFailed) as failure:
        make_daemon(settings, **options)
    assert failure.value.returncode > 0
    return failure.value.log


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"EMBCACHE_EMULATE_GPU": "0"}, "no NVIDIA driver is installed"),
        ({"EMBCACHE_EMULATE_GPU_DRIVER": "11080"}, "too old: it supports CUDA 11.8"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "shows no GPU to this process"),
        ({"EMBCACHE_EMULATE_GPU_CAPABILITY": "75"}, "compute capability 7.5; 8.0 is needed"),
        ({"EMBCACHE_EMULATE_GPU_BYTES": 20 * MIB}, "has 20 MiB free of 20 MiB: too little"),
    ],
)
def test_an_unusable_gpu_is_an_error_for_cuda_and_a_logged_reason_for_auto(make_daemon, env, cause):
    options = {"variant": "asan", "env": {"EMBCACHE_EMULATE_GPU": "1", **env}}
    assert cause in refusal(make_daemon, CUDA, **options)
    daemon = make_daemon({"cache.device": "auto"}, **options)
    daemon.wait_for_log(f"chose cpu.*{cause}")
    assert daemon.connect().stats()["device"].startswith("cpu")


@pytest.mark.parametrize("mps", [0, 1])
def test_mps_gets_a_warning(make_daemon, mps):
    daemon = make_daemon(CUDA, variant="check", env={"EMBCACHE_EMULATE_GPU_MPS": mps})
    assert ("shared through MPS" in daemon.log) == bool(mps)


def test_a_buffer_that_cannot_be_pinned_fails_only_the_request_that_needs_it_pinned(make_daemon):
    most = 40 * MIB
    env = {"EMBCACHE_EMULATE_GPU_REGISTERS": most, "EMBCACHE_EMULATE_GPU_PINS": most}
    client = make_daemon(CUDA, variant="check", env=env).connect()
    table = counting_table(client)
    small = client.empty((1, table.dim))
    large = client.empty(most // 4, np.int64)
    large[0] = 7
    batch = client.lookup([unpooled(table, large[:1])], outputs=[small])
    with pytest.raises(embcache.Error, match="cannot pin a buffer of"):
        client.step([(batch, [large.view(np.float32)[2 : 2 + table.dim][None]])], lr=1)
    small[:] = 1
    client.step([(batch, [small])], lr=1)
    assert counts(table, [7]) == [1]


def test_the_real_runtime_tells_an_old_driver_from_a_stub(make_daemon, tmp_path):
    toolkit = builds.toolkit()
    (tmp_path / "libcuda.so.1").symlink_to(toolkit / "lib64/stubs/libcuda.so")
    old = builds.built("emulator/libcuda.so.1", "check").parent
    for folder, cause in ((tmp_path, "stub, not a driver"), (old, "it supports CUDA 11.8")):
        env = {
            "LD_LIBRARY_PATH": folder,
            "EMBCACHE_EMULATE_GPU": "1",
            "EMBCACHE_EMULATE_GPU_DRIVER": "11080",
        }
        assert cause in refusal(make_daemon, CUDA, variant="release", env=env)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cache.size": "2GiB"}, "cache.size is 2 GiB, but cuda:0 (emulated) has only 256 MiB"),
        ({"cache.size": "240MiB"}, "free of 256 MiB: too little for a cache.size of 240 MiB"),
        ({"cache.device": "cuda:1"}, "there is no GPU 1: this process sees 1"),
    ],
)
def test_asking_for_more_than_there_is_names_what_there_is(make_daemon, settings, cause):
    env = {"EMBCACHE_EMULATE_GPU": "1", "EMBCACHE_EMULATE_GPU_BYTES": 256 * MIB}
    assert cause in refusal(make_daemon, CUDA | settings, variant="asan", env=env)


def test_auto_takes_the_gpu_and_a_percentage_is_of_its_memory(make_daemon):
    env = {"EMBCACHE_EMULATE_GPU": "1", "EMBCACHE_EMULATE_GPU_BYTES": 400 * MIB}
    daemon = make_daemon({"cache.device": "auto", "cache.size": "25%"}, variant="check", env=env)
    daemon.wait_for_log(r"chose cuda:0 \(emulated\), because")
    client = daemon.connect()
    table = counting_table(client)
    train(client, table, [1])
    assert client.stats()["cache_bytes"] == 100 * MIB
    assert "too little for a cache.size" in daemon.reload({"cache.size": "99%"})
    assert client.stats()["cache_bytes"] == 100 * MIB and counts(table, [1]) == [1]


@pytest.mark.parametrize("host_size", [0, "1MiB"])
@pytest.mark.parametrize("kernel", [1, 4, 23, 60])
def test_a_cuda_error_ends_the_daemon_and_keeps_the_last_commit(make_daemon, kernel, host_size):
    settings = CUDA | {"cache.size": "1MiB", "cache.host_size": host_size}
    daemon = make_daemon(settings, variant="check")
    client = daemon.connect()
    push_out(client, 2)
    committed = everything(client)
    daemon.restart(env={"EMBCACHE_EMULATE_GPU_FAULT": kernel})
    client = daemon.connect()
    with pytest.raises(embcache.DisconnectedError):
        push_out(client, 40)
    assert daemon.wait() == 1
    assert "the GPU failed in cu" in daemon.log and "illegal memory access" in daemon.log
    assert everything(daemon.start().connect()) == committed


def test_a_cuda_error_within_a_commit_keeps_the_one_before(make_daemon):
    daemon = make_daemon(CUDA, variant="check", start=False)
    # In turn each kernel fails, until the commit at the end has none left that could.
    for kernel in range(1, 20):
        client = daemon.start(env={"EMBCACHE_EMULATE_GPU_FAULT": kernel}).connect()
        stepped = False
        try:
            stepped = train(client, counting_table(client), [1]) == 1
            client.commit()
            break
        except embcache.DisconnectedError:
            assert daemon.wait() == 1
            failed_in_the_commit = stepped
    assert failed_in_the_commit
    daemon.kill()
    client = daemon.start().connect()
    assert client.step_count == 1 and counts(counting_table(client), [1]) == [1]


def look_up_on_the_device(socket):
    with embcache.connect(socket) as client:
        table = client.table("t", dim=8, optimizer="sgd")
        try:
            output = client.device_empty((1, 8))
        except embcache.DeviceError as error:
            return str(error)
        client.lookup([unpooled(table, [5])], outputs=[output])
        assert (to_host(client, output) == table.read([5])["weight"]).all()
        return client.device_ordinal()


def test_a_trainer_finds_the_daemons_gpu_by_its_uuid(make_daemon):
    machine = {"EMBCACHE_EMULATE_GPU": "3"}
    daemon = make_daemon({"cache.device": "cuda:1"}, variant="check", env=machine)
    found = [
        in_trainer(look_up_on_the_device, daemon.socket, CUDA_VISIBLE_DEVICES=visible, **machine)
        for visible in ("2,0,1", "0,2")
    ]
    assert found == [2, "the daemon's GPU is not among the 2 that this process sees"]


def take_device_memory(socket, mib):
    with embcache.connect(socket, model="other") as client:
        client.device_empty(mib * MIB // 4)


def test_hoarded_tickets_stay_within_the_printed_total_give_way_and_still_step(make_daemon):
    """Each plan takes a block of 80 KiB on the device, and next to nothing on the host."""
    settings = CUDA | {"cache.size": "2MiB", "server.request_memory": "8MiB"}
    daemon = make_daemon(settings, variant="asan", env={"EMBCACHE_EMULATE_GPU": "1"})
    command = [builds.built("embcached", "asan"), "--config", daemon.config_path, "--check-config"]
    printed = subprocess.check_output(command, env=os.environ | daemon.env, text=True)
    total = int(re.search(r"total GPU.*\((\d+) bytes\)", printed)[1])
    assert total == (2 + 48 + 8) * MIB
    # The emulator ends the daemon if it takes more.
    client = daemon.restart(env={"EMBCACHE_EMULATE_GPU_MOST": total}).connect()
    table = counting_table(client)
    batches = [client.lookup([unpooled(table, [key])]) for key in range(200)]
    in_trainer(take_device_memory, daemon.socket, 4)
    for batch in batches[::199]:
        client.step([(batch, ones(batch))], lr=1.0)
    long_bag = embcache.Feature(
        counting_table(client, "wide", dim=4096), np.zeros(20_000, np.int64), np.array([0, 20_000])
    )
    with pytest.raises(embcache.LimitError, match="a plan needs .* on the GPU.*request_memory"):
        client.lookup([long_bag])
    assert counts(table, [0, 1, 199]) == [1, 0, 1]


def die_in_a_step(socket):
    client = embcache.connect(socket)
    table = counting_table(client, dim=256)
    hoard = client.device_empty(25 * MIB)
    with pytest.raises(embcache.Error, match="too little for a device buffer"):
        client.device_empty(25 * MIB)
    keys = np.arange(4000)
    batch = client.lookup([unpooled(table, keys)], outputs=[hoard.view(0, (len(keys), 256))])
    gradient = to_device(client, np.ones((len(keys), 256)))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    while True:
        client.step([(batch, [gradient])], lr=1)
        batch = client.lookup([unpooled(table, keys)], outputs=[hoard.view(0, (len(keys), 256))])


def test_a_trainer_that_dies_leaks_no_device_memory(make_daemon):
    """Each takes more than half of the GPU, so the next can only if the last one's came back."""
    daemon = make_daemon(CUDA, variant="asan", env={"EMBCACHE_EMULATE_GPU_BYTES": 256 * MIB})
    client = daemon.connect()

    def shared():
        process = Path(f"/proc/{daemon.pid}")
        listing = subprocess.run(["ls", "-l", process / "fd"], capture_output=True, text=True)
        return "emulated-gpu-shared" in listing.stdout + (process / "maps").read_text()

    for _ in range(2):
        with pytest.raises(BrokenProcessPool):
            in_trainer(die_in_a_step, daemon.socket)
        wait_until(lambda: not shared(), "the daemon to free the trainer's buffers")
    assert set(counts(counting_table(client, dim=256), np.arange(4000))) == {client.step_count}


@pytest.mark.parametrize(
    ("safeguard", "test", "sign"),
    [
        ("cuda_wait_for_plan", "kernels_wait_for_their_plan*", ""),
        ("cuda_wait_for_upload", "rows_go_up_down*", ""),
        ("cuda_wait_for_kernels", "rows_go_up_down*", ""),
        ("cuda_wait_for_download", "rows_go_up_down*", "is not what row"),
        ("cuda_wait_for_demotion", "rows_swap_tiers*", "is not what row"),
        ("cuda_wait_for_inward_ring", "a_transfer_may_be_larger*", ""),
        ("cuda_wait_for_outward_ring", "a_transfer_may_be_larger*", ""),
        ("cuda_wait_for_pinned", "more_rows_and_lists*", ""),
        ("cuda_bounds", "kernels_wait_for_their_plan*", "AddressSanitizer"),
    ],
)
def test_the_emulator_notices_a_safeguard_that_is_taken_out(safeguard, test, sign):
    """The C suite runs these same tests with nothing taken out."""
    command = [builds.built("tests/cuda_test", "asan"), test]
    env = os.environ | {"EMBC_FAULT_SABOTAGE": safeguard}
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert "[ RUN      ]" in run.stdout
    assert run.returncode != 0 and sign in run.stderr
