"""Verifies a store: its pages, its checksums, that every record decodes, and that the records are consistent."""

import errno
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

import msgspec

from qmgr.api import local_socket
from qmgr.broker.objects.records import OBJECTS_NAMESPACE, ObjectRecord
from qmgr.maintenance.check_content import ContentCheck
from qmgr.maintenance.check_context import CheckContext, try_decode
from qmgr.maintenance.check_index import IndexCheck
from qmgr.maintenance.check_subqueues import check_expiry, check_schedule, check_subqueues
from qmgr.maintenance.findings import Finding, Verification
from qmgr.store import audit, snapshot
from qmgr.store.database import Database
from qmgr.store.incidents import INCIDENTS_NAMESPACE, Incident, format_period
from qmgr.store.index_records import Receipt
from qmgr.store.page_check import find_page_faults
from qmgr.store.progress import Progress, ignore_progress
from qmgr.store.records import DECODE_ERRORS
from qmgr.store.repair_state import REPAIR_STATE_KEY, RepairState
from qmgr.store.snapshot import LmdbSnapshot, Snapshot
from qmgr.store.trees import TREES

_FULLY_READ_TREES: Final = ("blobs", "entries", "expiry", "schedule", "ids", "outcomes", "notes", "audit")


def verify_database(db: Database) -> Verification:
    """Verify the committed state of a store that this process has open."""
    with snapshot.open_database_snapshot(db) as store_snapshot:
        return _check_records(store_snapshot, ignore_progress)


def verify_directory(directory: Path, progress: Progress = ignore_progress) -> Verification:
    """Verify the store in `directory`, which this process must not have open. Its daemon may be running."""
    page_findings = find_page_damage(directory, progress)
    if _has_unreadable_pages(page_findings):
        return Verification(findings=page_findings)
    with snapshot.open_directory_snapshot(directory) as store_snapshot:
        result = _check_records(store_snapshot, progress, page_findings)
        for finding in _find_uncleared_losses(store_snapshot):
            result.add_finding(finding)
        return result


def find_page_damage(directory: Path, progress: Progress) -> list[Finding]:
    """Return the damage to the pages of the store in `directory`. Call this before opening the store with LMDB.

    Pages can be checked only while nothing writes to them, so the result for a running node is empty.
    """
    path = snapshot.require_store_file(directory)
    if is_daemon_listening(directory):
        return []
    initial_mtime = path.stat().st_mtime_ns
    findings = _check_pages(path, progress)
    # The node may have started meanwhile.
    return findings if path.stat().st_mtime_ns == initial_mtime else []


def verify_file(path: Path, progress: Progress = ignore_progress) -> Verification:
    """Verify a copy of a store, to which nothing may write."""
    page_findings = _check_pages(path, progress)
    if _has_unreadable_pages(page_findings):
        return Verification(findings=page_findings)
    with snapshot.open_file_snapshot(path) as copy:
        return _check_records(copy, progress, page_findings)


def _has_unreadable_pages(findings: list[Finding]) -> bool:
    return any(finding.kind == "file" for finding in findings)


def is_daemon_listening(directory: Path) -> bool:
    """Return whether a daemon is listening on the local socket in `directory`."""
    # Testing the directory's lock instead could make a daemon that starts at that instant fail.
    with socket.socket(socket.AF_UNIX) as probe, local_socket.open_socket_address(directory) as path:
        probe.setblocking(False)
        return probe.connect_ex(path) in (0, errno.EAGAIN)


def _check_pages(path: Path, progress: Progress) -> list[Finding]:
    """Check the pages without LMDB, which does not validate its file and could crash on a damaged page."""
    progress("Checking pages", 0, None)
    faults = find_page_faults(path)
    progress("Checking pages", 1, 1)
    return [
        Finding("record" if fault.is_repairable else "file", f"The file is damaged: {fault.description}.")
        for fault in faults
    ]


def _check_records(
    store_snapshot: LmdbSnapshot, progress: Progress, page_findings: Sequence[Finding] = ()
) -> Verification:
    context = CheckContext(store_snapshot, progress)
    for finding in page_findings:
        context.result.add_finding(finding)
    _check_journal(context)
    content_check, index_check = ContentCheck(context), IndexCheck(context)
    for number, subqueue, entry in check_subqueues(context):
        content_check.add_entry(number, subqueue, entry)
        index_check.add_entry(number, subqueue, entry)
    content_check.check_blobs()
    index_check.check_index()
    check_expiry(context)
    check_schedule(context)
    _check_small_records(context)
    _check_checksums(context)
    return context.finish_checks()


def _check_journal(context: CheckContext) -> None:
    journal = context.snapshot.journal
    lost_commits = [
        (lost_range.commit_count, lost_range.since, lost_range.until) for lost_range in journal.lost_commits
    ]
    repair_state = try_decode(context.snapshot.get("state", REPAIR_STATE_KEY), RepairState)
    for count, since, until in lost_commits + (repair_state.lost_commits if repair_state else []):
        period = format_period(since or until, until)
        context.add_finding(
            "journal", f"The journal is damaged. Confirmed commits that cannot be read: {count:,}, {period}."
        )
    if journal.corrected_count:
        context.add_finding(
            "journal", f"Journal records with a flipped bit, which is corrected: {journal.corrected_count:,}."
        )


def _check_checksums(context: CheckContext) -> None:
    """Read the trees that the other checks skip, which verifies their checksums, and report all mismatches."""
    for tree in TREES:
        if tree not in _FULLY_READ_TREES:
            deque(context.iter_rows(tree), maxlen=0)
    for (tree, key), is_recoverable in context.snapshot.damaged_rows.items():
        remedy = "restores it" if is_recoverable or tree == "mirror" else "moves it to quarantine"
        context.add_finding(
            "record", f"The record {key.hex()} in {tree} does not match its checksum. The node {remedy}."
        )


def _find_uncleared_losses(store_snapshot: Snapshot) -> Iterator[Finding]:
    """Yield the open incidents of message loss. A repaired store is consistent, but must not pass verification."""
    for _, value in store_snapshot.iter_rows("notes", INCIDENTS_NAMESPACE.encode() + b"\0"):
        incident = try_decode(value, Incident)
        if incident and (incident.kind == "journal_damage" or (incident.kind == "damage" and incident.count)):
            lost_ids = [message_id for lost_messages in incident.messages for message_id in lost_messages.get_ids()]
            text = f"{incident.detail} That is incident {incident.number}, which has not been cleared."
            yield Finding("incident", text, ids=lost_ids)


def _check_small_records(context: CheckContext) -> None:
    list(context.iter_records("state", b"r", dict[str, list[Receipt]]))
    list(context.iter_records("notes", b"\0runs", list[tuple[int, int]]))
    for key, value in context.iter_rows(audit.AUDIT_TREE):
        try:
            audit.validate_row(key, value)
        except DECODE_ERRORS:
            context.add_finding("record", f"The audit record {key.hex()} cannot be decoded.")
    for key, value in context.snapshot.iter_rows("notes"):
        try:
            if key.startswith(OBJECTS_NAMESPACE.encode() + b"\0"):
                msgspec.msgpack.decode(value, type=ObjectRecord)
            elif not key.startswith(b"\0"):
                msgspec.msgpack.decode(value)
        except DECODE_ERRORS:
            context.add_finding("record", f"The key-value record {key.hex()} cannot be decoded.")
