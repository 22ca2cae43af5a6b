"""Device buffers between two processes. These run on the emulator, and on a GPU in the bundle."""

import ctypes
import gc
import multiprocessing

import numpy as np
import pytest

import embcache
from harness.daemon import Daemon
from harness.gpu import DevicePlayer, in_trainer, to_device, to_host
from harness.player import Player, check, replay
from harness.script import write_script
from harness.training import counting_table, counts, unpooled

pytestmark = pytest.mark.emulator


def gpu_daemon(settings=None):
    return Daemon({"cache.device": "cuda", **(settings or {})}, variant="check")


def replay_with_device_buffers(script, answers, host_size):
    with gpu_daemon({"cache.size": "1MiB", "cache.host_size": host_size}) as daemon:
        seen = []

        def crowd(player, rest):
            """Another model needs all of the cache."""
            if len(rest) % 4 == 0:
                with daemon.connect("crowd") as other:
                    table = counting_table(other, dim=4096)
                    other.lookup([unpooled(table, np.arange(60))], train=False)
                seen.append(player.client.stats())

        replay(DevicePlayer(daemon.start()), script, answers, [crowd])
        return [max(stats[name] for stats in seen) for name in ("evictions", "host_hits")]


def test_device_buffers_give_the_bits_of_host_buffers_with_the_ram_tier_on_and_off(make_daemon):
    script = write_script(5001, 40)
    roomy = make_daemon({"cache.device": "cuda", "cache.size": "256MiB"}, variant="check")
    answers = check(Player(roomy), script)
    for host_size in (0, "4MiB"):
        evictions, host_hits = in_trainer(replay_with_device_buffers, script, answers, host_size)
        assert evictions > 1000 and (host_hits > 100) == (host_size != 0)


def train_in_place(socket):
    """One feature's gradient is its output, where that lies; the other's is on the host."""
    with embcache.connect(socket) as client:
        table = counting_table(client, dim=3)
        table.write([1, 2], weight=np.full((2, 3), -4, np.float32))
        block = to_device(client, np.full(9, 7))
        output = block.view(1, (2, 3))
        features = [unpooled(table, [1, 2]), unpooled(table, [2])]
        batch = client.lookup(features, outputs=[output, None])
        client.step([(batch, [output, np.ones((1, 3), np.float32)])], lr=0.5)
        return to_host(client, block).tolist(), counts(table, [1, 2])


def test_one_request_mixes_host_buffers_and_unaligned_device_buffers(make_daemon):
    daemon = make_daemon({"cache.device": "cuda"}, variant="check")
    assert in_trainer(train_in_place, daemon.socket) == ([7, *[-4] * 6, 7, 7], [2, 2.5])


def outlive_the_daemon():
    with gpu_daemon() as daemon:
        client = daemon.start().connect()
        table = client.table("t", dim=8, optimizer="sgd")
        expected, output = table.read([5])["weight"], to_device(client, np.zeros((1, 8)))
        client.lookup([unpooled(table, [5])], outputs=[output])
        daemon.kill()
        with pytest.raises(embcache.DisconnectedError):
            client.lookup([unpooled(table, [6])], outputs=[output])
        assert (to_host(client, output) == expected).all()


def test_a_device_output_outlives_the_daemon():
    in_trainer(outlive_the_daemon)


def train_and_look_for_the_driver(socket):
    with embcache.connect(socket) as client:
        table = counting_table(client)
        client.lookup([unpooled(table, [1])])
        # A driver that nobody has started refuses every call.
        count, driver = ctypes.c_int(), ctypes.CDLL("libcuda.so.1")
        before = driver.cuDeviceGetCount(ctypes.byref(count))
        client.device_empty(1)
        return before != 0, driver.cuDeviceGetCount(ctypes.byref(count)) == 0


def test_the_library_starts_the_driver_only_for_a_device_buffer(make_daemon):
    daemon = make_daemon({"cache.device": "cuda"}, variant="check")
    assert in_trainer(train_and_look_for_the_driver, daemon.socket) == (True, True)


def fall_back_to_the_host(socket):
    with embcache.connect(socket) as client:
        with pytest.raises(embcache.DeviceError) as refusal:
            client.device_empty(1)
        table = counting_table(client)
        batch = client.lookup([unpooled(table, [1])])
        client.step([(batch, [batch.outputs[0] + 1])], lr=1)
        assert counts(table, [1]) == [1]
        return str(refusal.value)


def fork_with_a_device_buffer(socket):
    client = embcache.connect(socket)
    held = [client, to_device(client, [7]), client.device_empty(1 << 20)]
    del client

    def child():
        held[0].close()
        held.clear()
        gc.collect()
        assert "cannot start CUDA in this process" in fall_back_to_the_host(socket)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode, to_host(*held[:2]).tolist()


def test_a_forked_child_leaves_device_buffers_alone_and_uses_host_buffers(make_daemon):
    daemon = make_daemon({"cache.device": "cuda"}, variant="check")
    assert in_trainer(fork_with_a_device_buffer, daemon.socket) == (0, [7])


@pytest.mark.parametrize(
    ("device", "env", "cause"),
    [
        ("cuda", {"CUDA_VISIBLE_DEVICES": ""}, "cannot start CUDA in this process"),
        ("cpu", {}, "it runs on cpu"),
    ],
)
def test_without_a_shared_gpu_host_buffers_serve(make_daemon, device, env, cause):
    daemon = make_daemon({"cache.device": device}, variant="check")
    assert cause in in_trainer(fall_back_to_the_host, daemon.socket, **env)
