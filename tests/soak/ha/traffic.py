"""The streams of the soak: a channel in each direction with a Python client at HQ's end, and AMQP."""

import time
from contextlib import suppress
from itertools import cycle
from random import Random

import pika
from pika.adapters.utils.connection_workflow import AMQPConnectorException

import qmgr
from qmgr.codecs.metadata import DEDUPE_KEY_HEADER
from tests.harness.ha_faults import build_client_url, list_client_addresses
from tests.harness.waiting import wait_until
from tests.soak.traffic import Traffic

TOKEN_NAME = "soak"
AMQP_BATCH_SIZES = (1, 10, 100, 300)
AMQP_PREFETCH_COUNT = 500


def get_token_path(network):
    """Return the file from which the clients read their token. They start before it exists."""
    return network.directory / "token"


class OrderTraffic(Traffic):
    """From a client of SHOP1, over its channel, to a network client of HQ."""

    def __init__(self, network, *arguments):
        super().__init__(network.path, *arguments)
        self._network = network

    def _read_token(self):
        return wait_until(
            lambda: (path := get_token_path(self._network)).exists() and path.read_text(), "the token", self._timeout
        )

    def _connect(self, node):
        if node != "HQ":
            return super()._connect(node)
        url = build_client_url(self._network)
        return qmgr.connect(url, token=self._read_token(), timeout=self._timeout, wait=self._timeout)


class PriceTraffic(OrderTraffic):
    """From a network client of HQ, over the other channel, to a client of SHOP1."""

    origin, destination, queue = "HQ", "SHOP1", "PRICES"


class AmqpTraffic(OrderTraffic):
    """Between two AMQP 0-9-1 clients of HQ. The publisher repeats what is unconfirmed, with the same dedupe keys."""

    origin, destination, queue = "HQ", "HQ", "LOCAL"

    def assert_ids_match(self):
        """A publisher confirm has no id, so this only waits for the clients to exit."""
        for process in self._processes:
            process.join(self._timeout)
        assert [process.exitcode for process in self._processes] == [0, 0], "an AMQP client failed or has not exited"

    def _run_with_reconnects(self, use_channel):
        """Call `use_channel` with a channel to each instance in turn, until it returns."""
        token = self._read_token()
        for address in cycle(list_client_addresses(self._network)):
            parameters = pika.URLParameters(f"amqp://{TOKEN_NAME}:{token}@{address}/?heartbeat=0")
            with suppress(pika.exceptions.AMQPConnectionError, AMQPConnectorException):
                with pika.BlockingConnection(parameters) as connection:
                    use_channel(connection.channel())
                return
            time.sleep(0.02)

    def _produce(self):
        self._random = Random(self._seed)
        self._run_with_reconnects(self._publish_messages)

    def _publish_messages(self, channel):
        unconfirmed_tags, last_tag = set(), 0

        def record_confirm(frame):
            method = frame.method
            assert isinstance(method, pika.spec.Basic.Ack), f"a publish was rejected: {method}"
            covered_tags = [tag for tag in unconfirmed_tags if tag < method.delivery_tag] if method.multiple else []
            unconfirmed_tags.difference_update(covered_tags, [method.delivery_tag])

        # The blocking wrapper would wait for each confirm.
        pipelined_channel = channel._impl
        pipelined_channel.confirm_delivery(record_confirm, callback=lambda frame: None)
        while (start := self.produced_count.value) < self._message_count:
            end = min(start + self._random.choice(AMQP_BATCH_SIZES), self.produce_limit.value)
            for number in range(start, end):
                properties = pika.BasicProperties(headers={DEDUPE_KEY_HEADER: str(number)})
                pipelined_channel.basic_publish("", self.queue, self._build_body(number), properties)
                unconfirmed_tags.add(last_tag := last_tag + 1)
            channel.connection.process_data_events(0.002)
            while unconfirmed_tags:
                channel.connection.process_data_events(0.002)
            self.produced_count.value = end

    def _consume(self):
        #: The count that `consumed_count` reaches if the commit whose reply was lost has been applied.
        self._in_doubt_count = None
        self._run_with_reconnects(self._consume_messages)

    def _consume_messages(self, channel):
        """Acks are sent in transactions, so only a batch whose commit had no reply may or may not be redelivered."""
        deliveries = []
        channel.basic_qos(prefetch_count=AMQP_PREFETCH_COUNT)
        channel.tx_select()
        channel.basic_consume(self.queue, lambda _, method, __, body: deliveries.append((method.delivery_tag, body)))
        while self.consumed_count.value < self._message_count:
            channel.connection.process_data_events(0.1)
            if self._in_doubt_count is not None:
                self._resolve_commit(channel, deliveries)
            if not deliveries:
                continue
            start, batch = self.consumed_count.value, deliveries.copy()
            deliveries.clear()
            for expected_number, (_, body) in enumerate(batch, start):
                assert body == self._build_body(expected_number), (
                    f"{int.from_bytes(body[:8]):,} was delivered over AMQP; expected {expected_number:,}"
                )
            channel.basic_ack(batch[-1][0], multiple=True)
            self._in_doubt_count = start + len(batch)
            channel.tx_commit()
            self.consumed_count.value, self._in_doubt_count = self._in_doubt_count, None

    def _resolve_commit(self, channel, deliveries):
        """The commit was applied unless the queue still starts with its batch."""
        if not deliveries:
            if channel.queue_declare(self.queue, passive=True).method.message_count:
                return
            # This dispatches the deliveries that preceded the reply.
            channel.connection.process_data_events(0.5)
        if not deliveries or deliveries[0][1] != self._build_body(self.consumed_count.value):
            self.consumed_count.value = self._in_doubt_count
        self._in_doubt_count = None
