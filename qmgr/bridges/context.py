"""The state that a bridge's threads share: its assignment, its connection to the node, and its status reports."""

import threading
from pathlib import Path
from typing import BinaryIO, Final, Generic

import msgspec

from qmgr.bridges.assignment import Assignment, E_co
from qmgr.bridges.report import BridgeReport
from qmgr.client.local_connection import LocalConnection
from qmgr.client.prepared import PreparedRequest
from qmgr.client.sync import Client

NODE_TIMEOUT: Final = 60.0
#: Seconds before a bridge retries an operation that the node or the other system has rejected.
RETRY_DELAY: Final = 1.0
MAX_REASON_LENGTH: Final = 1000


class BridgeContext(Generic[E_co]):
    """One per bridge process. It writes status reports to `report_stream`, which the supervisor reads."""

    def __init__(self, assignment: Assignment[E_co], report_stream: BinaryIO) -> None:
        self.assignment = assignment
        #: Once it is set, the bridge must settle its messages and return.
        self.stopping = threading.Event()
        self._report_stream = report_stream
        self._report_lock = threading.Lock()
        self._has_failed = False
        self._connection = LocalConnection(Path(assignment.data_directory), assignment.node, NODE_TIMEOUT)

    def connect_to_node(self) -> Client:
        """Return a client of the bridge's node."""
        return Client(self._connection, NODE_TIMEOUT)

    def send_exchange(self, exchange: PreparedRequest) -> object:
        """Send a request that contains puts, after `connect_to_node`. Returns the node's reply, or raises its error."""
        future = self._connection.submit_request(exchange, awaited=True)
        self._connection.wait_for_reply(future)
        return future.get_result()

    def send_report(self, report: BridgeReport) -> None:
        """Report the bridge's state, from any thread. A running bridge must report every few seconds."""
        reason = escape_surrogates(report.reason[:MAX_REASON_LENGTH])
        line = msgspec.json.encode(msgspec.structs.replace(report, reason=reason))
        with self._report_lock:
            if self._has_failed:
                return
            try:
                self._report_stream.write(line + b"\n")
                self._report_stream.flush()
            except BrokenPipeError:
                # The daemon has exited, and this process ignores SIGPIPE.
                self.stopping.set()

    def report_failure(self, reason: str) -> None:
        """Send a final report with `reason`. After the process exits, the supervisor restarts it with backoff."""
        self.send_report(BridgeReport("retrying", reason))
        self._has_failed = True


def format_error(error: Exception) -> str:
    """Return the type and text of `error`, truncated to 500 characters and encodable as UTF-8."""
    return escape_surrogates(f"{type(error).__name__}: {error}"[:500])


def escape_surrogates(text: str) -> str:
    """Return `text` with the code points that UTF-8 cannot encode replaced by escapes."""
    return text.encode(errors="backslashreplace").decode()
