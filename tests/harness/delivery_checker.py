"""Checks delivery: each accepted message arrives once, in order and intact, and no rejected message arrives.

A message whose put had an unknown outcome may arrive at most once.
"""

from collections import defaultdict
from random import Random

import qmgr


class DeliveryChecker:
    def __init__(self):
        self.outcomes = {}
        self.ids = {}
        self.received = []
        self._bodies = {}
        self._streams = {}

    def create_body(self, stream="", size=0):
        """Return the body of a new message. Order is checked within a stream: one origin, queue and priority."""
        number = len(self._bodies)
        self._bodies[number] = b"%d:" % number + Random(number).randbytes(size)
        self._streams[number] = stream
        self.outcomes[number] = "unknown"
        return self._bodies[number]

    def record_outcome(self, body, outcome, message_id=None):
        number = self._parse_number(body)
        self.outcomes[number], self.ids[number] = outcome, message_id

    def put_messages(self, client, queue, count=1, size=0, **options):
        """Put `count` messages in one batch, and record the outcome."""
        bodies = [self.create_body((client.node, queue, options.get("priority")), size) for _ in range(count)]
        try:
            outcome, ids = "accepted", client.put_many(queue, bodies, **options)
        except qmgr.OutcomeUnknown as error:
            outcome, ids = "unknown", error.ids
        except qmgr.QmgrError:
            outcome, ids = "refused", [None] * count
        for body, message_id in zip(bodies, ids, strict=True):
            self.record_outcome(body, outcome, message_id)
        return outcome

    def record_received(self, messages):
        self.received += [(message.id, message.body) for message in messages]

    def find_missing(self):
        accepted_numbers = {number for number, outcome in self.outcomes.items() if outcome == "accepted"}
        return accepted_numbers - {self._parse_number(body) for _, body in self.received}

    def drain_queue(self, node, queue):
        """Consume until every accepted message has been received, and then until the queue is empty."""
        while messages := node.client.get(queue, 10_000, wait=40 if self.find_missing() else 0):
            node.client.ack(messages)
            self.record_received(messages)

    def assert_delivered(self):
        received_numbers, last_numbers = set(), defaultdict(lambda: -1)
        for message_id, body in self.received:
            number = self._parse_number(body)
            assert body == self._bodies[number], f"message {number} has a corrupt body"
            assert self.outcomes[number] != "refused", f"message {number} was rejected, but was delivered"
            assert self.ids.get(number) in (None, message_id), f"message {number} changed its id"
            assert number not in received_numbers, f"message {number} was delivered twice"
            assert number > last_numbers[self._streams[number]], f"message {number} was delivered out of order"
            received_numbers.add(number)
            last_numbers[self._streams[number]] = number
        missing_numbers = self.find_missing()
        assert not missing_numbers, (
            f"{len(missing_numbers)} accepted messages are lost; the first is {min(missing_numbers)}"
        )

    @staticmethod
    def _parse_number(body):
        return int(body[: body.index(b":")])
