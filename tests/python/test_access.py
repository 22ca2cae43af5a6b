"""Who may connect, which models they may open, and what they can see."""

import stat
import struct
from pathlib import Path

import numpy as np
import pytest

import embcache
from harness import wire
from harness.daemon import StartFailed
from harness.training import counting_table, counts, push_out, train
from harness.users import OWNER, SERVICE, STRANGER, TRAINERS, acting_as, give_to, needs_root
from harness.wire import Status, Type, Wire


@pytest.fixture
def make_service(make_daemon):
    def make(settings=None, groups=()):
        daemon = give_to(SERVICE, make_daemon(settings, start=False), groups).start()
        daemon.connect("").close()  # loads the library, which other users may be unable to reach
        return daemon

    return make


def connect_as(uid, daemon, model="default", groups=()):
    with acting_as(uid, groups):
        return daemon.connect(model)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@needs_root
def test_by_default_the_socket_admits_the_daemons_group_alone(make_service):
    daemon = make_service()
    assert mode_of(daemon.socket) == 0o660
    assert connect_as(OWNER, daemon, groups=[SERVICE]).step_count == 0
    with pytest.raises(embcache.Error, match="(?i)permission"):
        connect_as(STRANGER, daemon, "other")


@needs_root
def test_the_sockets_mode_and_group_are_configurable(make_service):
    daemon = make_service({"server.socket_group": TRAINERS}, groups=[TRAINERS])
    assert connect_as(OWNER, daemon, groups=[TRAINERS]).step_count == 0
    with pytest.raises(embcache.Error, match="(?i)permission"):
        connect_as(STRANGER, daemon, "other", groups=[SERVICE])
    daemon.restart({"server.socket_mode": "0600"})
    with pytest.raises(embcache.Error, match="(?i)permission"):
        connect_as(OWNER, daemon, groups=[TRAINERS])
    daemon.restart({"server.socket_mode": "0666"})
    assert connect_as(STRANGER, daemon, "other").step_count == 0


@needs_root
def test_a_group_that_the_daemon_is_not_in_is_refused_and_leaves_no_socket(make_daemon):
    daemon = give_to(SERVICE, make_daemon({"server.socket_group": TRAINERS}, start=False))
    with pytest.raises(StartFailed, match="server.socket_group.*must be in that group"):
        daemon.start()
    assert not [path for path in daemon.folder.iterdir() if path.is_socket()]


@needs_root
@pytest.mark.parametrize("since", ["open", "a restart", "a crash"])
def test_a_model_opens_for_its_creator_the_daemons_user_and_root_alone(make_service, since):
    daemon = make_service({"server.socket_mode": "0666"})
    owner = connect_as(OWNER, daemon, "owned")
    train(owner, counting_table(owner), [1])
    owner.commit()
    if since == "a restart":
        daemon.restart()
    elif since == "a crash":
        daemon.kill()
        daemon.start()
    for uid in (0, SERVICE, OWNER):
        with pytest.raises(embcache.DeniedError, match=f"owned.*{OWNER}"):
            connect_as(STRANGER, daemon, "owned", groups=[OWNER, SERVICE])
        assert counts(counting_table(connect_as(uid, daemon, "owned")), [1]) == [1]


@needs_root
def test_a_denied_connection_can_do_nothing_to_the_model(make_service):
    daemon = make_service({"server.socket_mode": "0666"})
    owner = connect_as(OWNER, daemon, "owned")
    train(owner, counting_table(owner), [1])
    with acting_as(STRANGER), Wire(daemon.socket, None) as stranger:
        answers = stranger.ask((Type.HELLO, wire.hello("owned")), (Type.DROP_MODEL, b""))
        answers += stranger.ask((Type.HELLO, wire.hello("")), (Type.DROP_MODEL, b""))
    expected = [Status.DENIED, Status.PROTOCOL, Status.OK, Status.INVALID]
    assert [answer.status for answer in answers] == expected
    assert counts(counting_table(owner), [1]) == [1]


@needs_root
def test_users_list_their_own_models_and_a_dropped_name_is_free(make_service):
    daemon = make_service({"server.socket_mode": "0666"})
    owner, stranger = connect_as(OWNER, daemon, "a"), connect_as(STRANGER, daemon, "b")

    def owners(client):
        return {model.name: model.owner_uid for model in client.models()}

    assert (owners(owner), owners(stranger)) == ({"a": OWNER}, {"b": STRANGER})
    assert owners(daemon.connect("")) == {"a": OWNER, "b": STRANGER}
    owner.drop_model()
    assert owners(connect_as(STRANGER, daemon, "a")) == {"a": STRANGER, "b": STRANGER}


@pytest.mark.parametrize("made_before", [False, True])
def test_the_store_is_private_whatever_the_umask(make_daemon, made_before):
    lax = ["sh", "-c", 'umask 0; exec "$0" "$@"']
    daemon = make_daemon({"cache.size": "1MiB"}, prefix=lax, start=False)
    if made_before:
        daemon.store.mkdir(0o755)
    client = daemon.start().connect()
    push_out(client, 2)
    client.snapshot("s")
    daemon.stop()
    made = [*daemon.store.rglob("*"), *([] if made_before else [daemon.store])]
    assert any(path.suffix == ".sst" for path in made)
    assert [path for path in made if mode_of(path) & 0o077] == []


def test_a_new_buffer_shows_nothing_of_an_old_one(daemon):
    for model in ("first", "second"):
        with Wire(daemon.socket, model) as connection:
            connection.call(Type.CREATE_BUFFER, struct.pack("<Q?", 1 << 20, False))
            with open(connection.descriptors.pop(), "r+b") as memory:
                assert not any(memory.read())
                memory.seek(0)
                memory.write(b"\xff" * (1 << 20))
            connection.call(Type.DESTROY_BUFFER, wire.handle(1))


def test_another_connections_buffers_scans_and_tables_cannot_be_named(daemon):
    with Wire(daemon.socket, "first") as first, Wire(daemon.socket, "second") as second:
        secret = first.counting_table("secret", dim=1)
        keys, values = first.share([1]), first.share([7], np.float32)
        first.call(Type.WRITE, wire.rows(secret, keys, values))
        (scan,) = struct.unpack_from("<Q", first.call(Type.OPEN_SCAN, wire.text("")).body)
        answers = second.ask(
            (Type.READ, wire.rows(second.counting_table(dim=1), keys, values)),
            (Type.DESTROY_BUFFER, wire.handle(values.buffer)),
        )
        own = second.share([1]), second.share([0], np.float32)
        answers += second.ask(
            (Type.READ, wire.rows(secret, *own)), (Type.SCAN, wire.rows(secret, *own, scan=scan))
        )
        assert {answer.status for answer in answers} == {Status.NOT_FOUND}
        assert (values.values[0], own[1].values[0]) == (7, 0)
