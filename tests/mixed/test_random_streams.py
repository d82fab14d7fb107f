"""Checks seeded streams of puts, with random targets, expiries, keys, rejections and resends, against a model."""

import re
from collections import defaultdict
from dataclasses import dataclass
from random import Random

import pytest

import qmgr
from qmgr.api import ids
from qmgr.api.operating import ListMessages
from tests.mixed.network import TILLS, Producer

TILL_INBOXES = {till: f"{till}@SHOP{number}" for number, till in enumerate(TILLS)}
#: By queue name: its address, or None if it does not exist.
QUEUES = {
    "LOCAL": "LOCAL@HQ",
    "crm": "crm@HQ",
    "IN@SHOP0": "IN@SHOP0",
    "TO_SHOP0": "IN@SHOP0",
    "IN@SHOP1": "IN@SHOP1",
    "till0@SHOP0": "till0@SHOP0",
    "SMALL": "SMALL@HQ",
    "CLOSED": "CLOSED@HQ",
    "MISSING": None,
}
#: By class and source: the inbox of each routed system.
ROUTES = {
    ("price", "erp"): TILL_INBOXES,
    ("alert", "erp"): TILL_INBOXES,
    ("stock", "erp"): {"till0": "till0@SHOP0", "crm": "crm@HQ"},
    ("price", "crm"): {"till0": "till0@SHOP0", "scale": "scale@SHOP0"},
    ("unrouted", "erp"): {},
    ("missing", "erp"): {},
}
INBOXES = sorted({*filter(None, QUEUES.values()), *TILL_INBOXES.values(), "scale@SHOP0"})
EXPECTED_ERRORS = {"MISSING": qmgr.UnknownQueue, "missing": qmgr.UnknownClass, "CLOSED": qmgr.PutInhibited}
SHORT_EXPIRY = 5
#: Each body, header and dedupe key names the inboxes that may receive it.
MARKER = re.compile(rb"<for ([\w@ ]*)>")


@dataclass
class SentMessage:
    queue: str | None
    message_class: str | None
    source: str | None
    recipient: tuple[str, ...] | None
    inboxes: list[str]
    body: bytes
    options: dict
    pending_put: object = None
    #: The message ID, or None if the message was rejected or was a duplicate.
    id: str | None = None

    @property
    def priority(self):
        default_priority = 8 if self.message_class == "alert" else 4
        return default_priority if self.options["priority"] is None else self.options["priority"]

    @property
    def scope(self):
        return QUEUES.get(self.queue), self.message_class, self.source, self.recipient

    def send(self, producer):
        if self.queue:
            self.pending_put = producer.put_nowait(self.queue, self.body, **self.options)
        else:
            self.pending_put = producer.publish_nowait(
                self.message_class, self.body, source=self.source, recipient=self.recipient, **self.options
            )


def generate_message(rng, number, publish_fraction):
    queue = message_class = source = recipient = None
    if rng.random() < publish_fraction:
        message_class, source = rng.choice(list(ROUTES))
        if rng.random() < 0.3:
            recipient = tuple(rng.sample(TILLS, rng.randint(1, 2)))
        routed_inboxes = ROUTES[message_class, source]
        inboxes = sorted(inbox for system, inbox in routed_inboxes.items() if recipient is None or system in recipient)
    else:
        queue = rng.choice(list(QUEUES))
        inboxes = [QUEUES[queue]] if QUEUES[queue] else []
    marker = f"<for {' '.join(inboxes)}>"
    options = {
        "priority": rng.choice([None, None, 4, 8]),
        "expiry": rng.choice([None, SHORT_EXPIRY, rng.randint(1000, 9000)]),
        "dedupe_key": rng.choice([None, f"{marker} {rng.randrange(6)}", f"{marker} unique {number}"]),
        "headers": {"number": number, "marker": marker},
    }
    # A large body for several inboxes makes the node split the batch into runs.
    padding = bytes(60_000 if rng.random() < 0.02 else rng.choice([0, 0, 0, 1]))
    return SentMessage(queue, message_class, source, recipient, inboxes, marker.encode() + padding, options)


def send_messages(rng, node, messages):
    """Put `messages`. Replies arrive at random times, and some are lost, so that the put is resent."""
    producer, reply_probability = Producer(node), rng.choice([0.005, 0.03, 0.2])
    for message in [*messages, None]:
        if message:
            message.send(producer)
        while producer.unsent_puts and (message is None or rng.random() < reply_probability):
            reply = producer.call_node()
            if rng.random() < 0.3:
                if rng.random() < 0.2:
                    node.restart()
                assert repr(producer.call_node()) == repr(reply)
            producer.complete_put(reply)


def check_results(messages):
    """Check the result of each put, and return the messages that were stored."""
    groups = defaultdict(list)
    for number, message in enumerate(messages):
        batch, index = message.pending_put.batch, message.pending_put.index
        expected_error = EXPECTED_ERRORS.get(message.queue or message.message_class)
        try:
            result = batch.get_final_id(index)
        except qmgr.DedupeConflict as error:
            result = error
        except qmgr.QmgrError as error:
            assert type(error) is (qmgr.QueueFull if message.queue == "SMALL" else expected_error)
            continue
        assert expected_error is None
        if result == ids.format_message_id(batch.id_and_count[0], index):
            message.id = result
        groups[message.scope, message.options["dedupe_key"] or number].append((message, result))
    for group in groups.values():
        (original_message,) = [message for message, _ in group if message.id]
        for message, result in group:
            assert (
                result == original_message.id
                if message.body == original_message.body
                else result.original_id == original_message.id
            )
    return [message for message in messages if message.id]


def describe_sent_message(message):
    return message.id, message.message_class, message.source, message.options["dedupe_key"], message.priority


def describe_received_message(message):
    return message.id, message.message_class, message.source, message.dedupe_key, message.priority


def check_traces(node, messages):
    for message in messages:
        message_id = ids.format_message_id(message.pending_put.batch.id_and_count[0], message.pending_put.index)
        is_for_node = node.name == "HQ" or any(inbox.endswith(f"@{node.name}") for inbox in message.inboxes)
        if message.id and is_for_node:
            (trace,) = node.api.trace(message_id)
            assert (trace.message_class, trace.source) == (message.message_class, message.source)
            assert trace.dedupe_key == message.options["dedupe_key"]
            assert node.name != "HQ" or len(trace.copies) == len(message.inboxes)
        elif not is_for_node or (message.queue or message.message_class) in EXPECTED_ERRORS:
            with pytest.raises(qmgr.NotFound):
                node.api.trace(message_id)


def select_expected_messages(stored_messages, inbox):
    return sorted(
        (message for message in stored_messages if inbox in message.inboxes), key=lambda message: -message.priority
    )


def check_listing(node, queue, expected):
    listed_messages = node.api.call(ListMessages(queue, limit=10_000)).messages
    assert list(map(describe_received_message, listed_messages)) == list(map(describe_sent_message, expected))
    expiries = [
        info.expires_at and round((info.expires_at - info.stored_at).total_seconds()) for info in listed_messages
    ]
    assert expiries == [message.options["expiry"] for message in expected]
    prices = node.api.call(ListMessages(queue, message_class="price", limit=10_000)).messages
    assert [info.id for info in prices] == [message.id for message in expected if message.message_class == "price"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_each_inbox_receives_only_its_own_messages_in_order(fleet, seed):
    rng = Random(seed)
    publish_fraction = rng.choice([0.1, 0.6, 0.95])
    messages = [generate_message(rng, number, publish_fraction) for number in range(400)]
    send_messages(rng, fleet.hq, messages)
    stored_messages = check_results(messages)
    assert len({message.pending_put.batch for message in messages}) < len(messages) / 2
    assert sum(message.queue == "SMALL" for message in stored_messages) <= 5

    for name, transfers in fleet.send_to_shops().items():
        assert all(f"@{name}".encode() in inboxes for inboxes in MARKER.findall(fleet.nodes[name].read_store_files()))
        for transfer in transfers:
            classes_and_sources = {(part.message_class, part.source) for part in transfer.header.envelope.list_parts()}
            inbox = f"{transfer.subqueue_key.queue}@{name}"
            assert classes_and_sources <= {
                (message.message_class, message.source) for message in messages if inbox in message.inboxes
            }
    for node in fleet.nodes.values():
        check_traces(node, messages)
    for inbox in INBOXES:
        queue, name = inbox.split("@")
        check_listing(fleet.nodes[name], queue, select_expected_messages(stored_messages, inbox))

    for node in fleet.nodes.values():
        node.run_until_idle(SHORT_EXPIRY + 1)
        node.assert_store_valid()
    unexpired_messages = [message for message in stored_messages if message.options["expiry"] != SHORT_EXPIRY]
    for inbox in INBOXES:
        queue, name = inbox.split("@")
        received_messages, expected = (
            fleet.nodes[name].consume_all(queue),
            select_expected_messages(unexpired_messages, inbox),
        )
        assert list(map(describe_received_message, received_messages)) == list(map(describe_sent_message, expected))
        assert [(message.body, message.headers) for message in received_messages] == [
            (message.body, message.options["headers"]) for message in expected
        ]
        for delivery in {
            message.received.delivery.lease: message.received.delivery for message in received_messages
        }.values():
            assert all(inbox.encode() in inboxes.split() for inboxes in MARKER.findall(delivery.segment))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_destination_drops_known_keys_in_each_scope_after_origin_is_reinstalled(fleet, seed):
    rng = Random(seed)
    messages = [generate_message(rng, number, 0.7) for number in range(400)]
    for message in messages:
        message.options["expiry"] = None
        message.options["dedupe_key"] = f"key {rng.randrange(20)}"
        message.body = b"the same in every scope"
    first_half = messages[:200]
    send_messages(rng, fleet.hq, first_half)
    known_keys = {(message.scope, message.options["dedupe_key"]) for message in check_results(first_half)}
    fleet.send_to_shops()
    remote_inboxes = [inbox.split("@") for inbox in INBOXES if not inbox.endswith("@HQ")]
    for queue, name in remote_inboxes:
        fleet.nodes[name].consume_all(queue)

    fleet.hq.reinstall()
    send_messages(rng, fleet.hq, messages[200:])
    stored_messages = check_results(messages[200:])
    new_messages = [
        message for message in stored_messages if (message.scope, message.options["dedupe_key"]) not in known_keys
    ]
    assert 0 < len(new_messages) < len(stored_messages)
    fleet.send_to_shops()
    for queue, name in remote_inboxes:
        expected = select_expected_messages(new_messages, f"{queue}@{name}")
        assert list(map(describe_received_message, fleet.nodes[name].consume_all(queue))) == list(
            map(describe_sent_message, expected)
        )
