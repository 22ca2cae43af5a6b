"""A trainer that has the GPU's driver, real or emulated, and no PyTorch."""

import ctypes
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from harness import builds
from harness.player import Player


def _prepare(driver, env):
    os.environ.update(env)
    # Once loaded, it is what the name libcuda.so.1 stands for.
    ctypes.CDLL(driver)


def trainer_process(**env):
    """An executor with one process. This one must stay free of the emulated driver."""
    driver = "libcuda.so.1"
    if not builds.REAL_GPU:
        driver = str(builds.built("emulator/libcuda.so.1", "check"))
        env = {"EMBCACHE_EMULATE_GPU": "1", **env}
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (driver, env))


def in_trainer(function, *arguments, **env):
    with trainer_process(**env) as process:
        return process.submit(function, *arguments).result()


@functools.cache
def _driver(client):
    ordinal = client.device_ordinal()
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    assert driver.cuInit(0) == 0
    assert driver.cuDeviceGet(ctypes.byref(device), ordinal) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    return driver


def _copy(client, to, source, size):
    driver = _driver(client)
    if size:
        assert driver.cuMemcpyAsync(*map(ctypes.c_uint64, (to, source, size, 0))) == 0
        assert driver.cuStreamSynchronize(None) == 0


def to_device(client, values):
    values = np.ascontiguousarray(values, np.float32)
    array = client.device_empty(values.shape)
    _copy(client, array.address, values.ctypes.data, values.nbytes)
    return array


def to_host(client, array):
    values = np.empty(array.shape, np.float32)
    _copy(client, values.ctypes.data, array.address, values.nbytes)
    return values


class DevicePlayer(Player):
    """Has all its outputs and gradients in device buffers."""

    def lookup(self, features, ticket):
        features = self.features(features)
        bags = [len(f.keys) if f.offsets is None else len(f.offsets) - 1 for f in features]
        outputs = [self.client.device_empty((b, f.table.dim)) for b, f in zip(bags, features)]
        batch = self.client.lookup(features, train=ticket is not None, outputs=outputs)
        if ticket is not None:
            self.batches[ticket] = batch
        return {index: to_host(self.client, output) for index, output in enumerate(outputs)}

    def arguments(self, work, per_table):
        work = {
            ticket: [g if g is None else to_device(self.client, g) for g in gradients]
            for ticket, gradients in work.items()
        }
        return super().arguments(work, per_table)
