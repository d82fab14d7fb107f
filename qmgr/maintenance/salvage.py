"""Sends another store's undelivered messages to a running node, one subqueue at a time.

Entries are first sent without content, and the node requests the content that it needs. A message that it already has
therefore uses no space, and the copies of one publish share their content again.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Final, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from qmgr.api import ids
from qmgr.api.address import DEAD, Address
from qmgr.api.limits import MAX_DURATION, MAX_INLINE
from qmgr.api.messaging import Hello, Upload
from qmgr.api.request import Request
from qmgr.api.salvage import (
    MAX_SALVAGE_ENTRIES,
    BeginSalvage,
    FinishSalvage,
    SalvagedEntry,
    SalvageEntries,
    SalvageReply,
    SalvageState,
)
from qmgr.errors import Conflict, Corrupt, NoSpace
from qmgr.maintenance.findings import MAX_FINDINGS
from qmgr.maintenance.replaced import is_same_store
from qmgr.maintenance.salvage_source import SalvageSource, find_store_file, lock_source, open_source
from qmgr.store.progress import Progress, ignore_progress
from qmgr.store.records import Entry, SubqueueKind, SubqueueState
from qmgr.store.subqueues import encode_record
from qmgr_channels import bitmap

R = TypeVar("R")
_MAX_MILLISECONDS: Final = int(MAX_DURATION * 1000)
#: Messages in these subqueues wait for an operator, so they are not ordered after those that wait for a consumer.
_FAILED_KINDS: Final = (SubqueueKind.ERROR, SubqueueKind.NO_HANDLER, SubqueueKind.CANCELLED)


class NodeClient(Protocol):
    """The part of a client that a salvage uses."""

    def call(self, request: Request[R]) -> R: ...


class SalvageFinding(msgspec.Struct):
    """Messages that could not be salvaged normally, and the reason."""

    #: QUEUE@NODE in the source, if it is known.
    destination: str | None
    #: The number of messages, or 0 if it is unknown.
    count: int
    text: str
    #: The ids of unreadable messages, if they are known.
    ids: list[str] = []


class SalvageResult(msgspec.Struct):
    """The message counts and findings of one salvage."""

    node: str
    source: str
    source_node: str
    #: Messages that were stored, that the node already had, and that had expired.
    salvaged: int = 0
    duplicates: int = 0
    expired: int = 0
    #: Messages that were dead-lettered, because the node cannot determine whether they are duplicates.
    dead: int = 0
    #: Messages that are damaged, and messages that the node rejected but a later salvage can store.
    unreadable: int = 0
    unplaced: int = 0
    findings: list[SalvageFinding] = []
    more_findings: int = 0

    def add_finding(self, finding: SalvageFinding) -> None:
        """List `finding`, or only count it if `MAX_FINDINGS` are already listed."""
        if len(self.findings) < MAX_FINDINGS:
            self.findings.append(finding)
        else:
            self.more_findings += 1


def salvage_store(client: NodeClient, path: Path, progress: Progress = ignore_progress) -> SalvageResult:
    """Send the undelivered messages of the data directory or backup at `path` to the node of `client`.

    The result's `findings` list what could not be read or stored. Raises `InUse` if a node is running on the source,
    and `Corrupt` if nothing can be read from it.
    """
    store_file = find_store_file(path, client.call(Hello()).node)
    with lock_source(store_file), open_source(store_file) as source:
        state = client.call(BeginSalvage(source.source_id))
        if is_same_store(store_file, Path(state.data_directory)):
            raise Conflict(f"{store_file} is a link to the live store of {state.node}, so there is nothing to salvage.")
        return _SalvageTask(client, source, state, progress).salvage_subqueues()


class _SalvageTask:
    def __init__(self, client: NodeClient, source: SalvageSource, state: SalvageState, progress: Progress) -> None:
        self._client = client
        self._source = source
        self._state = state
        self._progress = progress
        self._clock = source.create_clock(state.confirmed_time)
        self._result = SalvageResult(state.node, str(source.store_file), source.node)
        self._read_count = 0
        self._total_count = source.count_undelivered()
        #: By destination, priority and failed status. After a rejection, later messages are skipped to keep order.
        self._rejection_reasons: dict[tuple[Address, int, bool], str] = {}

    def salvage_subqueues(self) -> SalvageResult:
        for number, subqueue in self._source.list_undelivered_subqueues():
            self._salvage_subqueue(number, subqueue)
        for number in self._source.find_subqueues_without_state():
            self._report_subqueue_without_state(number)
        for damage in self._source.list_file_damage():
            self._result.add_finding(SalvageFinding(None, 0, damage))
        if self._result.dead:
            text = f"They are in {DEAD}, since they may be duplicates. See why with: qmgr queue browse {DEAD}"
            self._result.add_finding(SalvageFinding(None, self._result.dead, text))
        if not self._result.unplaced:
            self._client.call(FinishSalvage(self._source.source_id))
        return self._result

    def _salvage_subqueue(self, number: int, subqueue: SubqueueState) -> None:
        result, destination = self._result, self._source.get_destination(subqueue)
        stream = destination, subqueue.priority, subqueue.kind in _FAILED_KINDS
        read_count_before, settled_count_before = self._read_count, self._count_settled_messages()
        for entries in self._iter_entry_groups(number, subqueue):
            if stream not in self._rejection_reasons:
                rejection_reason = self._send_entries(number, subqueue, entries)
                if rejection_reason:
                    self._rejection_reasons[stream] = rejection_reason
        read_count = self._read_count - read_count_before
        unplaced_count = read_count - (self._count_settled_messages() - settled_count_before)
        if unplaced_count:
            result.unplaced += unplaced_count
            result.add_finding(SalvageFinding(str(destination), unplaced_count, self._rejection_reasons[stream]))
        if read_count < subqueue.depth:
            result.unreadable += subqueue.depth - read_count
            result.add_finding(
                SalvageFinding(str(destination), subqueue.depth - read_count, "Their records are damaged.")
            )

    def _count_settled_messages(self) -> int:
        result = self._result
        return result.salvaged + result.duplicates + result.expired + result.dead + result.unreadable

    def _iter_entry_groups(self, number: int, subqueue: SubqueueState) -> Iterator[list[tuple[Entry, SalvagedEntry]]]:
        """Yield the entries that no earlier salvage has processed, in groups that fit in one request."""
        position = subqueue.tail if self._state.is_complete else self._state.positions.get(number, 0)
        group: list[tuple[Entry, SalvagedEntry]] = []
        group_size = 0
        for entry in self._source.iter_entries(number):
            undelivered_mask = subqueue.get_waiting_mask(entry)
            remaining_mask = undelivered_mask & entry.get_live_mask_from(position)
            self._read_count += undelivered_mask.bit_count()
            self._progress("Salvaging", self._read_count, self._total_count)
            if undelivered_mask != remaining_mask and self._check_content(
                subqueue, entry, undelivered_mask & ~remaining_mask
            ):
                self._result.duplicates += (undelivered_mask & ~remaining_mask).bit_count()
            if not remaining_mask:
                continue
            size = entry.envelope.size + entry.envelope.get_parts_size()
            if group and (len(group) == MAX_SALVAGE_ENTRIES or group_size + size > MAX_INLINE):
                yield group
                group, group_size = [], 0
            group.append((entry, self._build_salvaged_entry(entry, remaining_mask)))
            group_size += size
        if group:
            yield group

    def _build_salvaged_entry(self, entry: Entry, mask: int) -> SalvagedEntry:
        salvaged_entry = SalvagedEntry(entry.envelope, bitmap.pack(mask), entry.end)
        now = self._clock.get_message_time(entry)
        ttl, age = self._clock.get_ttl_and_age(entry)
        salvaged_entry.ttl = ttl and min(ttl, _MAX_MILLISECONDS)
        salvaged_entry.age = age and min(age, _MAX_MILLISECONDS)
        schedule_age = self._clock.get_schedule_age(entry)
        salvaged_entry.schedule_age = schedule_age and min(schedule_age, _MAX_MILLISECONDS)
        if entry.delivery_state:
            salvaged_entry.note = encode_record(
                replace(entry.delivery_state, due_at=max(entry.delivery_state.due_at - now, 0))
            )
        return salvaged_entry

    def _send_entries(
        self, number: int, subqueue: SubqueueState, entries: list[tuple[Entry, SalvagedEntry]]
    ) -> str | None:
        """Return why the node rejected some of `entries`, or None if it accepted all."""
        declaration = self._source.find_declaration(subqueue)
        while entries:
            request = SalvageEntries(
                source=self._source.source_id,
                source_node=self._source.node,
                lane=number,
                destination=self._source.get_destination(subqueue),
                priority=subqueue.priority,
                kind=subqueue.kind,
                entries=[salvaged_entry for _, salvaged_entry in entries],
                declaration=encode_record(declaration) if declaration else None,
            )
            reply = self._client.call(request)
            self._count_reply(reply)
            if reply.refusal:
                return reply.refusal
            try:
                damaged_indexes = {
                    index for index in reply.missing_content if not self._attach_content(subqueue, *entries[index])
                }
            except NoSpace as error:
                return str(error)
            entries = [
                entries[index] for index in range(reply.entry_count, len(entries)) if index not in damaged_indexes
            ]
        return None

    def _count_reply(self, reply: SalvageReply) -> None:
        self._result.salvaged += reply.salvaged
        self._result.duplicates += reply.duplicates
        self._result.expired += reply.expired
        self._result.dead += reply.dead

    def _attach_content(self, subqueue: SubqueueState, entry: Entry, salvaged_entry: SalvagedEntry) -> bool:
        """Attach the content to `salvaged_entry`, or upload it. Returns False, with a finding, if it is damaged."""
        if not self._check_content(subqueue, entry, bitmap.unpack(salvaged_entry.members)):
            return False
        salvaged_entry.envelope = entry.envelope
        salvaged_entry.content = []
        offset = 0
        for chunk in self._source.iter_content(entry):
            if entry.envelope.size <= MAX_INLINE:
                salvaged_entry.content.append(memoryview(chunk))
            else:
                self._client.call(Upload(entry.envelope.id, offset, memoryview(chunk)))
            offset += len(chunk)
        return True

    def _check_content(self, subqueue: SubqueueState, entry: Entry, mask: int) -> bool:
        """Return whether the entry's content is intact. If it is not, add a finding for the messages in `mask`."""
        try:
            entry.envelope = self._source.check_content(entry)
        except Corrupt as error:
            destination, message_ids = str(self._source.get_destination(subqueue)), _list_ids(entry, mask)
            self._result.unreadable += len(message_ids)
            self._result.add_finding(SalvageFinding(destination, len(message_ids), str(error), message_ids))
            return False
        return True

    def _report_subqueue_without_state(self, number: int) -> None:
        text = "The record of their queue is damaged, so their destination is unknown."
        for entry in self._source.iter_entries(number):
            if entry.live_mask and entry.sent_at is None:
                message_ids = _list_ids(entry, entry.live_mask)
                self._result.unreadable += len(message_ids)
                self._result.add_finding(SalvageFinding(None, len(message_ids), text, message_ids))


def _list_ids(entry: Entry, mask: int) -> list[str]:
    return [ids.format_message_id(entry.envelope.id, index) for index in bitmap.to_indexes(mask)]
