"""A client of the bare protocol, for what the library would never send or do."""

import enum
import itertools
import mmap
import os
import socket
import struct
from dataclasses import dataclass

import numpy as np

from harness.daemon import PATIENCE_S

HEADER = struct.Struct("<IHBBQ")
PROGRESS = 2
NOWHERE = struct.pack("<IQ", 0, 0)
SUM, MEAN, NONE = range(3)

Type = enum.IntEnum(
    "Type",
    """HELLO CREATE_BUFFER DESTROY_BUFFER DECLARE_TABLE DESCRIBE DROP_TABLE LOOKUP PREFETCH STEP
    MEASURE RELEASE READ WRITE OPEN_SCAN SCAN CLOSE_SCAN STATS COMMIT SNAPSHOT RESTORE
    LIST_SNAPSHOTS DELETE_SNAPSHOT LIST_MODELS DROP_MODEL VERIFY ADVISE ADVANCE LIST_CLIENTS
    END_CLIENT CREATE_MODEL USAGE""",
)
Status = enum.IntEnum(
    "Status",
    """OK INVALID NOT_FOUND CONFLICT NOT_FINITE CACHE_TOO_SMALL LIMIT NO_MEMORY IO CORRUPT VERSION
    DENIED STALE DISCONNECTED TIMEOUT INTERRUPTED PROTOCOL DEVICE""",
    start=0,
)


def text(string):
    return struct.pack("<H", len(string.encode())) + string.encode()


def array(items):
    return struct.pack("<I", len(items)) + b"".join(items)


def handle(number):
    return struct.pack("<Q", number)


def frame(kind, body=b"", request_id=0):
    return HEADER.pack(HEADER.size + len(body), kind, 0, 0, request_id) + body


def hello(model="default", version=1, create=True):
    return struct.pack("<I?", version, create) + text(model)


def feature(table, keys, output=None, offsets=None, weights=None):
    """The arrays are Shared. With offsets it sums, and without them it does not pool."""
    bags = len(keys.values) if offsets is None else len(offsets.values) - 1
    head = struct.pack("<4I", table, NONE if offsets is None else SUM, len(keys.values), bags)
    return head + b"".join(map(extent, (keys, offsets, weights, output)))


def lookup(features, train=True):
    return struct.pack("<?", train) + array(features)


def step(table, ticket, gradients, lr=1.0):
    """Of one ticket, whose features are all of one table."""
    settings = struct.pack("<I9dI?", table, lr, 0, 0.9, 0.999, 1e-8, 0, 1, 0, 0, 0, True)
    return (
        array([struct.pack("<QI", ticket, len(gradients))])
        + array([b"\1" + extent(gradient) for gradient in gradients])
        + array([settings])
    )


def rows(table, keys, weight, scan=0):
    head = struct.pack("<IIQQ", table, len(keys.values), scan, 0)
    return head + b"".join(map(extent, (keys, None, weight, None, None)))


def extent(shared):
    return NOWHERE if shared is None else struct.pack("<IQ", shared.buffer, 0)


@dataclass
class Shared:
    """An array that has a shared buffer to itself."""

    buffer: int
    values: np.ndarray


@dataclass
class Answer:
    request_id: int
    kind: int
    status: Status
    body: bytes

    @property
    def handle(self):
        assert self.status == Status.OK, self.message
        return struct.unpack("<Q", self.body)[0]

    @property
    def message(self):
        return self.body[2:].decode()


class Refused(Exception):
    def __init__(self, answer):
        super().__init__(f"{answer.status.name}: {answer.message}")
        self.status = answer.status


class Wire:
    """With `model=None` it sends no handshake."""

    def __init__(self, path, model="default"):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.socket.settimeout(PATIENCE_S)
        self.ids = itertools.count(1)
        self.early = {}  # answers that overtook the one that was waited for
        self.descriptors = []
        if model is not None:
            self.call(Type.HELLO, hello(model))

    def close_descriptors(self):
        """Of the buffers that were created and not mapped."""
        while self.descriptors:
            os.close(self.descriptors.pop())

    def close(self):
        self.socket.close()
        self.close_descriptors()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def send(self, *requests):
        """Sends pairs of a type and a body in one write, and gives their ids."""
        ids = [next(self.ids) for _ in requests]
        self.socket.sendall(b"".join(frame(*pair, n) for pair, n in zip(requests, ids)))
        return ids

    def _read(self, size):
        data = b""
        while len(data) < size:
            more, descriptors, _, _ = socket.recv_fds(self.socket, size - len(data), 1)
            if not more:
                raise EOFError("the daemon closed the connection")
            data += more
            self.descriptors += descriptors
        return data

    def receive(self):
        """The next answer, whichever request it is for."""
        while True:
            size, kind, role, status, request_id = HEADER.unpack(self._read(HEADER.size))
            body = self._read(size - HEADER.size)
            if role != PROGRESS:
                return Answer(request_id, kind, Status(status), body)

    def wait(self, request_id):
        while request_id not in self.early:
            answer = self.receive()
            self.early[answer.request_id] = answer
        return self.early.pop(request_id)

    def ask(self, *requests):
        """Has all the requests in flight at once, and gives their answers in order."""
        return [self.wait(request_id) for request_id in self.send(*requests)]

    def call(self, kind, body=b""):
        (answer,) = self.ask((kind, body))
        if answer.status != Status.OK:
            raise Refused(answer)
        return answer

    def share(self, values, dtype=None):
        values = np.asarray(values, dtype)
        answer = self.call(Type.CREATE_BUFFER, struct.pack("<Q?", values.nbytes, False))
        buffer, size = struct.unpack("<IQ", answer.body)
        memory = mmap.mmap(self.descriptors[-1], size)
        os.close(self.descriptors.pop())
        shared = np.frombuffer(memory, values.dtype, values.size).reshape(values.shape)
        shared[...] = values
        return Shared(buffer, shared)

    def counting_table(self, name="counts", dim=64):
        """Declares what harness.training.counting_table() does, and gives its id."""
        spec = struct.pack("<5IdQdQ", dim, 0, 0, 0, 2, 0.01, 0, 0.0, 0)
        return struct.unpack_from("<I", self.call(Type.DECLARE_TABLE, text(name) + spec).body, 20)[
            0
        ]
