"""The client operations over a node's local socket. Subclasses define only how to wait for a reply."""

from abc import abstractmethod
from typing import Any, BinaryIO, cast
from weakref import WeakSet

from qmgr.api.fields import Fields
from qmgr.api.messaging import Accepted, Get, GetAnswer, KeyConflict, Rejection
from qmgr.client.accumulator import MessageAccumulator, PendingPut
from qmgr.client.connection import Connection
from qmgr.client.future import Future
from qmgr.client.message import DecodedDelivery
from qmgr.client.operations import Operations
from qmgr.client.prepared import Body, PreparedRequest
from qmgr.client.subscription import Subscription, abandon_get
from qmgr.client.targets import Duration, TargetOptions, replace_expiry, to_seconds
from qmgr.errors import InUse, OutcomeUnknown


class SocketClient(Operations):
    """The base of the blocking and the async client."""

    #: Set by `perform_handshake`.
    accumulator: MessageAccumulator

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._subscriptions: WeakSet[Subscription] = WeakSet()

    @property
    def node(self) -> str:
        """The name of the node."""
        return self.connection.node

    @property
    def max_message_size(self) -> int:
        """The size in bytes of the largest body that the node accepts, as the node last reported it."""
        return self.accumulator.welcome.max_message_size

    @abstractmethod
    async def wait_for_reply(self, future: Future) -> None:
        """Return when `future` is done."""

    @abstractmethod
    async def wait_for_event(self, future: Future) -> None:
        """Return when `future`, which belongs to no request, is done. This does not read the socket."""

    async def perform_handshake(self, startup_timeout: float) -> None:
        """Connect, and check the node's name. The node has `startup_timeout` seconds to start."""
        try:
            future = self.connection.open(startup_timeout)
            await self.wait_for_reply(future)
            welcome = future.get_result()
            if welcome.node != self.node:
                raise InUse(f"The data directory of {self.node} is in use by node {welcome.node}.")
        except BaseException:
            self.connection.close()
            raise
        self.accumulator = MessageAccumulator(self.connection, welcome)

    async def send_request(self, prepared: PreparedRequest) -> Any:
        self.accumulator.send_all()
        future = self.connection.submit_request(prepared, awaited=True)
        try:
            await self.wait_for_reply(future)
        except BaseException:
            if isinstance(prepared.request, (Get, GetAnswer)):
                abandon_get(self.accumulator, future)
            raise
        return future.get_result()

    async def refresh_limits(self) -> None:
        future = self.accumulator.request_welcome()
        await self.wait_for_reply(future)
        future.get_result()

    async def flush(self) -> None:
        """Wait until the node has confirmed every `put_nowait`, `publish_nowait` and `Message.ack`.

        If any failed, it raises the most severe error. Further calls raise the errors of other kinds.
        """
        await self._wait_for_pending_requests()
        self.accumulator.raise_failure()

    async def resend(self, error: OutcomeUnknown) -> list[str]:
        """Repeat the puts or the transaction that raised `error`, and return the ids. No message is stored twice."""
        message_ids: list[str] = []
        failures: list[Rejection | KeyConflict] = []
        for prepared in cast(list[PreparedRequest], error.exchanges):
            try:
                put_reply = await self.send_request(prepared)
            except OutcomeUnknown:
                raise error from None
            message_ids += prepared.get_message_ids(put_reply)
            failures += (*put_reply.rejections, *put_reply.conflicts) if isinstance(put_reply, Accepted) else ()
        if failures:
            raise failures[0].to_error()
        return message_ids

    async def close(self) -> None:
        """Release prefetched messages, `flush`, and disconnect. The node redelivers messages that are not settled."""
        try:
            for subscription in list(self._subscriptions):
                subscription.close()
            for request, future in self.connection.list_pending_requests():
                if isinstance(request, (Get, GetAnswer)):
                    self.connection.cancel_request(future)
            # A cancelled get may still return messages. The second wait is for their release.
            await self._wait_for_pending_requests(include_gets=True)
            await self._wait_for_pending_requests()
        finally:
            self.connection.close()
        self.accumulator.raise_failure()

    def create_subscription(
        self, queue: str, prefetch: int, lease: Duration, idle: Duration | None, selector: str | None
    ) -> Subscription:
        """Return a subscription for `consume`, which has the same parameters. `close` closes it too."""
        subscription = Subscription(
            self.accumulator,
            queue,
            selector=selector,
            max_prefetch=prefetch,
            lease=to_seconds(lease),
            idle_timeout=None if idle is None else to_seconds(idle),
            wait_for_reply=self.wait_for_reply,
            wait_for_event=self.wait_for_event,
            decode_deliveries=self.decode_deliveries,
        )
        self._subscriptions.add(subscription)
        return subscription

    async def _wait_for_pending_requests(self, *, include_gets: bool = False) -> None:
        self.accumulator.send_all()
        for request, future in self.connection.list_pending_requests():
            if include_gets or not isinstance(request, (Get, GetAnswer)):
                await self.wait_for_reply(future)
        # Callbacks record failures while they hold the lock, so this waits for any that is still running.
        with self.connection.lock:
            pass

    async def _put_one(self, target_options: TargetOptions, body: Body | BinaryIO, fields: Fields) -> str:
        if type(body) is not bytes:
            return await super()._put_one(target_options, body, fields)
        if len(body) > self.accumulator.welcome.max_message_size:
            await self.refresh_limits()
        expiry = target_options.expiry
        options_without_expiry = target_options if expiry is None else replace_expiry(target_options, None)
        put = self.accumulator.add_message(options_without_expiry, expiry, body, fields, PendingPut, awaited=True)
        await self.wait_for_reply(put.batch.future)
        return put.batch.get_final_id(put.index)

    def _schedule_acks(self, delivery: DecodedDelivery) -> None:
        self.accumulator.schedule_acks(delivery)
