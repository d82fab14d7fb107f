"""Traces a message across all the nodes that have stored it.

The manager asks every node for a dedupe key, since any of them may have used it. It then asks the nodes on each
message's route for the id, since a hop does not index keys.
"""

from collections.abc import Generator, Iterable
from functools import partial
from typing import Final

from qmgr.api import ids
from qmgr.api.address import DEAD
from qmgr.api.fleet import FleetTrace, TraceFleet, Unasked, decode_remote_reply
from qmgr.api.operating import Trace
from qmgr.api.reports import CopyInfo, TraceInfo
from qmgr.api.status import Status
from qmgr.broker.core import Broker
from qmgr.broker.session import Call
from qmgr.codecs.metadata import DEDUPE_KEY_HEADER
from qmgr.config.names import format_names
from qmgr.errors import Corrupt, NotFound, QmgrError
from qmgr.fleet.commands import CommandDispatcher
from qmgr.fleet.config_publisher import is_manager
from qmgr.handlers import message_scan
from qmgr.handlers.browse import collect_messages
from qmgr.handlers.trace import list_key_forms, trace_message
from qmgr.selector import compile_selector
from qmgr.selector.syntax import load_parser
from qmgr_channels.timers import Timer

_MAX_FORWARDED_MATCHES: Final = 1000


class DistributedTrace:
    """Replies to `call` once every queried node has replied or timed out."""

    def __init__(self, broker: Broker, dispatcher: CommandDispatcher, request: TraceFleet, call: Call) -> None:
        self._broker = broker
        self._dispatcher = dispatcher
        self._request = request
        self._call = call
        #: By message id and node: what that node has recorded.
        self._traces: dict[str, dict[str, TraceInfo]] = {}
        self._errors_by_node: dict[str, str] = {}
        #: The pairs of a node and a key that have been queried, and the number that await their reply.
        self._queries: set[tuple[str, str]] = set()
        self._pending_count = 0
        self._local_error: QmgrError | None = None
        self._may_scan_forwarded = False
        # Start in the next loop iteration, because the call must be registered as deferred before its reply.
        Timer(
            broker.timers,
            lambda: broker.handle_request(Trace(request.key), Call(call.session, self._handle_local_result)),
        ).schedule_after(0)

    def _handle_local_result(self, local_result: object) -> None:
        if not is_manager(self._broker) or not isinstance(local_result, list | NotFound):
            self._call.send_reply(FleetTrace(local_result, []) if isinstance(local_result, list) else local_result)
            return
        if isinstance(local_result, NotFound):
            self._local_error = local_result
        else:
            self._add_traces(local_result)
        parsed_id = ids.parse_message_id(self._request.key)
        if parsed_id not in map(ids.parse_message_id, self._traces):
            self._may_scan_forwarded = True
            for key in list_key_forms(self._request.key):
                self._query_nodes([node for node in self._broker.network.nodes if node != self._broker.name], key)
        self._continue_trace()

    def _add_traces(self, traces: list[TraceInfo]) -> None:
        for trace in traces:
            self._traces.setdefault(trace.id, {})[trace.node] = trace

    def _continue_trace(self) -> None:
        """Once no query is pending, query the nodes that the replies have named, or else reply."""
        while not self._pending_count:
            query_count = len(self._queries)
            for message_id, node_traces in list(self._traces.items()):
                nodes = [node for trace in node_traces.values() for node in self._list_nodes_to_query(trace)]
                self._query_nodes([node for node in nodes if node not in node_traces], message_id)
            if len(self._queries) > query_count:
                continue
            if self._may_scan_forwarded and self._errors_by_node:
                self._may_scan_forwarded = False
                self._broker.run_handler_step(Call(self._call.session, self._handle_scan), self._scan_forwarded)
            else:
                self._send_reply()
            return

    def _list_nodes_to_query(self, trace: TraceInfo) -> list[str]:
        """Return the origin, and the nodes between it and each copy that has been sent but not yet processed."""
        topology = self._broker.queues.topology
        ends = [
            end
            for copy in trace.copies
            if copy.status is Status.SENT and copy.remote_status is not Status.PROCESSED
            for end in (trace.node, copy.node)
        ]
        routes = [topology.get_path_to(end) for end in dict.fromkeys(ends) if topology.get_next_hop(end)]
        return [trace.origin, self._broker.name, *(node for route in routes for node in route)]

    def _query_nodes(self, nodes: Iterable[str], key: str) -> None:
        broker, request = self._broker, Trace(key)
        for node in nodes:
            if (node, key) in self._queries or node in self._errors_by_node:
                continue
            self._queries.add((node, key))
            if node == broker.name:
                self._trace_locally(request)
            elif reason := self._dispatcher.get_unreachable_reason(node):
                self._errors_by_node[node] = reason
            else:
                self._pending_count += 1
                on_reply = partial(self._handle_reply, node, request)
                self._dispatcher.send_request(
                    node, request, self._call.session.principal, self._request.timeout, on_reply
                )

    def _trace_locally(self, request: Trace) -> None:
        try:
            self._add_traces(trace_message(self._broker.context, request, self._call))
        except NotFound:
            pass
        except Corrupt as error:
            self._errors_by_node[self._broker.name] = str(error)

    def _handle_reply(self, node: str, request: Trace, result: bytes | QmgrError) -> None:
        try:
            if isinstance(result, QmgrError):
                raise result
            self._add_traces(decode_remote_reply(request, result))
        except NotFound:
            pass
        except QmgrError as error:
            self._errors_by_node[node] = str(error)
        self._pending_count -= 1
        self._continue_trace()

    def _scan_forwarded(self) -> Generator[None, None, list[str]]:
        """Return the ids of other nodes' messages with the key that are dead here, or wait here to be forwarded.

        Their origin may be among the nodes that could not be queried.
        """
        broker = self._broker
        yield from load_parser()
        literals = ", ".join("'" + key.replace("'", "''") + "'" for key in list_key_forms(self._request.key))
        selector = compile_selector(f"{DEDUPE_KEY_HEADER} IN ({literals})")
        subqueues = list(broker.queues.get_local_queue(DEAD).subqueues.values())
        for queue in broker.queues.transmission_queues.values():
            subqueues += [item.subqueue for item in queue.send_subqueues.values() if not item.is_reserved]
        message_filter = message_scan.MessageFilter(selector=selector, excluded_origin=broker.name)
        scan = message_scan.MessageScan(broker.context, message_filter, subqueues, max_cost=message_scan.MAX_PAGE_COST)
        messages = yield from collect_messages(broker.context, scan, _MAX_FORWARDED_MATCHES, 0)
        if scan.next_position is not None:
            self._errors_by_node[broker.name] = (
                f"only {scan.scanned_count:,} of the messages that wait to be sent were checked for the key. "
                f'Check all with: qmgr message search --where "{selector.text}"'
            )
        return [message.id for message in messages]

    def _handle_scan(self, result: object) -> None:
        if isinstance(result, list):
            for message_id in result:
                self._trace_locally(Trace(message_id))
        else:
            self._errors_by_node[self._broker.name] = str(result)
        self._continue_trace()

    def _send_reply(self) -> None:
        if self._traces:
            unreachable_nodes = [Unasked(node, reason) for node, reason in sorted(self._errors_by_node.items())]
            traces = [merge_traces(node_traces, self._broker.name) for node_traces in self._traces.values()]
            self._call.send_reply(FleetTrace(traces, unreachable_nodes))
        elif self._errors_by_node:
            self._call.send_reply(
                NotFound(f"{self._local_error} Could not query {format_names(sorted(self._errors_by_node))}.")
            )
        else:
            self._call.send_reply(NotFound(f"{self._local_error} No other node has a record of it either."))


def merge_traces(node_traces: dict[str, TraceInfo], manager: str) -> TraceInfo:
    """Merge the traces of one message, which are by node, into that of `manager`, or else that of the origin.

    The result does not depend on the order of the replies. This changes the traces.
    """
    traces = sorted(
        node_traces.values(), key=lambda trace: (trace.node != manager, trace.node != trace.origin, trace.node)
    )
    all_copies = [copy for trace in traces for copy in trace.copies]
    replaced_keys = {(copy.destination, copy.node, copy_id) for copy in all_copies for copy_id in copy.replaces}
    resent_keys = {
        (copy.destination, copy.node, copy.copy) for copy in all_copies if copy.remote_status is Status.AWAITING_SEND
    }
    continued_destinations = {
        (copy.destination, copy.node)
        for copy in all_copies
        if (copy.destination, copy.node, copy.copy) not in resent_keys
    }
    obsolete_keys = {*replaced_keys, *(key for key in resent_keys if key[:2] in continued_destinations)}
    for trace in traces:
        trace.copies = [copy for copy in trace.copies if (copy.destination, copy.node, copy.copy) not in obsolete_keys]
    for trace in traces[1:]:
        _merge_trace(traces[0], trace)
    return traces[0]


def _merge_trace(merged_trace: TraceInfo, node_trace: TraceInfo) -> None:
    """Merge `node_trace` into `merged_trace`. The node that holds a copy takes precedence over one that has sent it."""
    merged_trace.dedupe_key = merged_trace.dedupe_key or node_trace.dedupe_key
    merged_trace.audit = sorted({*merged_trace.audit, *node_trace.audit}, key=lambda record: (record.at, record.number))
    copies_by_destination: dict[tuple[str, str], list[CopyInfo]] = {}
    for copy in merged_trace.copies:
        copies_by_destination.setdefault((copy.destination, copy.node), []).append(copy)
    for remote_copy in node_trace.copies:
        merged_copy = _find_same_copy(
            copies_by_destination.get((remote_copy.destination, remote_copy.node), []), remote_copy
        )
        is_at_destination = remote_copy.node == node_trace.node
        if remote_copy.status is not Status.SENT:
            # A 0.1.0 node does not set it.
            remote_copy.status_node = node_trace.node
        if merged_copy is None:
            merged_trace.copies.append(remote_copy)
        elif merged_copy.node == merged_trace.node or remote_copy.status is Status.SENT:
            continue
        elif is_at_destination or (
            merged_copy.status is Status.SENT and merged_copy.status_node in (None, node_trace.node)
        ):
            merged_copy.remote_status, merged_copy.reason = remote_copy.status, remote_copy.reason
            merged_copy.updated_at = remote_copy.updated_at or merged_copy.updated_at
            if merged_copy.status in (Status.SENT, Status.AWAITING_SEND):
                # The sender may not have had the confirmation yet.
                merged_copy.status, merged_copy.status_node = Status.SENT, node_trace.node


def _find_same_copy(candidates: list[CopyInfo], copy: CopyInfo) -> CopyInfo | None:
    """Return the candidate with the copy id of `copy`. A 0.1.0 node reports None, which matches the last one."""
    for candidate in reversed(candidates):
        if candidate.copy == copy.copy or None in (candidate.copy, copy.copy):
            return candidate
    return None
