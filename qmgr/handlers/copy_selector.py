"""Resolves a change request's selectors to stored copies of one message, and checks the request's preconditions.

A copy is identified by its destination and its copy id, `Envelope.copy_id`. The selectors `queue`, `destination` and
`copy` select the copy. The preconditions `status` and `attempts` give the state that the operator last observed.
"""

from contextlib import suppress
from typing import Final

from qmgr.api import ids
from qmgr.api.address import DEAD, Address
from qmgr.api.operating import ChangeCopies
from qmgr.broker.context import HandlerContext
from qmgr.config.names import normalize_nfc
from qmgr.config.queues import split_target
from qmgr.errors import Conflict, QmgrError
from qmgr.handlers import selection, trace
from qmgr.queues.registry import EntrySelection
from qmgr.store.subqueues import Subqueue

#: An error describes at most this many copies or messages.
MAX_DESCRIBED: Final = 10


def join_descriptions(descriptions: list[str], separator: str) -> str:
    """Join the first `MAX_DESCRIBED` descriptions, followed by the count of the others."""
    omitted_count = len(descriptions) - MAX_DESCRIBED
    suffix = [f"and {omitted_count:,} more"] if omitted_count > 0 else []
    return separator.join(descriptions[:MAX_DESCRIBED] + suffix)


class CopySelector:
    """Applies the selectors and preconditions of one `ChangeCopies` request."""

    def __init__(self, context: HandlerContext, request: ChangeCopies, subqueues: list[Subqueue] | None) -> None:
        """`subqueues` are those of `request.queue`, or None if the request names no queue."""
        self._context = context
        self._request = request
        self._subqueues = subqueues
        self._destinations = None if request.destination is None else self._parse_destination(request.destination)
        #: The request requires a matching copy. Otherwise it applies to whichever copies remain.
        self.is_conditional = request.selects_one_copy or request.status is not None

    def find_copies(self, batch_id: bytes, index: int) -> list[EntrySelection]:
        """Return the stored copies of one message that the request selects, and that meet its preconditions.

        Raises `Conflict`, with the current state, if a conditional request matches no copy, or if a request for one
        copy matches several.
        """
        selected_copies = [
            candidate
            for candidate in selection.find_stored_copies(self._context, batch_id, 1 << index)
            if self.is_selected(candidate)
        ]
        if not self.is_conditional:
            return selected_copies
        matches = [candidate for candidate in selected_copies if self.meets_preconditions(candidate)]
        subject = f"Cannot {self._request.action} {ids.format_message_id(batch_id, index)}"
        if not matches:
            states = [
                self._describe_stored_copy(candidate) for candidate in selected_copies
            ] or self._describe_removed_copies(batch_id, index)
            if not states:
                selectors = self._format_fields("queue", "destination", "copy")
                raise Conflict(
                    f"{subject}: {self._context.name} has no copy with {selectors}. "
                    f"List its copies with: qmgr message show {ids.format_message_id(batch_id, index)}"
                )
            expected_state = self._format_fields("status", "attempts") or "a stored copy"
            raise Conflict(f"{subject}: expected {expected_state}, but {join_descriptions(states, '; ')}.")
        # A replay or a reroute can store one copy twice in a transmission queue. Both entries are then changed.
        distinct_names = list(dict.fromkeys(map(self._format_copy_name, matches)))
        if self._request.selects_one_copy and len(distinct_names) > 1:
            raise Conflict(
                f"{subject}: {len(distinct_names):,} copies match ({join_descriptions(distinct_names, '; ')}). "
                "Select one with --destination and --copy."
            )
        return matches

    def is_selected(self, candidate: EntrySelection) -> bool:
        """Return whether the entry matches `queue`, `destination` and `copy`."""
        if self._subqueues is not None and candidate.subqueue not in self._subqueues:
            return False
        addresses = {self._context.queues.get_destination(candidate.subqueue), selection.get_destination(candidate)}
        if self._destinations is not None and self._destinations.isdisjoint(addresses):
            return False
        return self._request.copy in (None, candidate.entry.envelope.copy_id)

    def meets_preconditions(self, candidate: EntrySelection) -> bool:
        """Return whether the one message in `candidate` has the request's `status` and `attempts`."""
        status, attempts = selection.get_state(self._context, candidate)
        return self._request.status in (None, status) and self._request.attempts in (None, attempts)

    def _parse_destination(self, destination: str) -> set[Address]:
        """Return the addresses that `destination` matches. A removed or aliased queue matches by its literal name."""
        addresses = {split_target(normalize_nfc(destination), self._context.name)}
        if "@" not in destination and destination in self._context.network.systems:
            addresses.add(Address(destination, self._context.network.systems[destination].node))
        with suppress(QmgrError):
            addresses.add(self._context.queues.resolve_target(destination))
        return addresses

    def _format_copy_name(self, candidate: EntrySelection) -> str:
        address, destination = (
            self._context.queues.get_destination(candidate.subqueue),
            selection.get_destination(candidate),
        )
        name = f"copy {candidate.entry.envelope.copy_id}"
        if candidate.subqueue.state.send_state:
            return f"{name} for {address}"
        return f"{name} in {address}" if destination is None else f"{name} in {address} for {destination}"

    def _describe_stored_copy(self, candidate: EntrySelection) -> str:
        status, attempts = selection.get_state(self._context, candidate)
        reason = candidate.entry.delivery_state.reason if candidate.entry.delivery_state else None
        return (
            f"{self._format_copy_name(candidate)} now has status={status}, attempts={attempts}{_format_reason(reason)}"
        )

    def _describe_removed_copies(self, batch_id: bytes, index: int) -> list[str]:
        """Describe the selected copies that have left their queue."""
        subqueues, request = self._subqueues, self._request
        descriptions = []
        queue_addresses = None if subqueues is None else set(map(self._context.queues.get_destination, subqueues))
        for (address, copy_id), info in trace.trace_copies(self._context, batch_id, index).items():
            # A dead-lettered copy's record does not keep its destination, but its copy id is unique.
            is_dead_letter = address.queue == DEAD and request.copy is not None
            is_in_queue = queue_addresses is None or address in queue_addresses
            has_destination = self._destinations is None or address in self._destinations or is_dead_letter
            if is_in_queue and has_destination and request.copy in (None, copy_id):
                state = f"status={info.status}{_format_reason(info.reason)}"
                descriptions.append(f"copy {copy_id} for {address} has left the queue, and now has {state}")
        return descriptions

    def _format_fields(self, *field_names: str) -> str:
        values = {name: getattr(self._request, name) for name in field_names}
        return ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)


def _format_reason(reason: str | None) -> str:
    return f" ({reason[:200]})" if reason else ""
