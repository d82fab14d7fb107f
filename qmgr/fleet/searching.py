"""Searches the queues and history of every node, from the manager.

Nodes are searched in the order of their names, the manager first, and up to `MAX_CONCURRENT_NODES` in one request. The
cursor has all the state of a search.
"""

import base64
from functools import partial
from typing import Annotated, Final

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from qmgr.api.fleet import decode_remote_reply, encode_remote_request
from qmgr.api.search import SearchFleet, SearchMessages, SearchPage, UnsearchedNode
from qmgr.broker.core import Broker
from qmgr.broker.session import Call
from qmgr.errors import BadRequest, QmgrError, UnknownQueue, Unreachable
from qmgr.fleet.commands import CommandDispatcher, PendingCommand
from qmgr.fleet.config_publisher import is_manager
from qmgr_channels.envelope import Name, Natural
from qmgr_channels.timers import Timer

MAX_CONCURRENT_NODES: Final = 32
#: The limits on the matches, and on the bytes of their bodies, that one request asks of all its nodes together.
_MAX_PAGE_MESSAGES: Final = 3200
_MAX_PAGE_BODY_BYTES: Final = 16 << 20
#: The limits on a node's reply, within which the sums and the cursor of a page can be encoded.
_MAX_NODE_COUNTER: Final = 1 << 48
_MAX_NODE_CURSOR_LENGTH: Final = 32
#: The seconds between checks for a node whose channel has failed since it was queried.
_REACHABILITY_INTERVAL: Final = 0.25


class _FleetCursor(msgspec.Struct, array_like=True):
    #: By node that has more to search: its own cursor.
    cursors: Annotated[dict[Name, Name], Meta(max_length=MAX_CONCURRENT_NODES)]
    #: The last managed node that has been queried, or "".
    last_node: Name = ""
    total: Natural = 0


class DistributedSearch:
    """Replies to `call` with one page, once every node that it has queried has replied or timed out."""

    def __init__(self, broker: Broker, dispatcher: CommandDispatcher, request: SearchFleet, call: Call) -> None:
        """Raises `BadRequest` if `request` has an invalid cursor, or cannot be sent to another node."""
        # The queries are sent from a timer, in which an unexpected exception would end the process.
        encode_remote_request(request)
        self._broker = broker
        self._dispatcher = dispatcher
        self._request = request
        self._call = call
        self._cursor = _decode_cursor(request.after) if request.after else _FleetCursor({})
        self._page = SearchPage(messages=[], next=None)
        #: By node: the cursor with which it is queried, and its reply.
        self._queries: dict[str, str | None] = dict(self._cursor.cursors) if request.after else {broker.name: None}
        self._replies: dict[str, SearchPage | QmgrError] = {}
        self._commands: list[PendingCommand] = []
        self._reachability_timer = Timer(broker.timers, self._fail_unreachable_queries)
        other_nodes = sorted(broker.network.nodes.keys() - {broker.name}) if is_manager(broker) else []
        self._page.node_count = len(other_nodes) + 1
        self._unqueried_nodes = [node for node in other_nodes if node > self._cursor.last_node]
        # Start in the next loop iteration, because the call must be registered as deferred before its reply.
        Timer(broker.timers, self._send_queries).schedule_after(0)

    def _send_queries(self) -> None:
        broker, request = self._broker, self._request
        max_messages = min(_MAX_PAGE_MESSAGES, _MAX_PAGE_BODY_BYTES // max(request.body_bytes, 1))
        # The first page is the manager's alone, which validates the request and shows its own matches at once.
        while request.after and self._unqueried_nodes and len(self._queries) < min(MAX_CONCURRENT_NODES, max_messages):
            node = self._cursor.last_node = self._unqueried_nodes.pop(0)
            reason = self._dispatcher.get_unreachable_reason(node)
            if reason:
                self._page.unsearched.append(UnsearchedNode(node, reason))
            else:
                self._queries[node] = None
        fields = {name: getattr(request, name) for name in SearchMessages.__struct_fields__}
        fields["limit"] = min(request.limit, max(max_messages // max(len(self._queries), 1), 1))
        if not self._queries:
            self._send_reply()
        for node, cursor in self._queries.items():
            query = replace(SearchMessages(**fields), after=cursor)
            on_reply = partial(self._handle_reply, node, query)
            try:
                if node == broker.name:
                    broker.handle_request(query, Call(self._call.session, on_reply))
                elif is_manager(broker):
                    self._commands.append(
                        self._dispatcher.send_request(
                            node, query, self._call.session.principal, request.timeout, on_reply
                        )
                    )
                    self._reachability_timer.schedule_after(_REACHABILITY_INTERVAL)
                else:
                    raise BadRequest(f"{broker.name} is not the managing node.")
            except QmgrError as error:
                on_reply(error)

    def _fail_unreachable_queries(self) -> None:
        """End the wait for each node that cannot be dialled. An idle channel shows that only once it has a message."""
        self._reachability_timer.schedule_after(_REACHABILITY_INTERVAL)
        for command in self._commands:
            reason = None if command.node in self._replies else self._dispatcher.get_unreachable_reason(command.node)
            if reason:
                self._dispatcher.complete_command(command, Unreachable(reason))

    def _handle_reply(self, node: str, query: SearchMessages, result: object) -> None:
        if isinstance(result, bytes):
            try:
                result = _decode_page(query, result)
            except QmgrError as error:
                result = error
        assert isinstance(result, SearchPage | QmgrError)
        self._replies[node] = result
        if len(self._replies) == len(self._queries):
            self._send_reply()

    def _send_reply(self) -> None:
        self._reachability_timer.cancel()
        page, cursor = self._page, self._cursor
        cursor.cursors = {}
        for node, node_cursor in self._queries.items():
            reply = self._replies[node]
            if isinstance(reply, SearchPage):
                page.messages += reply.messages
                page.gone += reply.gone
                page.scanned += reply.scanned
                page.unreadable += reply.unreadable
                cursor.total += 0 if node_cursor else reply.total
                if reply.next:
                    cursor.cursors[node] = reply.next
            elif node == self._broker.name:
                self._call.send_reply(reply)
                return
            elif not isinstance(reply, UnknownQueue):
                reason = f"it was searched only in part. {reply}" if node_cursor else str(reply)
                page.unsearched.append(UnsearchedNode(node, reason))
        page.unsearched.sort(key=lambda item: item.node)
        page.total = cursor.total
        page.remaining_node_count = len(cursor.cursors) + len(self._unqueried_nodes)
        if page.remaining_node_count:
            page.next = base64.urlsafe_b64encode(msgspec.msgpack.encode(cursor)).decode().rstrip("=")
        self._call.send_reply(page)


def _decode_page(query: SearchMessages, data: bytes) -> SearchPage:
    """Decode another node's reply. Raises `QmgrError` unless it can be merged into a page and its cursor."""
    page = decode_remote_reply(query, data)
    for name in ("scanned", "total", "unreadable"):
        if not 0 <= getattr(page, name) <= _MAX_NODE_COUNTER:
            raise QmgrError(f"The node's reply is invalid: {name}={getattr(page, name)} is out of range.")
    if len(page.next or "") > _MAX_NODE_CURSOR_LENGTH:
        raise QmgrError(f"The node's reply is invalid: `next` exceeds {_MAX_NODE_CURSOR_LENGTH} characters.")
    return page


def _decode_cursor(text: str) -> _FleetCursor:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(text + "==="), type=_FleetCursor)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise BadRequest(f"Invalid cursor after={text!r:.100}. Pass the `next` value of the previous page.") from None
