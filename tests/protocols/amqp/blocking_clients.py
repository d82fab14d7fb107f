"""A blocking client for each AMQP version, with the same methods, so that one test covers both.

A method returns once the node has confirmed it. It raises `RefusedError` for the node's error, and `OSError` if the
connection ends without one.
"""

import socket
import struct
from collections import deque
from contextlib import contextmanager, suppress
from itertools import count

import pika
from pika.adapters.utils.connection_workflow import AMQPConnectorException

from qmgr.codecs.amqp10_types import decode_value, encode_value
from qmgr.codecs.values import Described, Symbol, UByte, UInt

TIMEOUT = 60


class RefusedError(Exception):
    """The node refused an operation or closed the connection. `is_forbidden` if the token lacked a right."""

    def __init__(self, text, is_forbidden):
        super().__init__(text)
        self.is_forbidden = is_forbidden


@contextmanager
def _translate_pika_errors():
    try:
        yield
    except (pika.exceptions.ChannelClosedByBroker, pika.exceptions.ConnectionClosedByBroker) as error:
        raise RefusedError(error.reply_text, error.reply_code == 403) from None
    except (pika.exceptions.ProbableAuthenticationError, pika.exceptions.ProbableAccessDeniedError) as error:
        # Pika also raises these if the connection is lost during the handshake.
        raise (RefusedError(str(error), True) if "(403)" in str(error) else ConnectionError(repr(error))) from None
    except (pika.exceptions.NackError, pika.exceptions.UnroutableError) as error:
        raise RefusedError(repr(error), False) from None
    except (pika.exceptions.AMQPError, AMQPConnectorException) as error:
        raise ConnectionError(repr(error)) from None


class Amqp091Client:
    """With `is_transactional`, sends and acks take effect at `commit`."""

    @_translate_pika_errors()
    def __init__(self, login, *, is_transactional=False):
        self._connection = pika.BlockingConnection(pika.URLParameters(login.amqp_url + "?heartbeat=0"))
        self.channel = self._connection.channel()
        self._deliveries = {}
        if is_transactional:
            self.channel.tx_select()
        else:
            self.channel.confirm_delivery()

    @_translate_pika_errors()
    def send_message(self, queue, body):
        self.channel.basic_publish("", queue, body, mandatory=True)

    @_translate_pika_errors()
    def publish_message(self, topic, body, *, is_class=False):
        self.channel.basic_publish(*((topic, "") if is_class else ("amq.topic", topic)), body)

    @_translate_pika_errors()
    def open_consumer(self, queue):
        deliveries = self._deliveries[queue] = deque()
        self.channel.basic_consume(queue, lambda _, method, __, body: deliveries.append((method.delivery_tag, body)))

    @_translate_pika_errors()
    def subscribe(self, topic, *, is_class=False):
        queue = self.create_temporary_queue()
        self.channel.queue_bind(queue, *((topic, "") if is_class else ("amq.topic", topic)))

    @_translate_pika_errors()
    def create_temporary_queue(self):
        return self.channel.queue_declare("", exclusive=True).method.queue

    @_translate_pika_errors()
    def receive_message(self, queue):
        """Return the handle and the body of the next message of the consumer of `queue`."""
        while not self._deliveries[queue]:
            self._connection.process_data_events(TIMEOUT)
        return self._deliveries[queue].popleft()

    @_translate_pika_errors()
    def ack_message(self, handle):
        self.channel.basic_ack(handle)

    @_translate_pika_errors()
    def commit(self):
        self.channel.tx_commit()

    @_translate_pika_errors()
    def call_channel(self, method_name, *arguments):
        return getattr(self.channel, method_name)(*arguments)

    def close(self):
        with suppress(pika.exceptions.AMQPError):
            self._connection.close()


# The descriptors of AMQP 1.0.
OPEN, BEGIN, ATTACH, FLOW, TRANSFER, DISPOSITION, DETACH, END, CLOSE = range(0x10, 0x19)
ACCEPTED, REJECTED, SOURCE, TARGET = 0x24, 0x25, 0x28, 0x29
COORDINATOR, DECLARE, DISCHARGE, TRANSACTIONAL_STATE = 0x30, 0x31, 0x32, 0x34
SASL_INIT, SASL_OUTCOME, DATA, AMQP_VALUE = 0x41, 0x44, 0x75, 0x77
_WINDOW = UInt(1 << 30)


def _build_refused_error(error):
    condition, description = [*error.value, None][:2]
    return RefusedError(f"{condition}: {description}", condition == "amqp:unauthorized-access")


class Amqp10Client:
    """As `Amqp091Client`. Each message must fit in one frame."""

    def __init__(self, login, *, is_transactional=False):
        self._socket = socket.create_connection((login.host, login.port), TIMEOUT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")
        self._handles, self._delivery_ids = count(), count()
        #: The client's handle of each sender, the node's handle of each consumer, and the deliveries by the latter.
        self._senders, self._consumers, self._deliveries = {}, {}, {}
        self._transaction_id = None
        try:
            self._open_session(login)
            if is_transactional:
                self._coordinator = self._attach_link(False, None, Described(COORDINATOR, []))[0]
                self._declare_transaction()
        except BaseException:
            self.close()
            raise

    def send_message(self, queue, body):
        self._send_to_target(queue, "queue", body)

    def publish_message(self, topic, body, *, is_class=False):
        self._send_to_target(topic, "topic", body)

    def open_consumer(self, queue, capability="queue", distribution_mode=None):
        source = Described(SOURCE, [queue, *[None] * 5, distribution_mode, None, None, None, Symbol(capability)])
        handle, attach = self._attach_link(True, source, Described(TARGET, []))
        self._consumers[queue], self._deliveries[attach[1]] = attach[1], deque()
        self._send_frame(FLOW, [UInt(0), _WINDOW, UInt(0), _WINDOW, handle, UInt(0), _WINDOW])

    def open_browser(self, queue):
        self.open_consumer(queue, distribution_mode=Symbol("copy"))

    def subscribe(self, topic, *, is_class=False):
        self.open_consumer(topic, "topic")

    def create_temporary_queue(self):
        return self._attach_link(False, None, Described(TARGET, [None, None, None, None, True]))[1][6].value[0]

    def receive_message(self, queue):
        deliveries = self._deliveries[self._consumers[queue]]
        while not deliveries:
            self._read_until(TRANSFER)
        return deliveries.popleft()

    def ack_message(self, handle):
        state = Described(ACCEPTED, [])
        if self._transaction_id:
            state = Described(TRANSACTIONAL_STATE, [self._transaction_id, state])
        self._send_frame(DISPOSITION, [True, UInt(handle), None, True, state])

    def commit(self):
        self._transfer(self._coordinator, Described(AMQP_VALUE, Described(DISCHARGE, [self._transaction_id, False])))
        self._declare_transaction()

    def close(self):
        with suppress(OSError):
            self._send_frame(CLOSE, [])
            self._socket.shutdown(socket.SHUT_WR)
            self._reader.read()
        self._reader.close()
        self._socket.close()

    def _open_session(self, login):
        self._socket.sendall(b"AMQP\x03\x01\x00\x00")
        self._read_bytes(8)
        self._send_frame(SASL_INIT, [Symbol("PLAIN"), f"\0{login.user}\0{login.password}".encode()], frame_type=1)
        if self._read_until(SASL_OUTCOME)[0] != UByte(0):
            raise RefusedError("SASL authentication failed", True)
        self._socket.sendall(b"AMQP\x00\x01\x00\x00")
        self._read_bytes(8)
        self._send_frame(OPEN, [f"client {id(self)}"])
        self._send_frame(BEGIN, [None, UInt(0), _WINDOW, _WINDOW])
        self._read_until(BEGIN)

    def _declare_transaction(self):
        self._transaction_id = self._transfer(self._coordinator, Described(AMQP_VALUE, Described(DECLARE, []))).value[0]

    def _attach_link(self, is_receiver, source, target):
        handle = UInt(next(self._handles))
        source = source or Described(SOURCE, [])
        self._send_frame(
            ATTACH, [f"link {handle}", handle, is_receiver, None, None, source, target, None, None, UInt(0)]
        )
        attach = self._read_until(ATTACH)
        if attach[5 if is_receiver else 6] is None:
            self._read_until(DETACH)
        if not is_receiver:
            self._read_until(FLOW)
        return handle, attach

    def _send_to_target(self, address, capability, body):
        if (address, capability) not in self._senders:
            target = Described(TARGET, [address, *[None] * 5, Symbol(capability)])
            self._senders[address, capability] = self._attach_link(False, None, target)[0]
        state = self._transaction_id and Described(TRANSACTIONAL_STATE, [self._transaction_id])
        self._transfer(self._senders[address, capability], Described(DATA, body), state)

    def _transfer(self, handle, section, state=None):
        fields = [handle, UInt(next(self._delivery_ids)), b"tag", UInt(0), False, False, None, state]
        self._send_frame(TRANSFER, fields, encode_value(section))
        outcome = self._read_until(DISPOSITION)[4]
        if outcome.descriptor == TRANSACTIONAL_STATE:
            outcome = outcome.value[1]
        if outcome.descriptor == REJECTED:
            raise _build_refused_error(outcome.value[0])
        return outcome

    def _send_frame(self, descriptor, fields, payload=b"", frame_type=0):
        body = encode_value(Described(descriptor, fields)) + payload
        self._socket.sendall(struct.pack(">IBBH", 8 + len(body), 2, frame_type, 0) + body)

    def _read_bytes(self, size):
        data = self._reader.read(size)
        if len(data) < size:
            raise ConnectionError("the node closed the connection")
        return data

    def _read_until(self, descriptor):
        """Return the fields of the next frame with `descriptor`. Deliveries are collected, and errors are raised."""
        while True:
            body = self._read_bytes(int.from_bytes(self._read_bytes(4)) - 4)[4:]
            if not body:
                continue
            frame, offset = decode_value(body, 0)
            fields = [*frame.value, *[None] * 14]
            if frame.descriptor in (DETACH, END, CLOSE):
                raise _build_refused_error(fields[2 if frame.descriptor == DETACH else 0])
            while frame.descriptor == TRANSFER and offset < len(body):
                section, offset = decode_value(body, offset)
                if section.descriptor == DATA:
                    self._deliveries[fields[0]].append((fields[1], section.value))
            if frame.descriptor == descriptor:
                return fields


CLIENT_CLASSES = [Amqp091Client, Amqp10Client]
