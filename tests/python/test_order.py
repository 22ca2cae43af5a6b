"""Requests that are in flight together, and buffers that change or go while they are."""

import struct
import threading

import numpy as np
import pytest

from harness import wire
from harness.daemon import wait_until
from harness.misbehaviour import WAYS, misbehave
from harness.training import counting_table, counts, push_out, train
from harness.wire import Refused, Status, Type

ROWS, DIM = 500, 64
SMALL = {"cache.size": "1MiB"}


class Rig:
    """A bare connection to a table whose rows are on disk, each with a count of 1."""

    def __init__(self, daemon):
        self.client = daemon.connect()
        train(self.client, counting_table(self.client), np.arange(ROWS))
        push_out(self.client)
        self.client.commit()
        self.wire = wire.Wire(daemon.socket)
        self.table = self.wire.counting_table()
        self.keys = self.wire.share(np.arange(ROWS))

    def values(self, value=np.nan):
        return self.wire.share(np.full((ROWS, DIM), value, np.float32))

    def lookup(self, output, train=False):
        return Type.LOOKUP, wire.lookup([wire.feature(self.table, self.keys, output)], train)

    def step(self, gradient):
        """Takes a ticket, and sends its rows back to the disk."""
        ticket = self.wire.call(*self.lookup(self.values(), train=True)).handle
        push_out(self.client)
        return Type.STEP, wire.step(self.table, ticket, [gradient])

    def rows(self, kind, weight):
        return kind, wire.rows(self.table, self.keys, weight)

    def counts(self):
        return set(counts(counting_table(self.client), np.arange(ROWS)))


@pytest.fixture
def rig(make_daemon):
    rig = Rig(make_daemon(SMALL))
    with rig.wire:
        yield rig


@pytest.fixture
def stalled_rig(make_daemon, tmp_path):
    """hold(*requests) sends them, and returns once one of them waits for the disk."""
    switch = tmp_path / "stall"
    daemon = make_daemon(SMALL, variant="asan", env={"EMBC_FAULT_STALL": f"read:{switch}"})
    rig = Rig(daemon)

    def hold(*requests):
        switch.touch()
        ids = rig.wire.send(*requests)
        daemon.wait_for_log("stalled read in embc-reader")  # a compaction may stall before it
        return ids

    rig.hold, rig.let_go = hold, lambda: switch.unlink(missing_ok=True)
    with rig.wire:
        yield rig
    rig.let_go()


def assert_ok(answers):
    assert [answer.message for answer in answers if answer.status != Status.OK] == []


def test_requests_in_flight_take_effect_in_the_order_sent(rig):
    step = rig.step(rig.values(1))
    seen = [rig.values() for _ in range(6)]
    requests = [
        rig.lookup(seen[0]),
        step,
        rig.lookup(seen[1]),
        (Type.SNAPSHOT, wire.text("s") + b"\0"),
        rig.rows(Type.READ, seen[2]),
        rig.rows(Type.WRITE, rig.values(-7)),
        rig.lookup(seen[3]),
        (Type.RESTORE, wire.text("s")),
        rig.rows(Type.READ, seen[4]),
        rig.lookup(seen[5]),
    ]
    assert_ok(rig.wire.ask(*requests))
    assert [set(-output.values.ravel()) for output in seen] == [{1}, {2}, {2}, {7}, {2}, {2}]


@pytest.mark.parametrize("cut", [Type.COMMIT, Type.OPEN_SCAN])
def test_a_cut_has_the_step_sent_before_it_and_not_the_one_after(rig, cut):
    before, after = rig.step(rig.values(1)), rig.step(rig.values(1))
    answers = rig.wire.ask(before, (cut, b"" if cut == Type.COMMIT else wire.text("")), after)
    assert_ok(answers)
    (step_count,) = struct.unpack_from("<Q", answers[1].body, 0 if cut == Type.COMMIT else 8)
    assert step_count == answers[0].handle == answers[2].handle - 1


def test_a_ticket_serves_one_of_two_steps_in_flight(rig):
    step = rig.step(rig.values(1))
    assert [answer.status for answer in rig.wire.ask(step, step)] == [Status.OK, Status.NOT_FOUND]
    assert rig.counts() == {2}


def test_a_ticket_of_another_connection_is_unknown(daemon):
    with wire.Wire(daemon.socket) as owner, wire.Wire(daemon.socket) as other:
        table = owner.counting_table(dim=1)
        feature = wire.feature(table, owner.share([1]), owner.share([0], np.float32))
        ticket = owner.call(Type.LOOKUP, wire.lookup([feature])).handle
        with pytest.raises(Refused, match="NOT_FOUND.*ticket"):
            other.call(Type.STEP, wire.step(table, ticket, [other.share([1], np.float32)]))
        other.call(Type.RELEASE, wire.handle(ticket))
        assert owner.call(Type.STEP, wire.step(table, ticket, [owner.share([1], "f")])).handle == 1


def test_keys_rewritten_while_a_lookup_waits_do_not_change_it(stalled_rig):
    rig, output = stalled_rig, stalled_rig.values()
    (lookup,) = rig.hold(rig.lookup(output))
    rig.keys.values[:] += ROWS
    rig.let_go()
    assert_ok([rig.wire.wait(lookup)])
    assert (output.values == -1).all()


@pytest.mark.parametrize("kind", [Type.STEP, Type.WRITE])
def test_a_nan_written_while_a_request_waits_reaches_no_row(stalled_rig, kind):
    rig, values = stalled_rig, stalled_rig.values(-3)
    (request,) = rig.hold(rig.step(values) if kind == Type.STEP else rig.rows(kind, values))
    values.values[-1] = np.nan
    rig.let_go()
    outcome = rig.wire.wait(request).status, rig.counts()
    applied = {-2} if kind == Type.STEP else {3}
    assert outcome in [(Status.NOT_FINITE, {1}), (Status.OK, applied)]


def test_buffers_and_tickets_given_up_behind_a_waiting_step_last_until_it_ends(stalled_rig):
    rig, gradient = stalled_rig, stalled_rig.values(1)
    step = rig.step(gradient)
    ticket = step[1][4:12]
    ids = rig.hold(
        step, (Type.DESTROY_BUFFER, wire.handle(gradient.buffer)), (Type.RELEASE, ticket)
    )
    rig.let_go()
    assert_ok([rig.wire.wait(request) for request in ids])
    assert rig.counts() == {2}


@pytest.mark.parametrize("event", ["disconnect", "drop the table", "restore", "drop the model"])
def test_a_step_that_waits_for_the_disk_is_whole_whatever_happens_meanwhile(stalled_rig, event):
    rig = stalled_rig
    client, table = rig.client, counting_table(rig.client)
    client.snapshot("s")
    step = rig.step(rig.values(1))
    step_count = client.step_count
    (request,) = rig.hold(step)
    release = threading.Timer(0.2, rig.let_go)
    release.start()
    if event == "disconnect":
        rig.wire.close()
        wait_until(lambda: client.stats()["connections"] == 1, "the connection to end")
        release.join()
        assert (rig.counts(), client.step_count - step_count) in [({1}, 0), ({2}, 1)]
        return
    {
        "drop the table": table.drop,
        "restore": lambda: client.restore("s"),
        "drop the model": client.drop_model,
    }[event]()
    assert rig.wire.wait(request).status in (Status.OK, Status.NOT_FOUND, Status.STALE)
    if event != "drop the model":
        assert rig.counts() == ({1} if event == "restore" else {0})


def test_each_kind_of_bad_client_leaves_the_sanitizers_silent_and_others_unharmed(make_daemon):
    daemon = make_daemon(SMALL | {"server.request_memory": "64MiB"}, variant="asan")
    client = daemon.connect()
    table = counting_table(client)
    random = np.random.default_rng(0)
    for way in [*WAYS, *WAYS[:1] * 20]:
        misbehave(daemon, way, random)
        train(client, table, np.arange(2000))
    assert set(counts(table, np.arange(2000))) == {len(WAYS) + 20}


@pytest.mark.parametrize(("what", "limit"), [("tickets", 16384), ("buffers", 1024), ("scans", 8)])
def test_a_connection_is_refused_at_a_stated_limit_and_served_below_it(daemon, what, limit):
    with wire.Wire(daemon.socket) as connection:
        table = connection.counting_table(dim=1)
        keys, output = connection.share([1]), connection.share([0], np.float32)
        take, give_back, held = {
            "tickets": (
                (Type.LOOKUP, wire.lookup([wire.feature(table, keys, output)])),
                Type.RELEASE,
                0,
            ),
            "buffers": ((Type.CREATE_BUFFER, struct.pack("<Q?", 1, False)), Type.DESTROY_BUFFER, 2),
            "scans": ((Type.OPEN_SCAN, wire.text("")), Type.CLOSE_SCAN, 0),
        }[what]
        for _ in range(limit - held):
            last = connection.call(*take)
            connection.close_descriptors()
        with pytest.raises(Refused, match=f"LIMIT.*{limit}"):
            connection.call(*take)
        connection.call(give_back, last.body[:4] + bytes(4) if what == "buffers" else last.body[:8])
        connection.call(*take)
