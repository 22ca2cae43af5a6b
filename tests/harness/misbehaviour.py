"""Ways for a client to behave badly. Each runs once, on a fresh connection, and ends by itself."""

import contextlib
import struct
import time

import numpy as np

from harness import wire
from harness.wire import Refused, Status, Type

KEYS, DIM = 256, 16


class Bench:
    """A connection with a table, and the arrays for a lookup and a step."""

    def __init__(self, connection, random):
        self.connection = connection
        self.table = connection.counting_table(dim=DIM)
        self.keys = connection.share(random.integers(20_000, size=KEYS))
        self.offsets = connection.share(np.arange(KEYS + 1))
        self.values = connection.share(np.ones((KEYS, DIM), np.float32))
        self.lookup = wire.lookup([wire.feature(self.table, self.keys, self.values, self.offsets)])

    def step(self, ticket):
        return wire.step(self.table, ticket, [self.values], lr=0.001)


def die_in_mid_request(connection, random):
    bench = Bench(connection, random)
    ticket = connection.call(Type.LOOKUP, bench.lookup).handle
    requests = [
        (Type.PREFETCH, wire.lookup([wire.feature(bench.table, bench.keys)], train=False)),
        (Type.LOOKUP, bench.lookup),
        (Type.STEP, bench.step(ticket)),
        (Type.WRITE, wire.rows(bench.table, bench.keys, bench.values)),
        (Type.READ, wire.rows(bench.table, bench.keys, bench.values)),
        (Type.OPEN_SCAN, wire.text("")),
        (Type.COMMIT, b""),
    ]
    connection.send(*(requests[index] for index in random.permutation(len(requests))[:3]))
    time.sleep(random.exponential(0.002))


def stall_in_mid_frame(connection, random):
    frame = wire.frame(Type.LOOKUP, bytes(int(random.choice([100, 300_000]))))
    connection.socket.sendall(frame[: random.integers(1, len(frame))])
    time.sleep(2 * random.random())


def never_read(connection, random):
    bench = Bench(connection, random)
    requests = [(Type.STATS, b""), (Type.CREATE_BUFFER, struct.pack("<Q?", 4096, False))]
    connection.socket.settimeout(1)
    with contextlib.suppress(TimeoutError):
        while True:
            connection.send(*[*requests, (Type.LOOKUP, bench.lookup)] * 500)


def flood(connection, random):
    bench = Bench(connection, random)
    prefetch = wire.lookup([wire.feature(bench.table, bench.keys)], train=False)
    for _ in range(4):
        bench.keys.values[:] = random.integers(2**62, size=KEYS)
        connection.ask(*[(Type.PREFETCH, prefetch), (Type.LOOKUP, bench.lookup)] * 100)


def rewrite_buffers(connection, random):
    bench = Bench(connection, random)
    ticket = connection.call(Type.LOOKUP, bench.lookup).handle
    ids = connection.send((Type.STEP, bench.step(ticket)), *[(Type.LOOKUP, bench.lookup)] * 20)
    for _ in range(50):
        bench.keys.values[:] = random.integers(20_000, size=KEYS)
        bench.offsets.values[KEYS // 2] = random.choice([KEYS // 2, -1, 2**40])
        time.sleep(0)
    assert {connection.wait(n).status for n in ids} <= {Status.OK, Status.INVALID, Status.LIMIT}


def hoard(connection, random):
    """Takes request memory until it is refused, and sits on it."""
    bench = Bench(connection, random)
    connection.ask(*[(Type.LOOKUP, bench.lookup)] * 100)
    with contextlib.suppress(Refused):
        while True:
            connection.call(Type.CREATE_BUFFER, struct.pack("<Q?", 8 << 20, False))
    time.sleep(2 * random.random())


def send_noise(connection, random):
    # Types up to CLOSE_SCAN have bodies, so noise is never a valid request.
    kinds = random.integers(Type.CLOSE_SCAN + 1, size=50)
    answers = connection.ask(*((kind, random.bytes(random.integers(13, 200))) for kind in kinds))
    assert Status.OK not in {answer.status for answer in answers}
    connection.socket.sendall(random.bytes(64))


WAYS = (
    die_in_mid_request,
    stall_in_mid_frame,
    never_read,
    flood,
    rewrite_buffers,
    hoard,
    send_noise,
)


def misbehave(daemon, way, random):
    """Clients that misbehave in the same way share a model, and may use up its request memory."""
    with wire.Wire(daemon.socket, way.__name__) as connection:
        try:
            way(connection, random)
        except Refused as refusal:
            if refusal.status != Status.LIMIT:
                raise
