"""Moves waiting messages to another transmission queue when the config changes their next hop.

A subqueue is moved in slices, from its head, so the node stays responsive and each commit stays small. Until it is
empty it sends nothing, and new messages for its destination are appended to it, so that none overtakes an older one.
The move is recorded in the subqueue's state, and continues after a restart.

If the next hop changes again meanwhile, the move still finishes into its first target, which has the older
messages. That subqueue is moved next. If both routes deliver a message, the destination drops the second copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from qmgr.api.address import Address
from qmgr.api.reports import Problem
from qmgr.queues.enqueue import ENTRY_OVERHEAD
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.send_subqueue import SendSubqueue
from qmgr.queues.transmission import get_subqueue_key
from qmgr_channels.timers import BackgroundTimer

#: Entries moved in one loop iteration, besides those appended since the previous one.
MAX_ENTRIES_PER_ITERATION: Final = 256
#: Seconds between attempts while the store is full.
RETRY_INTERVAL: Final = 0.25


@dataclass(slots=True)
class _Move:
    """The progress of rerouting one send subqueue to `peer`."""

    source: SendSubqueue
    peer: str
    #: The sequence number of the first message that has not been examined.
    cursor: int
    #: The source's tail when it was last examined.
    known_tail: int
    #: Why it is paused, if it is.
    pause_reason: str | None = None


class Rerouter:
    """The background task that reroutes send subqueues. It continues stored moves when it is created."""

    def __init__(self, queues: QueueRegistry) -> None:
        self._queues = queues
        self._moves: dict[tuple[Address, int], _Move] = {}
        self._timer = BackgroundTimer(queues.timers, self._run_slice)
        for send_subqueue in self._list_send_subqueues():
            if send_subqueue.send_state.reroute_peer is not None:
                self._start_move(send_subqueue, send_subqueue.send_state.reroute_peer)
        self.apply_topology()

    def apply_topology(self) -> None:
        """Start moving each subqueue whose destination has another next hop in `queues.topology`."""
        self._plan_moves()
        self._run_slice()

    def get_problems(self) -> Iterator[Problem]:
        """Yield a problem for each move that waits for space."""
        for (destination, _), move in self._moves.items():
            if move.pause_reason:
                yield Problem(
                    "space",
                    f"Rerouting {move.source.state.depth:,} messages for {destination} from {move.source.state.queue} "
                    f"to {move.peer} is paused: {move.pause_reason}. It continues as {move.peer} receives messages.",
                )

    def _list_send_subqueues(self) -> list[SendSubqueue]:
        return [
            send_subqueue
            for queue in self._queues.transmission_queues.values()
            for send_subqueue in queue.send_subqueues.values()
        ]

    def _plan_moves(self) -> None:
        queues = self._queues
        for send_subqueue in self._list_send_subqueues():
            destination = send_subqueue.send_state.destination
            next_hop = queues.topology.get_next_hop(destination.node)
            if send_subqueue.state.depth and next_hop and next_hop != send_subqueue.state.queue:
                queues.suspend_send_subqueue(send_subqueue.subqueue)
                if (destination, send_subqueue.state.priority) not in self._moves:
                    send_subqueue.set_reroute_peer(next_hop)
                    self._start_move(send_subqueue, next_hop)
            elif send_subqueue.send_state.reroute_peer is None:
                queues.resume_send_subqueue(send_subqueue.subqueue)

    def _start_move(self, source: SendSubqueue, peer: str) -> None:
        destination, priority = source.send_state.destination, source.state.priority
        self._moves[destination, priority] = _Move(source, peer, source.send_state.confirmed.seq, source.state.tail)
        self._queues.suspend_send_subqueue(source.subqueue)
        self._queues.divert_appends(destination, priority, source.state.queue)

    def _run_slice(self) -> None:
        budget, has_finished = MAX_ENTRIES_PER_ITERATION, False
        for (destination, priority), move in list(self._moves.items()):
            budget -= self._move_entries(move, max(budget, 0))
            if not move.source.state.depth:
                move.source.set_reroute_peer(None)
                del self._moves[destination, priority]
                self._queues.divert_appends(destination, priority, None)
                has_finished = True
        if has_finished:
            self._plan_moves()
        if self._moves:
            self._timer.schedule_after(RETRY_INTERVAL if all(move.pause_reason for move in self._moves.values()) else 0)

    def _move_entries(self, move: _Move, budget: int) -> int:
        """Move `budget` entries, and as many more as were appended. Return how much of `budget` was used."""
        queues, source = self._queues, move.source
        key = get_subqueue_key(source.subqueue)
        appended_count = sum(1 for _ in source.subqueue.iter_entries(move.known_tail))
        move.known_tail = source.state.tail
        if not budget + appended_count:
            return 0
        target = queues.get_transmission_queue(move.peer).get_subqueue(key)
        if queues.topology.get_next_hop(key.node) not in (None, move.peer):
            queues.suspend_send_subqueue(target)
        # Only a target that sends can free space, and only while it has messages.
        can_wait = target.state.depth and target not in queues.suspended_subqueues
        entry_count = 0
        for entry in source.subqueue.iter_entries(move.cursor):
            if entry_count == budget + appended_count:
                break
            move.pause_reason = queues.store.capacity.get_change_rejection_reason(ENTRY_OVERHEAD) if can_wait else None
            if move.pause_reason:
                break
            mask = entry.get_live_mask_from(source.send_state.confirmed.seq)
            if mask:
                may_have_been_sent = entry.start < source.offered_seq or source.reconciler.may_have_arrived(
                    entry, entry.start
                )
                queues.copy_messages(replace(entry, is_replayed=may_have_been_sent), mask, target)
                source.remove_messages(entry, mask)
            move.cursor = entry.end
            entry_count += 1
        queues.wake_send_subqueue(target)
        return max(entry_count - appended_count, 0)
