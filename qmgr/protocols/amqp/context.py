"""One connection's access to the broker, which its publishers, consumers and transactions share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from qmgr.api.request import Request
from qmgr.broker.core import Broker
from qmgr.broker.session import Call, Session
from qmgr.client.prepared import PreparedRequest
from qmgr.errors import QmgrError
from qmgr.server.client_registry import ConnectionRecord
from qmgr_channels.timers import Timer

R = TypeVar("R")


class ConnectionContext:
    """Sends the requests of one connection to the broker, as one broker session."""

    def __init__(self, broker: Broker, record: ConnectionRecord) -> None:
        self.broker = broker
        self.record = record
        self.identity = identity = record.identity
        self.session = Session(
            identity.session.principal, is_shared=True, token=identity.token, allows_routed_targets=True
        )
        self.is_closed = False
        #: The operations in progress that must complete before the connection's next one begins.
        self.blocking_count = 0

    def create_timer(self, callback: Callable[[], object]) -> Timer:
        """Return an unscheduled timer that does nothing once the connection is closed."""
        return Timer(self.broker.timers, lambda: self.is_closed or callback())

    def start_call(self, request: Request[R], on_result: Callable[[R | QmgrError], object]) -> Call:
        """Run the handler of `request`, and pass its reply or error to `on_result`, now or in a later iteration."""
        call = Call(self.session, cast(Callable[[object], None], on_result))
        self.broker.handle_request(request, call)
        return call

    def call_immediately(self, request: Request[R]) -> R:
        """Return the reply to `request`, whose handler never defers it, or raise its error."""
        results: list[R | QmgrError] = []
        self.start_call(request, results.append)
        (result,) = results
        if isinstance(result, QmgrError):
            raise result
        return result

    def start_blocking_call(self, prepared: PreparedRequest, on_result: Callable[[Any], object]) -> None:
        """Send the uploads of `prepared`, one in each iteration, and then its request. Later operations wait for it.

        `on_result` receives the reply or the error, unless the connection has closed meanwhile.
        """
        uploads = prepared.iter_uploads()

        def send_next_request() -> None:
            upload = next(uploads, None)
            if upload is None:
                self.start_call(prepared.request, complete_call)
            else:
                # The request reports an upload's failure.
                self.start_call(upload, lambda result: None)
                self.create_timer(send_next_request).schedule_after(0)

        def complete_call(result: object) -> None:
            self.blocking_count -= 1
            if not self.is_closed:
                on_result(result)

        self.blocking_count += 1
        send_next_request()
