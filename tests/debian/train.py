"""Trains through an installed package, with rows that go to disk and come back."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import embcache

with embcache.launch("1MiB", device="cpu") as daemon:
    client = daemon.connect()
    table = client.table("t", dim=256, optimizer="sgd", init="zeros")
    for keys in [*np.arange(8192).reshape(16, -1)] * 2:
        batch = client.lookup([embcache.Feature(table, keys, None, pooling="none")])
        client.step([(batch, [np.ones((len(keys), 256), np.float32)])], lr=1.0)
    assert (table.read(np.arange(8192))["weight"] == -2).all()
    assert client.stats()["rows_read"] > 0
    embctl = Path(sys.executable).with_name("embctl")
    subprocess.run([embctl, "-s", daemon.socket_path, "tables"], check=True)
    # None of the daemon's libraries may be in the trainer's process.
    assert "/embcache/lib/" not in Path("/proc/self/maps").read_text()
