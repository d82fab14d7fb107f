"""Batches settlements without a timer. The client's acks and the worker's outcomes both use it."""

from collections.abc import Callable, Sequence

from qmgr.api.messaging import Settle, Settlement
from qmgr.client.connection import Connection
from qmgr.client.prepared import PreparedPut, PreparedRequest
from qmgr.errors import QmgrError


class SettlementBatcher:
    """Lets settlements accumulate only while an earlier `Settle` request is in flight.

    A single settlement is therefore sent without delay, and batches grow with the load. Callers hold the connection's
    lock, as do the callbacks.
    """

    def __init__(
        self,
        connection: Connection,
        send_accumulated: Callable[[], None],
        after_reply: Callable[[], None] | None = None,
    ) -> None:
        """`send_accumulated` passes the owner's unsent settlements to `send_settlements`.

        `after_reply` is called for each reply, after any next batch has been sent.
        """
        self._connection = connection
        self._send_accumulated = send_accumulated
        self._after_reply = after_reply
        self._in_flight_count = 0

    def send_if_idle(self) -> None:
        """Send the accumulated settlements now, unless a request is in flight. Its reply then sends them."""
        if not self._in_flight_count:
            self._send_accumulated()

    def send_settlements(
        self,
        settlements: list[Settlement],
        on_reply: Callable[[QmgrError | None], None],
        puts: Sequence[PreparedPut] = (),
    ) -> None:
        """Send `settlements` and `puts` in one request. `on_reply` is called with its error, or with None."""

        def handle_reply(error: QmgrError | None) -> None:
            on_reply(error)
            self._in_flight_count -= 1
            self.send_if_idle()
            if self._after_reply:
                self._after_reply()

        self._in_flight_count += 1
        request = Settle(settlements, [put.request for put in puts])
        self._connection.submit_with_callback(PreparedRequest(request, list(puts)), handle_reply)
