"""The handler that searches all of a node's queues and its history."""

from collections.abc import Generator
from typing import Any

from qmgr.api.address import is_reserved
from qmgr.api.search import FilterRequest, GoneBodies, SearchMessages, SearchPage
from qmgr.api.status import Status
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.config import names
from qmgr.errors import BadRequest, UnknownQueue
from qmgr.handlers import message_scan, selection
from qmgr.handlers.browse import collect_messages
from qmgr.handlers.message_scan import MessageFilter, MessageScan, ScanPosition
from qmgr.handlers.status import get_xmitq_name
from qmgr.selector import compile_selector
from qmgr.selector.syntax import load_parser
from qmgr.store.clock import to_datetime
from qmgr.store.records import SubqueueKind
from qmgr.store.subqueues import Subqueue


def search_messages(context: HandlerContext, request: SearchMessages, call: Call) -> Generator[None, None, SearchPage]:
    """Return the matches in one part of the node's queues and history."""
    if request.selector is not None:
        yield from load_parser()
    subqueues = list_searched_subqueues(context, request)
    scan = create_scan(
        context, request, subqueues, message_scan.parse_position(request.after) if request.after else None
    )
    total = estimate_total(context, subqueues, request.status)
    messages = yield from collect_messages(context, scan, request.limit, request.body_bytes)
    return SearchPage(
        messages=messages,
        next=None if scan.next_position is None else str(scan.next_position),
        scanned=scan.scanned_count,
        total=total,
        unreadable=scan.unreadable_count,
        gone=list_gone_bodies(context, subqueues) if scan.next_position is None else [],
        remaining_node_count=int(scan.next_position is not None),
    )


def build_filter(request: FilterRequest[Any]) -> MessageFilter:
    """Return the conditions of `request`. Raises `BadRequest` if they are invalid."""
    if request.since and request.until and request.since >= request.until:
        raise BadRequest(f"since={request.since.isoformat()} must be earlier than until={request.until.isoformat()}.")
    return MessageFilter(
        status=request.status,
        message_class=request.message_class,
        selector=None if request.selector is None else compile_selector(request.selector),
        text=request.contains,
        since=request.since,
        until=request.until,
        includes_history=True,
    )


def create_scan(
    context: HandlerContext,
    request: FilterRequest[Any],
    subqueues: list[Subqueue],
    start: ScanPosition | None,
) -> MessageScan:
    """Return the scan of one page of `subqueues`, which are sorted by number, from `start` on."""
    remaining_subqueues = [subqueue for subqueue in subqueues if not start or subqueue.number >= start.subqueue_number]
    return MessageScan(context, build_filter(request), remaining_subqueues, start, max_cost=message_scan.MAX_PAGE_COST)


def list_searched_subqueues(context: HandlerContext, request: FilterRequest[Any]) -> list[Subqueue]:
    """Return the subqueues that `queue` and `destination` of `request` select, by number.

    Raises `UnknownQueue` or `UnknownNode` for a name that neither the network file nor the store has.
    """
    subqueues = []
    known_queues = {name for node in context.network.nodes.values() for name in node.queues}
    known_queues.update(context.queues.local_queues)
    xmitq_names = {peer: get_xmitq_name(context, peer) for peer in context.queues.transmission_queues}
    known_queues.update(xmitq_names.values(), context.network.nodes)
    queue = request.queue and (request.queue if request.queue in known_queues else names.normalize_nfc(request.queue))
    node = request.destination and names.normalize_nfc(request.destination)
    if node and node not in xmitq_names:
        context.network.require_node(node)
    for number in sorted(context.store.subqueues.by_number):
        subqueue = context.store.subqueues.by_number[number]
        address = context.queues.get_destination(subqueue)
        if is_reserved(address.queue) or subqueue.state.kind is SubqueueKind.REPLY:
            continue
        xmitq_name = xmitq_names[subqueue.state.queue] if subqueue.state.send_state else address.queue
        known_queues.add(address.queue)
        if queue in (None, address.queue, xmitq_name) and node in (None, address.node):
            subqueues.append(subqueue)
    if queue is not None and queue not in known_queues:
        raise UnknownQueue(names.format_unknown_name("queue", queue, sorted(known_queues)))
    return subqueues


def estimate_total(context: HandlerContext, subqueues: list[Subqueue], status: Status | None) -> int:
    """Return at least the number of messages that a scan of `subqueues` examines."""
    total = 0
    for subqueue in subqueues:
        send_state = subqueue.state.send_state
        if send_state:
            total += subqueue.state.depth + send_state.confirmed.seq - send_state.trimmed.seq
        else:
            total += selection.count_waiting_messages(context, subqueue, status)
    return total


def list_gone_bodies(context: HandlerContext, subqueues: list[Subqueue]) -> list[GoneBodies]:
    """Return an item for each queue and destination of `subqueues` that no longer holds all its messages."""
    trim_times: dict[str, int] = {}
    departed_counts: dict[str, int] = {}
    for subqueue in subqueues:
        state = subqueue.state
        if state.send_state is None:
            # Messages arrive in these kinds of subqueue, and reach the others from there.
            has_arrivals = state.kind is SubqueueKind.FRESH
            arrived_count = state.tail - state.reused_at if has_arrivals else 0
            held_count = 0 if state.kind in (SubqueueKind.OVERFLOW, SubqueueKind.SCHEDULED) else state.depth
            departed_counts[state.queue] = departed_counts.get(state.queue, 0) + arrived_count - held_count
        elif state.send_state.trimmed.seq:
            destination = str(state.send_state.destination)
            trim_times[destination] = max(trim_times.get(destination, 0), state.send_state.trimmed_at)
    return [
        *(GoneBodies(context.name, queue) for queue, count in departed_counts.items() if count > 0),
        *(GoneBodies(context.name, destination, to_datetime(time)) for destination, time in trim_times.items()),
    ]
