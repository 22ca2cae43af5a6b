"""forbid.py io_uring|direct PROGRAM...: runs a program with that refused by the kernel.

Docker refuses io_uring in this way, and some file systems refuse O_DIRECT with this error.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

LOAD, JUMP_IF_EQUAL, JUMP_IF_SET, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000
CALL_NUMBER, THIRD_ARGUMENT = 0, 32
SET_SECCOMP, SET_NO_NEW_PRIVILEGES, FILTER_MODE = 22, 38, 2
IO_URING_SETUP = 425
OPENAT = {"x86_64": 257, "aarch64": 56}[platform.machine()]

FILTERS = {
    "io_uring": [
        (LOAD, 0, 0, CALL_NUMBER),
        (JUMP_IF_EQUAL, 0, 1, IO_URING_SETUP),
        (RETURN, 0, 0, FAIL_WITH | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ],
    "direct": [
        (LOAD, 0, 0, CALL_NUMBER),
        (JUMP_IF_EQUAL, 0, 3, OPENAT),
        (LOAD, 0, 0, THIRD_ARGUMENT),
        (JUMP_IF_SET, 0, 1, os.O_DIRECT),
        (RETURN, 0, 0, FAIL_WITH | errno.EINVAL),
        (RETURN, 0, 0, ALLOW),
    ],
}
libc = ctypes.CDLL(None, use_errno=True)


def prefix(what):
    return [sys.executable, "-I", __file__, what]


def has_io_uring():
    ring = libc.syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
    if ring >= 0:
        os.close(ring)
    return ring >= 0


if __name__ == "__main__":
    rules = FILTERS[sys.argv[1]]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    if libc.prctl(SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or libc.prctl(
        SET_SECCOMP, FILTER_MODE, program
    ):
        sys.exit(f"cannot install the filter: {os.strerror(ctypes.get_errno())}")
    os.execv(sys.argv[2], sys.argv[2:])
