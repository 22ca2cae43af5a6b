"""The socket's file, bad frames, and the limits that keep clients from harming each other."""

import contextlib
import os
import re
import resource
import select
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embcache
from harness import builds, wire
from harness.daemon import PATIENCE_S, StartFailed, wait_until
from harness.training import counting_table, counts, train
from harness.users import SERVICE, give_to
from harness.wire import HEADER, Refused, Status, Type, Wire

STATS = (Type.STATS, b"")
SMALL_BUFFER = (Type.CREATE_BUFFER, struct.pack("<Q?", 1, False))


@pytest.fixture
def sanitized(make_daemon):
    return make_daemon(variant="asan")


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def with_few_files(make_daemon, count):
    """Not as root, whom the kernel lets have any number of descriptors in transit."""
    daemon = make_daemon(prefix=["prlimit", f"--nofile={count}"], start=False)
    return (give_to(SERVICE, daemon) if os.geteuid() == 0 else daemon).start()


def assert_serves(daemon):
    with embcache.connect(daemon.socket, "witness", PATIENCE_S) as client:
        table = counting_table(client)
        train(client, table, [1])
        assert counts(table, [1]) == [table.step]


def assert_closed(connection):
    with pytest.raises((EOFError, ConnectionResetError)):
        connection.receive()


def send_until_blocked(connection, data):
    """Sends `data` over and over, until the daemon reads no more. Gives the bytes that it took."""
    sent = 0
    while select.select([], [connection.socket], [], 0.2)[1]:
        sent += connection.socket.send(data[sent % len(data) :])
        assert sent < 64 << 20, "the daemon reads without bound"
    return sent


# ---- The socket's file ----


def test_a_stale_socket_is_replaced_and_a_clean_stop_leaves_none(daemon):
    daemon.kill()
    assert Path(daemon.socket).is_socket()
    assert_serves(daemon.start())
    daemon.stop()
    assert not [path for path in daemon.folder.iterdir() if path.is_socket()]


@pytest.mark.parametrize(
    ("shared", "message"),
    [("server.socket", "already listening"), ("storage.path", "in use by another daemon")],
)
def test_a_second_daemon_is_refused_and_the_first_goes_on(make_daemon, daemon, shared, message):
    second = make_daemon({shared: daemon.settings[shared]}, start=False).start(wait=False)
    assert second.wait() == 1
    assert message in second.log
    assert_serves(daemon)


def test_of_daemons_that_start_together_on_one_socket_one_stays(make_daemon):
    first = make_daemon(start=False)
    rivals = [first, *(make_daemon({"server.socket": first.socket}, start=False) for _ in range(3))]
    for rival in rivals:
        rival.start(wait=False)
    ends = [rival.wait_for_log("already listening|is listening")[0] for rival in rivals]
    assert ends.count("is listening") == 1
    assert [rival.wait() for rival, end in zip(rivals, ends) if "already" in end] == [1] * 3
    assert_serves(first)


def test_a_file_in_the_sockets_place_is_left_alone(make_daemon):
    daemon = make_daemon(start=False)
    Path(daemon.socket).write_text("notes")
    with pytest.raises(StartFailed, match="exists, and is not a socket"):
        daemon.start()
    assert Path(daemon.socket).read_text() == "notes"


def test_a_stop_spares_the_socket_of_a_successor(make_daemon, daemon):
    os.unlink(daemon.socket)
    successor = make_daemon({"server.socket": daemon.socket})
    daemon.stop()
    assert_serves(successor)


def test_the_socket_accepts_from_the_moment_that_it_exists(make_daemon):
    slow_listen = ["strace", "-Dqqo/dev/null", "-elisten", "-einject=listen:delay_enter=300ms"]
    daemon = make_daemon(prefix=slow_listen, start=False).start(wait=False)
    wait_until(Path(daemon.socket).exists, "the socket")
    assert_serves(daemon)


@pytest.mark.parametrize("rest", ["new folder/é/s", "d" * 200 + "/s", "s" * 200])
def test_a_socket_may_have_a_long_path_in_folders_that_are_missing(make_daemon, rest):
    daemon = make_daemon(start=False)
    daemon.start({"server.socket": daemon.folder / rest}, wait=False).wait_for_log("is listening")
    assert Path(daemon.socket).is_socket()
    assert_serves(daemon)


# ---- Bad frames ----


def test_a_bad_frame_is_answered_with_its_cause_and_the_connection_goes_on(sanitized):
    with Wire(sanitized.socket, None) as connection:
        for kind, body, status, cause in [
            (Type.STATS, b"", Status.PROTOCOL, "HELLO must be the first"),
            (Type.HELLO, wire.hello(version=3), Status.VERSION, "version 3"),
            (Type.HELLO, wire.hello("../up"), Status.INVALID, "not a valid model name"),
            (Type.HELLO, wire.hello("absent", create=False), Status.NOT_FOUND, "absent"),
            (Type.HELLO, wire.hello(), Status.OK, None),
            (Type.HELLO, wire.hello(), Status.PROTOCOL, "come once"),
            (999, b"?", Status.PROTOCOL, "unknown message type 999"),
            (Type.STATS, b"?", Status.PROTOCOL, "after its last field"),
            (Type.LOOKUP, b"\1\xff\xff\xff\xff", Status.PROTOCOL, "ends before"),
            (Type.LOOKUP, bytes((8 << 20) - HEADER.size), Status.PROTOCOL, "after its last"),
            (Type.CREATE_BUFFER, struct.pack("<Q?", 2**64 - 1, False), Status.LIMIT, "memory"),
            (Type.CREATE_BUFFER, struct.pack("<Q?", 1 << 40, False), Status.LIMIT, "memory"),
            (Type.STATS, b"", Status.OK, None),
        ]:
            (answer,) = connection.ask((kind, body))
            assert (answer.kind, answer.status) == (kind, status)
            assert cause is None or cause in answer.message


def test_an_array_must_lie_inside_its_buffer(sanitized):
    with Wire(sanitized.socket) as connection:
        table = connection.counting_table(dim=4096)
        page = os.sysconf("SC_PAGESIZE")
        keys, small = connection.share(np.zeros(page // 8, int)), connection.share([0.0])
        too_many = wire.Shared(keys.buffer, np.zeros(page // 8 + 1))
        for request in [
            (Type.LOOKUP, wire.lookup([wire.feature(table, keys, small)])),
            (Type.PREFETCH, wire.lookup([wire.feature(table, too_many)])),
            (Type.READ, wire.rows(table, keys, small)),
            (Type.WRITE, wire.rows(table, keys, small)),
        ]:
            with pytest.raises(Refused, match="INVALID.*beyond buffer"):
                connection.call(*request)


def test_a_client_cannot_resize_a_buffer_under_the_daemon(daemon):
    with Wire(daemon.socket) as connection:
        connection.call(*SMALL_BUFFER)
        for size in (0, 1 << 30):
            with pytest.raises(PermissionError):
                os.ftruncate(connection.descriptors[0], size)


@pytest.mark.parametrize(
    "start", [bytes(16), b"GET /metrics HTTP/1.1\r\n", HEADER.pack((8 << 20) + 1, 1, 0, 0, 1)]
)
def test_a_stream_without_framing_is_told_why_and_closed(sanitized, start):
    with Wire(sanitized.socket) as connection:
        connection.socket.sendall(wire.frame(Type.COMMIT, b"", 77) + start)
        answers = {answer.status: answer for answer in (connection.receive() for _ in range(2))}
        assert answers[Status.OK].request_id == 77
        assert "a frame must have from 16" in answers[Status.PROTOCOL].message
        assert_closed(connection)
    assert_serves(sanitized)


def test_frames_may_come_a_byte_at_a_time_among_other_clients(sanitized):
    with Wire(sanitized.socket, None) as slow, Wire(sanitized.socket) as other:
        for byte in wire.frame(Type.HELLO, wire.hello(), 1) + wire.frame(*STATS, 2):
            slow.socket.send(bytes([byte]))
            other.call(*STATS)
        assert [slow.wait(1).status, slow.wait(2).status] == [Status.OK] * 2


def test_a_client_that_has_finished_sending_still_gets_its_answers(sanitized):
    with Wire(sanitized.socket) as connection:
        ids = connection.send(*[(Type.COMMIT, b""), STATS] * 100)
        connection.socket.shutdown(socket.SHUT_WR)
        assert {connection.wait(n).status for n in ids} == {Status.OK}
        assert_closed(connection)


def test_descriptors_that_a_client_sends_are_not_kept(daemon):
    reader, writer = os.pipe()
    with Wire(daemon.socket) as connection, open(reader, "rb") as pipe:
        socket.send_fds(connection.socket, [wire.frame(*STATS, 9)], [writer] * 20)
        os.close(writer)
        assert connection.wait(9).status == Status.OK
        assert select.select([pipe], [], [], PATIENCE_S)[0] and pipe.read() == b""


# ---- Limits ----


def test_a_client_that_does_not_read_stalls_itself_alone_and_loses_no_answer(sanitized):
    request = wire.frame(*STATS, 5)
    with Wire(sanitized.socket) as connection:
        sent = send_until_blocked(connection, request * 64)
        assert_serves(sanitized)
        assert all(connection.receive().request_id == 5 for _ in range(sent // len(request)))


@pytest.mark.parametrize(("features", "most_requests"), [(0, 128), (16384, 8)])
def test_requests_behind_a_slow_one_queue_up_to_a_limit(
    make_daemon, tmp_path, features, most_requests
):
    daemon = make_daemon(variant="check", env={"EMBC_FAULT_STALL": f"sync:{tmp_path}/stall"})
    overview = daemon.connect("")
    with Wire(daemon.socket) as connection:
        connection.counting_table()
        connection.call(Type.SNAPSHOT, wire.text("s") + b"\0")
        before = overview.stats()["requests"]
        (tmp_path / "stall").touch()
        try:
            (restore,) = connection.send((Type.RESTORE, wire.text("s")))
            daemon.wait_for_log("stalled sync")
            request = wire.frame(Type.LOOKUP, wire.lookup([bytes(64)] * features), 999)
            send_until_blocked(connection, request)
            assert overview.stats()["requests"] - before - 2 <= most_requests
        finally:
            (tmp_path / "stall").unlink()
        assert connection.wait(restore).status == Status.OK


def test_clients_that_stall_in_large_frames_are_closed_oldest_first(sanitized, closing):
    stalled = [closing(Wire(sanitized.socket)) for _ in range(10)]
    frame = wire.frame(Type.STATS, bytes(5 << 20), 7)
    for connection in stalled:
        connection.socket.sendall(frame[:-1])
    assert_closed(stalled[0])
    stalled[-1].socket.sendall(frame[-1:])
    assert stalled[-1].receive().request_id == 7
    assert f"process {os.getpid()}: it has stalled" in sanitized.log


def test_buffers_that_clients_leave_unread_do_not_keep_others_from_theirs(make_daemon, closing):
    daemon = with_few_files(make_daemon, 256)
    deaf = [closing(Wire(daemon.socket, "deaf")) for _ in range(8)]
    requests = [connection.send(*[SMALL_BUFFER] * 50) for connection in deaf]
    for _ in range(20):
        assert_serves(daemon)
    assert {deaf[0].wait(n).status for n in requests[0]} == {Status.OK}
    assert len(deaf[0].descriptors) == 50


HOLD_CONNECTIONS = """
import socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(int(sys.argv[2]))]
for connection in held:
    connection.connect(sys.argv[1])
    if sys.argv[3]:
        connection.sendall(bytes.fromhex(sys.argv[3]))
        assert connection.recv(4096)[7] == 0
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def held_by_another_process(daemon, count, manner):
    greeting = wire.frame(Type.HELLO, wire.hello("")).hex() if manner == "greet" else ""
    command = [sys.executable, "-Sc", HOLD_CONNECTIONS, daemon.socket, str(count), greeting]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"\n"
        yield


def test_connections_are_refused_at_once_at_a_process_and_at_the_daemons_limit(make_daemon):
    daemon = with_few_files(make_daemon, 128)
    own = [daemon.connect("") for _ in range(32)]
    with pytest.raises(embcache.LimitError, match="one process may have 32 connections"):
        daemon.connect("")
    own.pop().close()
    wait_until(lambda: own[0].stats()["connections"] == 31, "the connection to end")
    with held_by_another_process(daemon, 32, "greet"), held_by_another_process(daemon, 1, "greet"):
        with pytest.raises(embcache.LimitError, match=r"limit of 64 connections.*ulimit -n"):
            daemon.connect("")
    wait_until(lambda: own[0].stats()["connections"] == 31, "the connections to end")
    assert_serves(daemon)


def test_connections_that_never_speak_make_way_for_those_that_do(make_daemon):
    daemon = with_few_files(make_daemon, 128)
    with held_by_another_process(daemon, 100, "mute"), held_by_another_process(daemon, 100, "mute"):
        assert_serves(daemon)


def test_a_daemon_without_descriptors_says_so_and_recovers(daemon):
    overview = daemon.connect("")
    wait_until(lambda: overview.stats()["connections"] == 1, "the probe to end")
    in_use = {int(name) for name in os.listdir(f"/proc/{daemon.pid}/fd")}
    first_free = min(set(range(len(in_use) + 1)) - in_use)
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (max(first_free, *in_use) + 1, limits[1]))
    with pytest.raises(embcache.LimitError, match="limit on open files"):
        for _ in range(max(in_use) + 2):
            daemon.connect("")
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
    assert_serves(daemon)


def test_the_protocols_manual_has_every_message_status_and_limit():
    manual = (builds.ROOT / "docs/protocol.md").read_text()
    for header, prefix in [("messages.h", "MESSAGE_"), ("base/types.h", "EMBC_")]:
        first_enum = (builds.ROOT / "protocol" / header).read_text().split("enum embc_optimizer")[0]
        numbered = re.findall(rf"{prefix}(\w+) = (\d+),", first_enum)
        assert len(numbered) >= 18
        assert [name for name, number in numbered if f"| {number} | `{name}` |" not in manual] == []
    limits = re.findall(
        r"MAX_\w+ = (\d+)(?: << (\d+))?", (builds.ROOT / "protocol/limits.h").read_text()
    )
    stated = re.findall(r"^\|.*?\| ([\d,]+) \|", manual.split("## Limits")[1], re.MULTILINE)
    assert stated == [f"{int(base) << int(shift or 0):,}" for base, shift in limits]


def test_the_manuals_own_client_trains(daemon):
    manual = (builds.ROOT / "docs/protocol.md").read_text()
    program = manual.split("```python")[1].split("```")[0]
    printed = subprocess.check_output([sys.executable, "-c", program, daemon.socket], text=True)
    assert printed == "(-1.0, -2.0)\n"
