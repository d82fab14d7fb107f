"""A reload changes the next hop of waiting messages."""

from pathlib import Path

import pytest

from qmgr import config
from qmgr.api.messaging import Target
from qmgr.api.operating import ListQueues
from qmgr.maintenance.verify import verify_directory
from qmgr.queues import rerouting
from qmgr_channels import bitmap
from qmgr_channels.envelope import SubqueueKey
from tests.harness.in_process import InProcessNode

MAX_ENTRIES_PER_ITERATION = 4
SUBQUEUE_KEY = SubqueueKey("Q", "SHOP", Target("Q@SHOP").priority_or_default)


def create_config_text(via):
    hubs = "".join(f'[nodes.{hub}]\naddress = "{hub.lower()}.invalid:1414"\n' for hub in "ABC")
    return f'insecure = true\n[nodes.HQ]\n{hubs}[nodes.SHOP]\nvia = "{via}"\n[nodes.SHOP.queues.Q]\n'


class OriginNode(InProcessNode):
    """A node that runs one loop iteration for each request, so that a test can act between slices."""

    def __init__(self, directory):
        self._path = Path(directory) / "qmgr.toml"
        self.bodies = []
        #: While this is true, requests run no loop iteration.
        self.is_paused = False
        super().__init__(directory, create_config_text("A"))

    def run_until_idle(self, seconds=0):
        self.now += seconds
        if not self.is_paused:
            self.broker.run_iteration()

    def finish_rerouting(self):
        for _ in range(100):
            self.run_until_idle()
        assert not self.broker.queues.suspended_subqueues

    def reload(self, via):
        self.network = config.parse_network(create_config_text(via), self._path)
        self.broker.apply_config(self.network)

    def put_messages(self, count):
        for _ in range(count):
            self.bodies.append(b"%d" % len(self.bodies))
            self.create_client().put("Q@SHOP", self.bodies[-1])

    def get_queue(self, peer):
        return self.broker.queues.get_transmission_queue(peer)

    def list_waiting_messages(self, peer):
        """Return the body and the `replayed` flag of each message in the subqueue to `peer`."""
        return [
            (self.broker.store.read_segment(entry).bodies[index], entry.is_replayed)
            for entry in self.get_queue(peer).get_subqueue(SUBQUEUE_KEY).iter_entries()
            for index in bitmap.to_indexes(entry.live_mask)
        ]

    def assert_all_wait_for(self, peer):
        assert [body for body, _ in self.list_waiting_messages(peer)] == self.bodies
        assert sum(queue.depth for queue in self.broker.queues.transmission_queues.values()) == len(self.bodies)
        assert self.get_queue(peer).find_next_header(SUBQUEUE_KEY, 0) is not None


@pytest.fixture
def origin(tmp_path, monkeypatch):
    monkeypatch.setattr(rerouting, "MAX_ENTRIES_PER_ITERATION", MAX_ENTRIES_PER_ITERATION)
    origin = OriginNode(tmp_path)
    origin.put_messages(30)
    yield origin
    origin.broker.write_checkpoint()
    origin.close()
    assert verify_directory(origin.network.nodes["HQ"].data).findings == []


def test_reload_moves_one_slice_and_new_puts_keep_order(origin):
    origin.reload("B")
    assert origin.get_queue("B").depth == MAX_ENTRIES_PER_ITERATION
    assert origin.get_queue("A").find_next_header(SUBQUEUE_KEY, 0) is None
    origin.put_messages(3)
    assert origin.get_queue("A").depth > 0
    origin.finish_rerouting()
    origin.put_messages(3)
    origin.assert_all_wait_for("B")


def test_rerouting_finishes_while_puts_arrive_faster_than_a_slice(origin):
    origin.reload("B")
    for _ in range(30 // MAX_ENTRIES_PER_ITERATION):
        origin.is_paused = True
        origin.put_messages(2 * MAX_ENTRIES_PER_ITERATION)
        origin.is_paused = False
        origin.run_until_idle()
    origin.assert_all_wait_for("B")


def test_rerouting_resumes_after_crash_and_flags_only_offered_messages(origin):
    origin.get_queue("A").send_subqueues[SUBQUEUE_KEY].offered_seq = 20
    origin.reload("B")
    origin.put_messages(1)
    origin.restart()
    origin.put_messages(1)
    origin.finish_rerouting()
    origin.assert_all_wait_for("B")
    assert [is_replayed for _, is_replayed in origin.list_waiting_messages("B")] == [True] * 20 + [False] * 12


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("final_hop", ["A", "C"])
def test_second_change_during_rerouting_keeps_order(origin, final_hop, is_restarted):
    origin.reload("B")
    origin.put_messages(1)
    origin.reload(final_hop)
    origin.put_messages(1)
    if is_restarted:
        origin.restart()
    assert [origin.get_queue(peer).find_next_header(SUBQUEUE_KEY, 0) for peer in "ABC"] == [None] * 3
    origin.put_messages(20)
    origin.finish_rerouting()
    origin.assert_all_wait_for(final_hop)


def test_target_superseded_before_first_slice_sends_nothing(origin, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rerouting, "MAX_ENTRIES_PER_ITERATION", 0)
        origin.reload("B")
    origin.reload("C")
    assert origin.get_queue("B").depth == MAX_ENTRIES_PER_ITERATION
    assert origin.get_queue("B").find_next_header(SUBQUEUE_KEY, 0) is None
    origin.finish_rerouting()
    origin.assert_all_wait_for("C")


def test_rerouting_on_a_full_store_pauses_with_a_reason_and_continues(origin):
    capacity = origin.broker.store.capacity
    origin.reload("B")
    capacity.set_max_bytes(capacity.used_bytes)
    origin.run_until_idle(1)
    origin.run_until_idle(1)
    assert origin.get_queue("B").depth == MAX_ENTRIES_PER_ITERATION
    assert any("to B is paused" in problem.text for problem in origin.broker.status.get_problems())
    capacity.set_max_bytes(None)
    origin.run_until_idle(1)
    origin.finish_rerouting()
    origin.assert_all_wait_for("B")


def test_queue_that_is_being_rerouted_is_not_reported_as_orphaned(origin):
    origin.network = config.parse_network(
        create_config_text("B").replace('[nodes.A]\naddress = "a.invalid:1414"\n', ""), origin.network.path
    )
    origin.broker.apply_config(origin.network)
    (old_queue,) = origin.create_client().call(ListQueues("A"))
    assert (old_queue.depth > 0, old_queue.orphaned) == (True, False)
    origin.finish_rerouting()
    origin.assert_all_wait_for("B")
