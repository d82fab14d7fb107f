"""Producers, consumers and operators. They use the local socket's frames, and report replies to the checker."""

import math
from functools import cache, partial
from itertools import count

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from qmgr import errors
from qmgr.api import ids, segment
from qmgr.api.limits import MAX_BATCHED, MAX_LABEL
from qmgr.api.messaging import (
    Accepted,
    Batch,
    Delivery,
    Get,
    Put,
    Settle,
    Settlement,
    Target,
    TargetPart,
    Transaction,
    Upload,
    Verdict,
)
from qmgr.api.request import NO_REPLY, ReplyFrame, Request, get_reply_type
from qmgr.protocols.local.connection import ClientConnection
from qmgr_channels import bitmap, framing
from tests.simulation.clocks import EPOCH
from tests.simulation.configs import SMALL
from tests.simulation.delivery_checker import MessageOptions, SentBatch
from tests.simulation.machine import Machine
from tests.simulation.scheduler import Violation

_REPLY_DECODER = msgspec.msgpack.Decoder(ReplyFrame)
#: The errors that an injected fault may cause. Any other error is a violation.
EXPECTED_ERROR_CODES = {error_type.code for error_type in (errors.NoSpace, errors.LeaseLost, errors.NotFound)}


class ErrorReply(str):
    """The text of an error reply whose code is in `EXPECTED_ERROR_CODES`."""


@cache
def _get_reply_decoder(request_type):
    return msgspec.msgpack.Decoder(get_reply_type(request_type))


def encode_request(number, request: Request):
    return bytes(framing.encode_frame((number, type(request).__name__, request)))


def create_batch(batch_id, bodies, dedupe_keys=None, ttls=None, **columns) -> Batch:
    """Return a `Batch` of `bodies`, encoded and with its checksum. `columns` are further fields of its segment."""
    if len(bodies[0]) > MAX_BATCHED:
        content = [segment.Segment([b""], dedupe_keys=dedupe_keys, **columns).encode(), *bodies]
    else:
        content = [segment.Segment(bodies, dedupe_keys=dedupe_keys, ttls=ttls, **columns).encode()]
    checksum = xxh3_64_digest(b"".join(content))
    return Batch(batch_id, len(bodies), checksum, len(content[0]), list(map(memoryview, content)), dedupe_keys)


def create_put(batch_id, targets: list[Target], bodies, dedupe_keys=None, **columns) -> Put:
    """Return a `Put` of one batch, with a target for each of `bodies`. It is mixed if the targets differ."""
    if len(set(targets)) == 1:
        return Put(targets[0], [create_batch(batch_id, bodies, dedupe_keys, **columns)])
    ttls = None
    if len({target.expiry for target in targets}) > 1:
        ttls = [target.expiry and round(target.expiry * 1000) for target in targets]
        targets = [replace(target, expiry=None) for target in targets]
    masks = dict.fromkeys(targets, 0)
    for index, target in enumerate(targets):
        masks[target] |= 1 << index
    parts = [TargetPart(target, bitmap.pack(mask)) for target, mask in masks.items()]
    return Put(None, [create_batch(batch_id, bodies, dedupe_keys, ttls, **columns)], parts=parts)


def _create_put_of(batch_id, sent_batch: SentBatch) -> Put:
    """Return a `Put` of the messages of `sent_batch` under `batch_id`."""
    options, columns = sent_batch.options, {}
    if any(message.is_scheduled for message in options):
        columns["delays"] = [message.delay and math.ceil(message.delay * 1000) for message in options]
        columns["delivery_times"] = [
            message.deliver_at and math.ceil((EPOCH + message.deliver_at) * 1000) for message in options
        ]
    targets = [message.target for message in options]
    return create_put(batch_id, targets, sent_batch.bodies, sent_batch.dedupe_keys, **columns)


class _Transport:
    """The broker's side of one connection of `client`."""

    def __init__(self, client):
        #: None once the client has abandoned the connection.
        self.client = client

    def send(self, frames):
        if self.client:
            self.client.receive_replies(frames)

    def close(self):
        pass


class Client:
    """A client connection. After a node's restart it resends the pending requests that the real client would."""

    def __init__(self, simulation, machine: Machine):
        self.simulation = simulation
        self.scheduler = simulation.scheduler
        self.machine = machine
        self.connection: ClientConnection | None = None
        self._transport = _Transport(None)
        self._request_numbers = count(1)
        self._pending_requests = {}
        machine.clients.append(self)

    def connect(self):
        self._transport.client = None
        self._transport = _Transport(self)
        self.connection = ClientConnection(self.machine.broker, self._transport, "simulation")
        pending_requests, self._pending_requests = self._pending_requests, {}
        for request, on_reply, uploads in pending_requests.values():
            if request.resend and not isinstance(request, Get):
                self.send_request(request, on_reply, uploads)

    def move_to(self, machine: Machine):
        """Close the connection, and connect to `machine`, which is another instance of the node."""
        if self.machine.broker:
            self.machine.submit_input(self.connection.handle_disconnect, "")
        self.machine.clients.remove(self)
        self.machine = machine
        machine.clients.append(self)
        self.connect()

    def send_request(self, request: Request, on_reply=lambda reply: None, uploads=()):
        """Send `request`, preceded by `uploads`.

        `on_reply` runs inside the broker's loop iteration, so it must not call the broker.
        """
        self._pending_requests[number := next(self._request_numbers)] = request, on_reply, uploads
        if self.machine.broker:
            data = b"".join(encode_request(NO_REPLY, upload) for upload in uploads) + encode_request(number, request)
            self.machine.submit_input(self.connection.receive_data, data)

    def call(self, request: Request):
        """Send `request`, run the simulation until the reply arrives, and return the reply."""
        replies = []
        self.send_request(request, replies.append)
        self.simulation.run_until(lambda: replies, f"a reply to {request}", step=0.002)
        return replies[0]

    def receive_replies(self, frames):
        for frame in frames:
            reply = _REPLY_DECODER.decode(bytes(frame[4:]))
            request, on_reply, _ = self._pending_requests.pop(reply.number)
            if reply.error is None:
                on_reply(_get_reply_decoder(type(request)).decode(reply.result))
            elif reply.error in EXPECTED_ERROR_CODES:
                on_reply(ErrorReply(msgspec.msgpack.decode(reply.result)))
            else:
                raise Violation(f"{type(request).__name__} failed: {msgspec.msgpack.decode(reply.result)}")

    def send_transaction(self, settlements, batch_options: list[list[MessageOptions]], on_reply=lambda reply: None):
        """Commit `settlements` with a batch for each of `batch_options`. The checker expects all of them or none."""
        machine, checker = self.machine, self.simulation.checker
        sent_batches = [
            checker.record_put(machine.name, self._create_batch_id(), options, self._create_bodies([30] * len(options)))
            for options in batch_options
        ]

        def record_reply(reply):
            for sent_batch in sent_batches:
                checker.record_put_reply(machine, sent_batch, accepted=not isinstance(reply, ErrorReply))
            on_reply(reply)

        puts = [_create_put_of(sent_batch.id, sent_batch) for sent_batch in sent_batches]
        self.send_request(Transaction(settlements, puts, self._create_batch_id()), record_reply)

    def _create_bodies(self, sizes):
        return [(self.scheduler.random.randbytes(min(size, 5000)) * (size // 5000 + 1))[:size] for size in sizes]

    def _create_batch_id(self):
        return ids.build_batch_id(int(self.scheduler.now * 1000), self.scheduler.random.getrandbits(58))


def _get_rejected_mask(accepted: Accepted):
    for rejection in accepted.rejections:
        if rejection.code not in EXPECTED_ERROR_CODES:
            raise Violation(f"a part of a Put failed: {rejection.text}")
    return sum(bitmap.unpack(rejection.packed_mask) for rejection in accepted.rejections)


class Producer(Client):
    def put(self, options: list[MessageOptions], sizes, *, upload=False, with_dedupe_keys=False):
        """Put one batch with a random body for each of `options` and `sizes`, and return the checker's record of it."""
        machine, checker, bodies = self.machine, self.simulation.checker, self._create_bodies(sizes)
        sent_batch, uploads = checker.record_put(machine.name, self._create_batch_id(), options, bodies), []
        if with_dedupe_keys:
            sent_batch.dedupe_keys = [
                f"{sent_batch.number}.{index}".ljust(MAX_LABEL, "k") for index in range(len(bodies))
            ]
        request = _create_put_of(sent_batch.id, sent_batch)
        (batch,) = request.batches
        if upload:
            uploads, batch.content = [Upload(batch.id, 0, memoryview(b"".join(batch.content)))], []

        def record_reply(reply):
            if isinstance(reply, ErrorReply):
                checker.record_put_reply(machine, sent_batch, accepted=False)
            else:
                checker.record_put_reply(machine, sent_batch, accepted=True, rejected_mask=_get_rejected_mask(reply))

        self.send_request(request, record_reply, uploads)
        return sent_batch

    def repeat_put(self, sent_batch: SentBatch):
        """Put the same dedupe keys and bodies under a new id, as an application does after losing its state."""
        batch_id, checker = self._create_batch_id(), self.simulation.checker
        checker.record_repeat(sent_batch, batch_id)

        def record_reply(reply):
            if not isinstance(reply, ErrorReply) and not _get_rejected_mask(reply):
                checker.record_accepted_repeat(self.machine, sent_batch, len(reply.duplicates))

        self.send_request(_create_put_of(batch_id, sent_batch), record_reply)


class Consumer(Client):
    """Gets messages from `queue` and settles them after a random delay."""

    def __init__(self, simulation, machine: Machine, queue):
        super().__init__(simulation, machine)
        self.queue = queue
        self.paused = False
        #: The probability that it retries or releases a delivery, or crashes while it handles one.
        self.fault_probability = 0.0
        #: The number of further settlements that it commits in a transaction, together with a put.
        self.transaction_count = 0
        self._is_idle = True

    def connect(self):
        super().connect()
        self._is_idle = True
        if not self._pending_requests:
            self.resume(self.paused)

    def resume(self, paused=False):
        self.paused = paused
        if self._is_idle and not paused and self.machine.broker and not self._pending_requests:
            self._is_idle = False
            max_count = self.scheduler.random.choice((2, 50, 50))
            # This selector matches every message, and leaves the rest of the backlog as passed messages.
            selector = "JMSPriority >= 0" if max_count == 2 else None
            self.send_request(
                Get(self.queue, max_count, wait=1e6, lease=5.0, selector=selector),
                self._receive_deliveries,
            )

    def _call_later_if_connected(self, delay, action, *arguments):
        """Schedule `action`, which is skipped if the connection has been lost by then."""
        connection = self.connection
        self.scheduler.call_later(
            delay, lambda: self.connection is connection and self.machine.broker and action(*arguments)
        )

    def _receive_deliveries(self, deliveries: list[Delivery]):
        for delivery in deliveries:
            self.simulation.checker.record_delivery(self.machine, delivery)
        self._call_later_if_connected(self.scheduler.random.expovariate(30), self._settle_deliveries, deliveries)

    def _settle_deliveries(self, deliveries: list[Delivery]):
        random, is_faulty = self.scheduler.random, self.scheduler.draw_boolean(self.fault_probability)
        should_crash, settlements, acked_messages = is_faulty and self.scheduler.draw_boolean(0.6), [], []
        for delivery in deliveries:
            mask = bitmap.unpack(delivery.members) & (random.getrandbits(64) if should_crash else -1)
            verdict = random.choice((Verdict.ACK, Verdict.RETRY, Verdict.RELEASE)) if is_faulty else Verdict.ACK
            if mask:
                batch_id = delivery.envelope.id
                settlements.append(Settlement(self.queue, delivery.lease, batch_id, bitmap.pack(mask), verdict))
                original_id = self.simulation.checker.get_original(batch_id).id
                acked_messages += [(original_id, index) for index in bitmap.to_indexes(mask) if verdict is Verdict.ACK]
        new_acks = set(acked_messages) - self.machine.committed.acked_messages
        self.machine.committed.acked_messages.update(acked_messages)
        record_settlement = partial(self._record_settlement, acked_messages=acked_messages, should_crash=should_crash)
        if not self.transaction_count or not settlements:
            self.send_request(Settle(settlements), record_settlement)
            return

        def record_transaction(reply):
            if isinstance(reply, ErrorReply) and not self.simulation.checker.has_lost_state:
                # None of its acks was applied, so those messages must be delivered again.
                self.machine.committed.acked_messages -= new_acks
            record_settlement(reply)

        self.transaction_count -= 1
        destination = random.choice([name for name in self.simulation.machines if name != self.machine.name])
        # Order is checked for each priority, and holds only among the puts of one connection.
        options = self.simulation.create_put_options(destination, priority=2 + (self.queue == SMALL))
        self.send_transaction(settlements, [[options]], record_transaction)

    def _record_settlement(self, reply, acked_messages, should_crash):
        if not isinstance(reply, ErrorReply):
            self.machine.committed.acked_messages.update(acked_messages)
            self.machine.committed.ack_times.update(dict.fromkeys(acked_messages, self.scheduler.now))
        self._call_later_if_connected(0, self._crash if should_crash else self._request_next_deliveries)

    def _request_next_deliveries(self):
        self._is_idle = True
        self.resume(self.paused)

    def _crash(self):
        self.scheduler.log_event("the consumer of", self.queue, "on", self.machine.label, "crashes")
        self.machine.submit_input(self.connection.handle_disconnect, "")
        self.connect()
