"""The Python package and the library under it: arguments, memory, threads, signals and forks."""

import copy
import ctypes
import gc
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from embcache import Feature, _native
from harness import builds, wire
from harness.daemon import PATIENCE_S, wait_until
from harness.training import counting_table, counts, everything, ones, train, unpooled

PRELUDE = """
import os, signal, sys, threading, time, embcache, numpy as np
daemon_pid, client = int(sys.argv[2]), embcache.connect(sys.argv[1], timeout=None)
table = client.table("counts", dim=64, optimizer="sgd", init="zeros")
features = [embcache.Feature(table, [1], pooling="none")]
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def python(daemon, program):
    """What the program prints, as words. It must print no warning."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), daemon.socket]
    try:
        done = subprocess.run(
            [*command, str(daemon.pid)], capture_output=True, text=True, timeout=PATIENCE_S
        )
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_the_bindings_have_the_layouts_of_the_header(tmp_path):
    expected = {
        "sizeof(embc_feature)": _native.FEATURE.size,
        "sizeof(embc_backward)": _native.BACKWARD.size,
        "sizeof(embc_update)": _native.POINTER_BYTES.size + _native.HYPERPARAMETERS.size,
        "sizeof(embc_update_with) - sizeof(embc_update)": _native.OPTION_LIST.size,
        "EMBC_MAX_STATES": _native.MAX_STATES,
    }
    for name, kind in vars(_native).items():
        if isinstance(kind, type) and issubclass(kind, ctypes.Structure):
            struct = "embc" + re.sub("[A-Z]", r"_\g<0>", name[1:]).lower()
            expected[f"sizeof({struct})"] = ctypes.sizeof(kind)
            for field, _ in kind._fields_:
                expected[f"offsetof({struct}, {field})"] = getattr(kind, field).offset
    assert len(expected) > 80
    checks = "".join(f'static_assert({what} == {value}, "");\n' for what, value in expected.items())
    header = builds.built("include/embcache.h")
    for compiler, language in (("cc", "c"), ("c++", "c++")):
        command = [compiler, "-x", language, *"-fsyntax-only -Wall -Wextra -Werror -".split()]
        program = f'#include <assert.h>\n#include "{header}"\n{checks}'
        subprocess.run(command, input=program, text=True, check=True, cwd=tmp_path)


def test_the_library_needs_libc_alone_and_exports_its_header_alone():
    library = builds.built("libembcache.so")
    dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
    assert set(re.findall(r"NEEDED.*\[(lib.*)\]", dynamic)) - builds.GLIBC_PARTS == {"libc.so.6"}
    header = re.sub(r"/\*.*?\*/", "", builds.built("include/embcache.h").read_text(), flags=re.S)
    for arguments in (["-D", library], ["-g", builds.built("libembcache.a")]):
        symbols = subprocess.check_output(["nm", "--defined-only", *arguments], text=True)
        assert set(re.findall(r" \w (\w+)", symbols)) == set(re.findall(r"(embc_\w+)\(", header))
    assert _native.library().version().decode() == embcache.__version__


def test_each_status_has_its_own_exception():
    names = {_native.library().status_name(status).decode() for status in wire.Status if status}
    assert {kind.code for kind in embcache.Error.__subclasses__()} == names


def test_the_examples_in_the_manual_run(daemon, tmp_path):
    manual = (builds.ROOT / "docs/clients.md").read_text()
    env = {**os.environ, "EMBCACHE_SOCKET": daemon.socket}
    program = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.S))
    subprocess.run([sys.executable, "-c", program], env=env, cwd=tmp_path, check=True)
    include, library = builds.built("include/embcache.h").parent, builds.built("libembcache.a")
    (tmp_path / "trainer.c").write_text(re.search(r"```c\n(.*?)```", manual, re.S)[1])
    compile = ["cc", "-Wall", "-Werror", f"-I{include}", "trainer.c", library]
    subprocess.run(compile, cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], env=env, check=True)
    assert daemon.connect("ranker").step_count > 0 and daemon.connect("c").step_count == 1


def test_arrays_of_any_type_and_stride_mean_the_same(client):
    table = client.table("t", dim=3, optimizer="sgd")
    keys, offsets, weights = np.array([3, 1, 3, 100]), np.array([0, 1, 4]), np.float32([1, 2, 3, 4])
    rows = table.read(keys)["weight"] * weights[:, None]

    def unaligned(array):
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)

    def shared(array):
        inside = client.empty(len(array) + 1, array.dtype)[1:]
        inside[:] = array
        return inside

    for form in (
        list,
        tuple,
        unaligned,
        shared,
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.repeat(a, 2)[::2],
    ):
        feature = Feature(table, form(keys), form(offsets), weights=form(weights))
        (output,) = client.lookup(iter([feature])).outputs
        np.testing.assert_allclose(output, [rows[0], rows[1:].sum(0)], atol=1e-7)
    counting = counting_table(client, dim=2)
    batch = client.lookup([Feature(counting, [-1, 2**63, 2**64 - 1], pooling="none")])
    client.step([(batch, [np.asfortranarray([[1, 1], [5, 5], [2, 2]])])], lr=1)
    assert counts(counting, [-1, -(2**63)]) == [3, 5]


def test_a_bad_argument_is_an_error_that_names_it_and_changes_nothing(daemon, client):
    table, foreign = counting_table(client, dim=2), counting_table(daemon.connect("other"))
    batch = client.lookup([unpooled(table, [1])])
    good, before = [(batch, ones(batch))], everything(client)
    for call, message in [
        (
            lambda: client.lookup([Feature(table, [1.5], [0, 1])]),
            "feature 0: keys must be integers",
        ),
        (lambda: client.lookup([Feature(table, [2**64], [0, 1])]), "keys must be an integer"),
        (lambda: client.lookup([Feature(table, [[1]], [0, 1])]), "one dimension"),
        (lambda: client.lookup([Feature(table, [1])]), "needs offsets"),
        (lambda: client.lookup([Feature(table, [1], [])]), "one entry more"),
        (lambda: client.lookup([Feature(table, [1], [0, 1], "none")]), "takes no offsets"),
        (lambda: client.lookup([Feature(table, [1], [0, 1], "max")]), "sum, mean, none"),
        (lambda: client.lookup([Feature(table, [1], [0, 1], weights=[1, 2])]), "weights must have"),
        (lambda: client.lookup([Feature("counts", [1], [0, 1])]), "must be a Table"),
        (lambda: client.lookup([unpooled(foreign, [1])]), "another connection"),
        (lambda: client.lookup(unpooled(table, [1])), "must be a list"),
        (lambda: client.lookup([unpooled(table, [1])], outputs=[np.ones((1, 2))]), "float32"),
        (lambda: client.prefetch([Feature(table, [1], [0, 2])]), "offsets"),
        (lambda: client.step(good), "needs lr"),
        (lambda: client.step(good, lr="0.1"), "lr must be a number"),
        (lambda: client.step(good, lr=1, momentum=0.9), "no hyperparameter 'momentum'"),
        (lambda: client.step(good, lr=1, betas=[0.9]), "two numbers"),
        (lambda: client.step(good, lr=1, per_table={"cuonts": {}}), '"cuonts"'),
        (lambda: client.step(good[0], lr=1), "list of pairs"),
        (lambda: client.step([(batch, [np.ones((2, 1))])], lr=1), r"shape \(1, 2\), not \(2, 1\)"),
        (lambda: client.step([], lr=1), "at least one batch"),
        (lambda: table.write([1], [[1, 2]], exp_avg=[[1, 2]]), 'no state "exp_avg"'),
        (lambda: table.write([1, 2], [[1, 2], [3]]), "cannot be read as an array"),
        (lambda: client.table("a\0b", dim=1, optimizer="sgd"), "without NUL"),
        (lambda: client.table("t", dim=2**32 + 1, optimizer="sgd"), "dim must be"),
        (lambda: client.empty(-1), "shape"),
        (lambda: client.empty(1, object), "dtype"),
        (lambda: embcache.connect(daemon.socket, timeout=0), "timeout"),
        (lambda: embcache.connect(5), "must be a path"),
        (lambda: pickle.dumps(table), "connect again"),
        (lambda: copy.deepcopy(batch), "cannot be copied"),
    ]:
        with pytest.raises(embcache.InvalidError, match=message):
            call()
    assert everything(client) == before
    assert client.step(good, lr=1, per_table={table: {"lr": 3}}) == 1
    assert counts(table, [1]) == [3]


def shared_ranges():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def test_outputs_are_not_copied_and_a_steady_trainer_takes_no_more_memory(client):
    table, keys = counting_table(client), np.arange(3000)
    given = np.empty((3000, 64), np.float32)
    for number in range(30):
        client.prefetch([unpooled(table, keys)])
        batch = client.lookup([unpooled(table, keys)] * 2, outputs=[None, given])
        output = batch.outputs[0]
        assert any(output.ctypes.data in span for span in shared_ranges())
        assert batch.outputs[1] is given and (given == -number).all() and (output == given).all()
        output[:] = 1
        client.step([(batch, [output, None])], lr=1)
        if number == 9:
            settled = sum(map(len, shared_ranges()))
    assert sum(map(len, shared_ranges())) <= settled


def test_a_view_keeps_its_memory_and_all_is_freed_with_the_last_one(daemon):
    gc.collect()
    before = len(os.listdir("/proc/self/fd")), len(shared_ranges())
    client = embcache.connect(daemon.socket)
    table = counting_table(client)
    train(client, table, [1])
    kept, mine = client.lookup([unpooled(table, [1, 2])] * 2).outputs[1][0], client.empty(9)[3:]
    mine[:] = 7
    scan = table.scan()
    for _ in range(5):
        train(client, table, [2, 1])
    client.close()
    with pytest.raises(embcache.DisconnectedError, match="closed"):
        list(scan)
    del client, table, scan
    gc.collect()
    assert (kept == -1).all() and (mine == 7).all()
    del kept, mine
    assert (len(os.listdir("/proc/self/fd")), len(shared_ranges())) == before


def test_threads_share_one_connection(client):
    table = counting_table(client)

    def work(key):
        for number in range(100):
            client.prefetch([unpooled(table, [key])])
            batch = client.lookup([unpooled(table, [0] + [key] * (1 + number * key))])
            assert (batch.outputs[0][1:] == -number).all()
            gradient = np.zeros_like(batch.outputs[0])
            gradient[:2] = 1
            client.step([(batch, [gradient])], lr=1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(1, 7)))
    assert counts(table, range(7)) == [600] + [100] * 6


@pytest.mark.parametrize("end", ["kill", "close"])
def test_calls_that_wait_in_threads_fail_with_their_connection(daemon, end):
    client = daemon.connect(timeout=None)
    os.kill(daemon.pid, signal.SIGSTOP)
    started = threading.Barrier(4)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(lambda: (started.wait(), client.commit())) for _ in range(3)]
        started.wait()
        with pytest.raises(TimeoutError):  # which also shows that they gave up the GIL
            calls[0].exception(timeout=0.2)
        daemon.kill() if end == "kill" else client.close()
        assert [type(call.exception()) for call in calls] == [embcache.DisconnectedError] * 3
    if end == "close":
        os.kill(daemon.pid, signal.SIGCONT)


def test_every_kind_of_call_times_out_on_a_hung_daemon(daemon, tmp_path):
    def flood(client, table):
        for _ in range(100_000):
            client.prefetch([unpooled(table, [1])])

    calls = [
        flood,
        lambda client, table: client.lookup([unpooled(table, [1])] * 20_000),
        lambda client, table: table.read([1]),
        lambda client, table: client.commit(),
        lambda client, table: client.export(tmp_path),
        lambda client, table: daemon.connect(timeout=0.1),
    ]
    counting_table(daemon.connect())  # making a model may take longer
    clients = [daemon.connect(timeout=3) for _ in calls]
    tables = [counting_table(client) for client in clients]
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            errors = [type(e.exception()) for e in list(map(pool.submit, calls, clients, tables))]
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    assert errors == [embcache.TimeoutError] * len(calls)
    assert not any(client.alive for client in clients[:-1])


@pytest.mark.parametrize("call", ["client.lookup(features)", "embcache.connect(sys.argv[1])"])
def test_ctrl_c_interrupts_a_waiting_call(daemon, call):
    program = f"""
        def interrupt(main=threading.main_thread().ident):
            while sys._current_frames()[main].f_code.co_name != "call":
                time.sleep(0.01)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
        os.kill(daemon_pid, signal.SIGSTOP)
        threading.Thread(target=interrupt).start()
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted", client.alive)
    """
    assert python(daemon, program) == ["interrupted", str("connect" in call)]


def test_no_interrupt_is_lost_and_the_step_count_tells_what_was_applied(daemon):
    program = """
        class Alarm(Exception):
            pass
        def ring(*_):
            raise Alarm
        signal.signal(signal.SIGALRM, ring)
        # Python itself drops an exception that meets a finalizer.
        sys.unraisablehook = lambda lost: dropped.append(getattr(lost.object, "__name__", "?"))
        gradients = [np.ones((1, 64), np.float32)]
        for delay in np.random.default_rng(0).uniform(1e-5, 3e-3, 200):
            dropped = []
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while not dropped:
                    client.step([(client.lookup(features), gradients)], lr=1)
            except Alarm:
                pass
            assert set(dropped) <= {"__del__", "release"}, dropped
            client.close()
            client = embcache.connect(sys.argv[1])
            table = features[0].table = client.open_table("counts")
        while client.stats()["connections"] > 1:
            time.sleep(0.01)
        print(client.step_count == -table.read([1])["weight"][0, 0], client.stats()["tickets"])
    """
    assert python(daemon, program) == ["True", "0"]


def test_a_signal_whose_handler_returns_disturbs_nothing(daemon):
    program = """
        rings = []
        def ring(*_):
            rings.append(1)
            if len(rings) == 20:
                os.kill(daemon_pid, signal.SIGCONT)
        signal.signal(signal.SIGALRM, ring)
        os.kill(daemon_pid, signal.SIGSTOP)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        print(client.lookup(features).outputs[0].shape[1])
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert python(daemon, program) == ["64"]


def test_a_child_keeps_the_outputs_that_it_inherited_while_the_parent_trains_on(daemon):
    program = """
        batch = client.lookup(features)
        read, write = os.pipe()
        if os.fork() == 0:
            os.read(read, 1)
            print((batch.outputs[0] == 0).all(), flush=True)
            os._exit(0)
        for _ in range(9):
            client.step([(batch, [np.ones((1, 64))])], lr=1)
            del batch
            batch = client.lookup(features)
        os.write(write, b"!")
        os.wait()
    """
    assert python(daemon, program) == ["True"]


def test_forks_amid_another_threads_calls_never_hang(daemon):
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        going = True
        def work():
            while going:
                client.step([(client.lookup(features), [np.ones((1, 64))])], lr=1)
        worker = threading.Thread(target=work)
        worker.start()
        for _ in range(25):
            if os.fork() == 0:
                try:
                    client.commit()
                except embcache.DisconnectedError:
                    client.close()
                    os._exit(len(embcache.connect(sys.argv[1]).tables()))
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 1
        going = False
        worker.join()
        print(client.step_count == -table.read([1])["weight"][0, 0])
    """
    assert python(daemon, program) == ["True"]


def test_a_child_does_not_hide_its_parents_death_from_the_daemon(daemon, client):
    program = PRELUDE + "batch = client.lookup(features)\nos.fork() or os.read(0, 1)\nos._exit(0)"
    command = [sys.executable, "-c", program, daemon.socket, "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as parent:
        assert parent.wait() == 0
        wait_until(lambda: client.stats()["connections"] == 1, "the connection to end")


def hello_reply(kind=wire.Type.HELLO, role=1, status=0, body=b""):
    return wire.HEADER.pack(wire.HEADER.size + len(body), kind, role, status, 1) + body


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"", embcache.DisconnectedError),
        (hello_reply(body=bytes(99))[:30], embcache.DisconnectedError),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", embcache.ProtocolError),
        (hello_reply(body=b"\1"), embcache.ProtocolError),
        (hello_reply(wire.Type.COMMIT, body=wire.handle(1)), embcache.ProtocolError),
        (hello_reply(status=wire.Status.DENIED, body=wire.text("no")), embcache.DeniedError),
        (hello_reply(status=wire.Status.VERSION, body=wire.text("old")), embcache.VersionError),
    ],
)
def test_a_socket_of_something_else_gives_an_error(tmp_path, monkeypatch, reply, error):
    monkeypatch.chdir(tmp_path)
    with socket.create_server("socket", family=socket.AF_UNIX) as server:
        with ThreadPoolExecutor(1) as pool:
            connecting = pool.submit(embcache.connect, "socket")
            with server.accept()[0] as peer:
                peer.recv(4096)
                peer.sendall(reply)
            assert type(connecting.exception()) is error


def test_a_long_call_outlasts_its_timeout_while_there_are_signs_of_progress(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server("socket", family=socket.AF_UNIX) as server:
        with ThreadPoolExecutor(1) as pool:
            connecting = pool.submit(embcache.connect, "socket", timeout=1.5)
            with server.accept()[0] as peer:
                peer.recv(4096)
                for _ in range(50):
                    peer.sendall(hello_reply(role=wire.PROGRESS))
                    threading.Event().wait(0.05)
                peer.sendall(hello_reply(status=wire.Status.DENIED, body=wire.text("at last")))
                assert str(connecting.exception()) == "at last"
