"""The blocking client. It runs the async client's coroutines, which never suspend here because each wait blocks."""

from collections.abc import Callable, Coroutine, Iterator
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from qmgr.api.fields import Fields
from qmgr.api.limits import DEFAULT_LEASE
from qmgr.api.request import Request
from qmgr.client.accumulator import PendingPut
from qmgr.client.connection import Connection
from qmgr.client.discovery import DEFAULT_TIMEOUT, create_connection
from qmgr.client.future import Future
from qmgr.client.message import Message
from qmgr.client.nowait import MAX_UNCONFIRMED, NowaitPuts
from qmgr.client.prepared import Body
from qmgr.client.socket_client import SocketClient
from qmgr.client.subscription import DEFAULT_PREFETCH
from qmgr.client.targets import Duration, TargetTuple, to_seconds
from qmgr.client.transaction import Transaction

T = TypeVar("T")
A = ParamSpec("A")


def _run_to_completion(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a blocking operation was suspended")


def _make_blocking(
    operation: Callable[Concatenate[SocketClient, A], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", A], T]:
    @wraps(operation)
    def call_blocking(self: "Client", /, *args: A.args, **kwargs: A.kwargs) -> T:
        return _run_to_completion(operation(self._socket_client, *args, **kwargs))

    return call_blocking


class _BlockingSocketClient(SocketClient):
    async def wait_for_reply(self, future: Future) -> None:
        self.connection.wait_for_reply(future)

    async def wait_for_event(self, future: Future) -> None:
        future.wait_blocking()


class Pending(PendingPut):
    """The result of `put_nowait` or `publish_nowait`: a put that the node may not have confirmed yet."""

    def result(self) -> str:
        """Wait until the node has stored the message durably, and return its id. Raises the error if the put failed."""
        batch = self.batch
        if batch.ids:
            return batch.ids[self.index]
        batch.connection.wait_for_reply(batch.future)
        return batch.get_final_id(self.index)


class Client(NowaitPuts[Pending]):
    """A connection to a node. Threads may share one client, and `with` closes it.

    Except for the `_nowait` calls, a call that changes anything returns only when the node has synced the change to
    disk. The client reconnects by itself if the node restarts.
    """

    _pending_type = Pending

    def __init__(self, connection: Connection, wait: float) -> None:
        self._socket_client = _BlockingSocketClient(connection)
        _run_to_completion(self._socket_client.perform_handshake(wait))
        self.accumulator = self._socket_client.accumulator
        self.node = connection.node

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    put = _make_blocking(SocketClient.put)
    put_many = _make_blocking(SocketClient.put_many)
    publish = _make_blocking(SocketClient.publish)
    publish_many = _make_blocking(SocketClient.publish_many)
    register = _make_blocking(SocketClient.register)
    register_many = _make_blocking(SocketClient.register_many)
    send = _make_blocking(SocketClient.send)
    send_prepared = _make_blocking(SocketClient.send_prepared)
    request = _make_blocking(SocketClient.request)
    reply = _make_blocking(SocketClient.reply)
    get = _make_blocking(SocketClient.get)
    read_body = _make_blocking(SocketClient.read_body)
    decode_deliveries = _make_blocking(SocketClient.decode_deliveries)
    ack = _make_blocking(SocketClient.ack)
    retry = _make_blocking(SocketClient.retry)
    fail = _make_blocking(SocketClient.fail)
    settle = _make_blocking(SocketClient.settle)
    extend = _make_blocking(SocketClient.extend)
    trace = _make_blocking(SocketClient.trace)
    local_id = _make_blocking(SocketClient.local_id)
    map_id = _make_blocking(SocketClient.map_id)
    flush = _make_blocking(SocketClient.flush)
    resend = _make_blocking(SocketClient.resend)
    close = _make_blocking(SocketClient.close)

    def call(self, request: Request[T]) -> T:
        """Send any request of `qmgr.api`, such as `ListChannels`, and return its reply."""
        return _run_to_completion(self._socket_client.call(request))

    @property
    def max_message_size(self) -> int:
        """The size in bytes of the largest body that the node accepts, as the node last reported it."""
        return self._socket_client.max_message_size

    def transaction(self) -> Transaction:
        """Begin a transaction: puts, publishes and settlements that take effect together or not at all.

        Use it with `with`. Nothing is sent before the commit.
        """
        send_request = self._socket_client.send_request
        return Transaction(lambda transaction: _run_to_completion(transaction.send_commit(send_request)))

    def disconnect(self) -> None:
        """Close the connection without waiting. Unconfirmed puts then have an unknown outcome."""
        self._socket_client.connection.close()

    def consume(
        self,
        queue: str,
        *,
        prefetch: int = DEFAULT_PREFETCH,
        lease: Duration = DEFAULT_LEASE,
        idle: Duration | None = None,
        selector: str | None = None,
    ) -> Iterator[Message]:
        """Iterate over the messages of `queue` as they arrive, prefetching at most `prefetch`.

        Settle each message within `lease`. The iteration ends when no message has arrived for `idle`, or never if that
        is None. Leaving the loop releases the prefetched messages. A message with an ordering key is yielded only after
        the previous one with that key has been settled. With `selector`, only matching messages are yielded.
        """
        subscription = self._socket_client.create_subscription(queue, prefetch, lease, idle, selector)
        try:
            while _run_to_completion(subscription.fetch_messages()):
                yield from subscription.iter_buffered()
        finally:
            subscription.close()

    def _put_oversized(
        self, target_options: TargetTuple, expiry: Duration | None, body: Body, fields: Fields
    ) -> Pending:
        _run_to_completion(self._socket_client.refresh_limits())
        return self.accumulator.add_message(target_options, expiry, body, fields, Pending)

    def _limit_unconfirmed(self) -> None:
        for future in list(self.accumulator.in_flight_puts):
            if self.accumulator.unconfirmed_bytes <= MAX_UNCONFIRMED // 2:
                return
            self._socket_client.connection.wait_for_reply(future)


def connect(
    config: str | Path | None = None,
    node: str | None = None,
    *,
    token: str | None = None,
    ca_file: str | Path | None = None,
    timeout: Duration = DEFAULT_TIMEOUT,
    wait: Duration = 0,
) -> Client:
    """Connect to a node, and return a blocking client.

    For a node on this machine, `config` is the path of the network file and `node` the name of the node. They default
    to the environment variables QMGR_CONFIG and QMGR_NODE.

    For a node's `client_listen`, `config` is a URL with one address or several, such as "qmgrs://hq-a:5671,hq-b:5671".
    qmgr:// is plain TCP. `token` is the secret of a token, and `ca_file` has the CAs that TLS trusts in place of the
    system's. They default to QMGR_TOKEN and QMGR_CA_FILE. If `node` is given, no node of another name is used.

    `wait` is how long to wait for the node to start, after which `NodeNotRunning` is raised. `timeout` is how long a
    later call waits for a node that is down or does not respond.
    """
    return Client(create_connection(config, node, timeout, token, ca_file), to_seconds(wait))
