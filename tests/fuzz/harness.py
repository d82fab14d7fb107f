"""A hub node that holds a few messages, receives fuzzed input, and is then checked."""

import logging
import shutil
from contextlib import suppress
from random import Random

from msgspec.structs import replace

from qmgr.api import headers, ids, operating, segment
from qmgr.api.address import DEAD
from qmgr.api.messaging import Delivery, Get, Put, Settle, Settlement, Target, Verdict
from qmgr.broker.core import Broker
from qmgr.broker.log import LOGGER
from qmgr.broker.session import Call, Session
from qmgr.errors import Corrupt, QmgrError
from qmgr.maintenance.verify import verify_database
from qmgr.protocols.local.connection import ClientConnection
from qmgr.store.environment import Environment
from qmgr_channels import framing
from qmgr_channels.connection import PeerConnection
from tests.harness.brokers import create_broker
from tests.simulation import configs
from tests.simulation.clients import create_batch
from tests.simulation.clocks import EPOCH
from tests.simulation.simulation import create_temporary_directory

NODE = "H"
INBOX = configs.get_inbox_name(NODE)
#: The ids of the initial batches: one is queued for A, and one is in the inbox.
OUTGOING_BATCH_ID, INCOMING_BATCH_ID = ids.build_batch_id(1, 1), ids.build_batch_id(2, 2)


class RecordingTransport:
    """A transport that records the frames that it is sent."""

    remote = "the fuzzer"

    def __init__(self):
        self.frames = []
        self.closed = False

    def send(self, frames):
        self.frames += frames

    def close(self):
        self.closed = True

    def has_deferred_input(self):
        return False

    def get_rejection_reason(self, node):
        return None


class FuzzHarness(logging.Handler):
    """A context manager that runs a broker, and on exit checks that the node still works."""

    def __init__(self):
        super().__init__(logging.CRITICAL)
        self._now = 0.0
        self._internal_errors = []
        self._session = Session("the fuzzer")
        self._directory = create_temporary_directory()
        config = configs.create_config(configs.ConfigOptions("hop-behind-nat", history=20, max_bytes=1 << 20))
        nodes = config.nodes | {NODE: replace(config.nodes[NODE], data=self._directory)}
        self._config = replace(config, nodes=nodes)

    def emit(self, record):
        """Record a critical log record, which the broker emits for an internal error."""
        self._internal_errors.append(self.format(record))

    def __enter__(self):
        LOGGER.addHandler(self)
        self._open_broker()
        self.call(Put(Target("atA@A"), [create_batch(OUTGOING_BATCH_ID, [b"a", b"b", b"c"])]))
        self.call(Put(Target(INBOX), [create_batch(INCOMING_BATCH_ID, [b"d", b"e"])]))
        return self

    def __exit__(self, error_type, error, traceback):
        try:
            if error is None:
                self._check_node()
        finally:
            LOGGER.removeHandler(self)
            self.broker.store.close()
            shutil.rmtree(self._directory)

    def feed_from_peer(self, chunks):
        """Feed `chunks` to a new channel connection, and return its transport."""
        connection, transport = self.broker.channels.initiator.accept_connection(), RecordingTransport()
        connection.handle_connect(transport)
        return self._feed_chunks(connection, transport, chunks)

    def feed_from_client(self, chunks):
        """Feed `chunks` to a new client connection, and return its transport."""
        transport = RecordingTransport()
        return self._feed_chunks(ClientConnection(self.broker, transport, "the fuzzer"), transport, chunks)

    def call(self, request):
        """Handle `request`, and return its reply or its error."""
        replies = []
        self.broker.handle_request(request, Call(self._session, replies.append))
        self._run_until_idle()
        (reply,) = replies
        if not isinstance(reply, QmgrError):
            framing.encode_frame(reply)
        return reply

    def _open_broker(self):
        environment = Environment(lambda: self._now, lambda: EPOCH + self._now, Random(self._now), lambda path: 1 << 30)
        self.broker: Broker = create_broker(self._config, NODE, environment, lambda connection, peer, address: None)
        self.broker.apply_config(self._config)

    def _feed_chunks(self, endpoint: PeerConnection | ClientConnection, transport, chunks):
        for chunk in chunks:
            endpoint.receive_data(chunk)
            self._advance_time(0.01)
        self._advance_time(1)
        endpoint.handle_disconnect("the fuzzer has finished")
        return transport

    def _run_until_idle(self):
        assert any(self.broker.run_iteration() > self._now for _ in range(200)), (
            "the broker is still busy after 200 loop iterations"
        )

    def _advance_time(self, seconds):
        self._now += seconds
        self._run_until_idle()

    def _check_node(self):
        """Check that the accepted input breaks no later operator request, consumer, restart or retention pass."""
        self._verify_store()
        self.broker.store.close()
        self._open_broker()
        assert not isinstance(self.call(operating.GetStatus()), QmgrError)
        self.call(operating.ShowChannels("*"))
        self.call(operating.Trace(ids.format_message_id(OUTGOING_BATCH_ID, 0)))
        for queue in self.call(operating.ListQueues()):
            if not queue.depth:
                continue
            page = self.call(operating.ListMessages(queue.name))
            if not isinstance(page, QmgrError):
                for message in page.messages[:3]:
                    self.call(operating.Trace(message.id))
        self.call(operating.ChangeMessages("move", configs.SMALL, to=INBOX))
        for queue in (INBOX, DEAD):
            self._consume_queue(queue, Verdict.RETRY)
            self._consume_queue(queue, Verdict.ACK)
        self._advance_time(60)
        self._verify_store()
        assert not self._internal_errors, self._internal_errors[0]

    def _consume_queue(self, queue, verdict):
        deliveries: list[Delivery] = self.call(Get(queue, 100))
        for delivery in deliveries:
            with suppress(Corrupt):
                for packed_headers in segment.decode(delivery.segment, delivery.envelope.count).headers or ():
                    headers.decode(packed_headers)
        settlements = [
            Settlement(queue, delivery.lease, delivery.envelope.id, delivery.members, verdict)
            for delivery in deliveries
        ]
        self.call(Settle(settlements))

    def _verify_store(self):
        self.broker.write_checkpoint()
        findings = verify_database(self.broker.store.db).findings
        # Channels never decode a segment, so a peer's invalid segment is stored, and `verify` reports it.
        # So is content that does not match its envelope, but only in DEAD.
        unexpected_findings = [
            finding.text
            for finding in findings
            if "content cannot be decoded" not in finding.text
            and not (finding.queue == DEAD and "does not match its envelope" in finding.text)
        ]
        assert not unexpected_findings, unexpected_findings
