"""Checks random puts, gets, selectors, runs, verdicts, lost leases, restarts and operator changes against a model."""

import os
import shutil
import tempfile
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import qmgr
from qmgr.api.messaging import Get, Verdict
from qmgr.api.operating import ChangeMessages, ListMessages
from tests.harness.in_process import InProcessNode

CONFIG = """insecure = true
[nodes.HQ.queues.Q]
max_attempts = 2
"""
LEASE_SECONDS, DELAY_SECONDS, EXPIRY_SECONDS, STEP_SECONDS = 25, 15, 35, 10
KEYS = st.sampled_from([None, "a", "a", "b"])
COLORS = st.sampled_from(["red", "blue"])
FAILED_STATUSES = ("error", "no_handler", "cancelled")
INDEXES = st.integers(0, 50)


@dataclass(eq=False)
class ModelMessage:
    id: str
    key: str | None
    color: str
    priority: int
    expires_at: float
    status: str = "waiting"
    due_at: float = 0
    #: The message owns its key from its first delivery until it has a final status.
    owns_key: bool = False
    #: An operator requeued the message, so its position among its key's messages is unspecified.
    is_requeued: bool = False
    is_retried: bool = False
    was_delivered: bool = False
    is_suspected: bool = False
    failure_count: int = 0
    lease_deadline: float = 0
    delivery: qmgr.Message | None = None
    #: While it is leased: the messages with its key that the same get returned, in order.
    run: list["ModelMessage"] = field(default_factory=list)
    #: An earlier message of its run was not acknowledged, so the consumer may only release this one.
    is_run_ended: bool = False
    #: An earlier message of its run is to be delivered again.
    follows_redelivery: bool = False
    #: Its lease was lost while it was a successor, so it is suspected only until a restart.
    is_suspicion_unstored: bool = False

    def list_predecessors(self):
        """Return the earlier messages of its run that are still leased with it."""
        return [other_message for other_message in self.run[: self.run.index(self)] if other_message.run is self.run]


class QueueStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        # The test makes thousands of commits, and none needs to be durable.
        self.directory = tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        self.node = InProcessNode(self.directory, CONFIG)
        self.operator, self.consumer = self.node.create_client(), self.node.create_client()
        self.messages = {}
        self.ended_deliveries = []
        self.has_crashed = False

    def teardown(self):
        try:
            self.drain_queue()
        finally:
            self.node.close()
            shutil.rmtree(self.directory)

    def filter_by_status(self, *statuses):
        return [message for message in self.messages.values() if message.status in statuses]

    def select_message(self, index, *statuses):
        matches = self.filter_by_status(*statuses)
        return matches[index % len(matches)]

    def end_lease(self, message, status):
        self.ended_deliveries.append(message.delivery)
        message.status, message.delivery = status, None
        message.owns_key &= status == "waiting"
        for successor in message.run[message.run.index(message) + 1 :]:
            if successor.run is message.run:
                successor.is_run_ended |= status != "removed"
                successor.follows_redelivery |= status == "waiting"
        message.run = []

    def lose_lease(self, message):
        message.failure_count += message.is_suspected
        message.is_suspected = True
        message.is_suspicion_unstored = message.follows_redelivery
        if not message.follows_redelivery:
            message.is_retried = message.owns_key = True
        self.end_lease(message, "error" if message.failure_count == 2 else "waiting")

    def lose_leases(self, messages):
        for message in sorted(messages, key=lambda message: message.run.index(message)):
            message.was_delivered = True
            self.lose_lease(message)

    def expire_messages(self):
        for message in self.filter_by_status("waiting"):
            if message.expires_at <= self.node.now:
                message.status = "removed"

    def find_blockers(self, message):
        """Return the messages that precede `message` in the order of its key."""
        other_messages = [
            other_message
            for other_message in self.filter_by_status("waiting", "processing")
            if other_message is not message
        ]
        same_key_messages = [
            other_message
            for other_message in other_messages
            if message.key and other_message.key == message.key and other_message not in message.run
        ]
        if message.is_requeued:
            return [
                other_message
                for other_message in same_key_messages
                if other_message.status == "processing" or (other_message.owns_key and other_message.is_requeued)
            ]
        order = list(self.messages)
        return [
            other_message
            for other_message in same_key_messages
            if other_message.status == "processing"
            or (not other_message.is_requeued and other_message.owns_key)
            or (
                not other_message.is_requeued
                and other_message.priority == message.priority
                and order.index(other_message.id) < order.index(message.id)
            )
        ]

    def is_deliverable(self, message, color):
        same_key_messages = [
            other_message
            for other_message in self.filter_by_status("waiting", "processing")
            if message.key and other_message.key == message.key
        ]
        return all(
            other_message.status == "waiting"
            and other_message.due_at <= self.node.now
            and color in (None, other_message.color)
            for other_message in [message, *same_key_messages]
        )

    @rule(
        keys_and_colors=st.lists(st.tuples(KEYS, COLORS), min_size=1, max_size=5),
        priority=st.sampled_from([4, 4, 7]),
        has_expiry=st.booleans(),
    )
    def put_messages(self, keys_and_colors, priority, has_expiry):
        bodies = [qmgr.Outgoing(b"", {"key": key, "headers": {"color": color}}) for key, color in keys_and_colors]
        ids = self.operator.put_many("Q", bodies, priority=priority, expiry=EXPIRY_SECONDS if has_expiry else None)
        for message_id, (key, color) in zip(ids, keys_and_colors, strict=True):
            self.messages[message_id] = ModelMessage(
                message_id, key, color, priority, self.node.now + (EXPIRY_SECONDS if has_expiry else 1e9)
            )

    @rule(
        count=st.sampled_from([1, 2, 100, 100]), max_successors=st.sampled_from([0, 2, 100]), color=st.none() | COLORS
    )
    def get_messages(self, count, max_successors, color=None):
        unkeyed_messages = [
            other_message
            for other_message in self.filter_by_status("waiting")
            if not other_message.key and other_message.due_at <= self.node.now and color in (None, other_message.color)
        ]
        selector = color and f"color = '{color}'"
        request = Get("Q", count, lease=LEASE_SECONDS, max_successors=max_successors, selector=selector)
        deliveries = self.consumer.decode_deliveries(self.consumer.call(request))
        assert len(deliveries) <= count
        runs = {}
        for delivery in deliveries:
            message = self.messages[delivery.id]
            message.run = runs.setdefault(message.key or message.id, [])
            message.run.append(message)
            message.is_run_ended = message.follows_redelivery = False
            assert message.status == "waiting" and message.due_at <= self.node.now
            assert color in (None, message.color)
            assert not self.find_blockers(message), "the message was delivered out of key order"
            assert delivery.attempt > 1 or not message.was_delivered
            assert delivery.received.delivery.alone == message.is_suspected
            assert len(deliveries) == 1 or not message.is_suspected
            assert not [
                other_message
                for other_message in unkeyed_messages
                if other_message.status == "waiting" and other_message.priority > message.priority
            ]
            message.status, message.delivery, message.owns_key = "processing", delivery, True
            message.lease_deadline = self.node.now + LEASE_SECONDS
        assert len(deliveries) - len(runs) <= max_successors
        for run in runs.values():
            for message in run if len(run) > 1 else ():
                assert message.delivery.attempt == 1 or message.was_delivered or self.has_crashed
                # A run owns its key as a whole, so a message that is released from it does not keep the key.
                message.owns_key = False
        if not deliveries:
            due_messages = [
                other_message
                for other_message in self.filter_by_status("waiting")
                if other_message.due_at <= self.node.now
            ]
            assert not [other_message for other_message in due_messages if self.is_deliverable(other_message, color)], (
                "a deliverable message was not delivered"
            )

    @rule(
        batch_sizes=st.lists(st.integers(1, 2), min_size=2, max_size=3),
        key=st.sampled_from("abc"),
        color=st.none() | COLORS,
    )
    def put_and_get_run(self, batch_sizes, key, color):
        for batch_size in batch_sizes:
            self.put_messages([(key, "red")] * batch_size, 4, has_expiry=False)
        self.get_messages(100, 2, color)

    @precondition(lambda self: self.filter_by_status("processing"))
    @rule(
        index=INDEXES,
        verdict=st.sampled_from(Verdict),
        delay=st.sampled_from([0, DELAY_SECONDS]),
        is_resent=st.booleans(),
    )
    def settle_message(self, index, verdict, delay, is_resent):
        message = self.select_message(index, "processing")
        if verdict is not Verdict.RELEASE:
            # A consumer sees only the first message of a run, and releases the rest after a failure.
            message = (message.list_predecessors() or [message])[0]
            verdict = Verdict.RELEASE if message.is_run_ended else verdict
        for _ in range(1 + is_resent):
            self.consumer.settle(message.delivery, verdict, delay=delay)
        statuses = {"ack": "removed", "fail": "error", "no_handler": "no_handler", "cancel": "cancelled"}
        self.end_lease(message, statuses.get(verdict, "waiting"))
        if verdict is Verdict.RELEASE:
            self.ended_deliveries.pop()
        else:
            message.was_delivered, message.is_suspected, message.is_retried = True, False, True
            message.is_suspicion_unstored, message.owns_key = False, verdict is Verdict.RETRY
            message.due_at = self.node.now + delay if verdict is Verdict.RETRY else 0
        self.expire_messages()

    @precondition(lambda self: self.ended_deliveries)
    @rule(index=INDEXES)
    def ack_ended_lease(self, index):
        delivery = self.ended_deliveries.pop(index % len(self.ended_deliveries))
        message = self.messages[delivery.id]
        try:
            self.consumer.ack(delivery)
        except qmgr.LeaseLost:
            assert message.status != "waiting"
        else:
            assert message.status in ("waiting", "removed")
            message.status = "removed"

    @rule()
    def advance_time(self):
        self.node.run_until_idle(STEP_SECONDS)
        self.lose_leases(
            [message for message in self.filter_by_status("processing") if message.lease_deadline <= self.node.now]
        )
        self.expire_messages()

    @precondition(lambda self: self.filter_by_status("processing"))
    @rule()
    def disconnect_consumer(self):
        self.node.broker.end_session(self.consumer.session)
        self.node.run_until_idle()
        self.consumer = self.node.create_client()
        self.lose_leases(self.filter_by_status("processing"))
        self.expire_messages()

    @rule()
    def crash_node(self):
        self.has_crashed = True
        self.node.restart()
        self.node.run_until_idle()
        self.consumer = self.node.create_client()
        for message in self.filter_by_status("processing"):
            message.was_delivered = True
            self.end_lease(message, "waiting")
        for message in self.filter_by_status("waiting"):
            # The store does not record which of several fresh messages with different priorities owned the key.
            message.owns_key &= message.is_retried
            message.is_suspected &= not message.is_suspicion_unstored
        self.expire_messages()

    @precondition(lambda self: self.filter_by_status("waiting", "processing", *FAILED_STATUSES))
    @rule(index=INDEXES, action=st.sampled_from(["retry", "retry", "cancel", "delete"]))
    def change_by_id(self, index, action):
        message = self.select_message(index, "waiting", "processing", *FAILED_STATUSES)
        change_result = self.operator.call(ChangeMessages(action, ids=[message.id]))
        assert change_result.too_late == (message.status == "processing")
        self.apply_change_to_model(message, action)

    @rule(action=st.sampled_from(["retry", "cancel", "delete"]))
    def change_whole_queue(self, action):
        change_result = self.operator.call(ChangeMessages(action, "Q"))
        assert change_result.too_late == len(self.filter_by_status("processing"))
        assert change_result.count == sum(
            self.apply_change_to_model(message, action)
            for message in self.filter_by_status("waiting", *FAILED_STATUSES)
        )

    def apply_change_to_model(self, message, action):
        if message.status == "processing" or (action, message.status) == ("cancel", "cancelled"):
            return False
        if action != "retry":
            message.status, message.owns_key = "removed" if action == "delete" else "cancelled", False
        elif message.status in FAILED_STATUSES:
            message.status, message.is_requeued, message.is_retried, message.expires_at = "waiting", True, False, 1e9
        elif message.due_at <= self.node.now:
            return False
        message.due_at, message.is_suspected, message.failure_count = 0, False, 0
        message.is_suspicion_unstored = False
        return True

    @invariant()
    def check_listing(self):
        listed_messages = self.operator.call(ListMessages("Q", limit=10_000)).messages
        statuses = [
            (
                other_message.id,
                "waiting" if other_message.status in ("new", "awaiting_processing") else other_message.status,
            )
            for other_message in listed_messages
        ]
        assert sorted(statuses) == sorted(
            (other_message.id, other_message.status)
            for other_message in self.messages.values()
            if other_message.status != "removed"
        )

    def drain_queue(self):
        """Consume every waiting message, which terminates only if no key remains locked."""
        while self.filter_by_status("processing"):
            self.settle_message(0, Verdict.ACK, 0, False)
        self.advance_time()
        self.advance_time()
        while self.filter_by_status("waiting"):
            self.get_messages(100, 100)
            while self.filter_by_status("processing"):
                self.settle_message(0, Verdict.ACK, 0, False)


@pytest.mark.parametrize("example_count", [25, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
def test_queue_matches_model(example_count, monkeypatch):
    # With this page size, even a short per-key wait queue is written to the store.
    monkeypatch.setattr("qmgr.queues.key_wait_queues.REFS_PER_PAGE", 1)
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck), "derandomize": True}
    run_state_machine_as_test(
        QueueStateMachine, settings=settings(max_examples=example_count, stateful_step_count=50, **options)
    )
