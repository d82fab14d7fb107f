"""Checks in a daemon's system-call trace that a reply follows the sync of its commit."""

import os
from pathlib import Path
from types import SimpleNamespace

from qmgr.store.files import DATA_FILE
from tests.harness import wait_until
from tests.harness.syscalls import read_traced_calls

READ_CALLS, SYNC_CALLS = ("read", "recvfrom"), ("fsync", "fdatasync")
#: The delay keeps every commit off the event loop's thread.
SLOW_SYNC_OPTIONS = ("-e", "inject=fdatasync:delay_enter=20ms")


def stop_and_read_trace(node, trace_path):
    """Stop `node`, which was launched with `build_io_trace_prefix(trace_path)`, and return its trace."""
    flags_by_descriptor = {
        int(link.name): int((link.parent.parent / "fdinfo" / link.name).read_text().split()[3], 8)
        for link in Path(f"/proc/{node.process.pid}/fd").iterdir()
        if str(node.data) in os.path.realpath(link)
    }
    node.stop()
    wait_until(lambda: f"{node.process.pid} +++ exited" in " ".join(trace_path.read_text()[-500:].split()))
    # LMDB writes the page that commits a transaction through an O_DSYNC descriptor, which needs no sync call.
    dsync_descriptors = {descriptor for descriptor, flags in flags_by_descriptor.items() if flags & os.O_DSYNC}
    return SimpleNamespace(
        calls=read_traced_calls(trace_path), data_directory=str(node.data), dsync_descriptors=dsync_descriptors
    )


def find_request(trace, marker):
    received_by_socket = {}
    for call in trace.calls:
        if call.name in READ_CALLS and not call.target.startswith("/"):
            received_by_socket[call.target] = received_by_socket.get(call.target, b"")[-len(marker) :] + call.data
            if marker in received_by_socket[call.target]:
                return call
    raise AssertionError(f"the trace has no request with {marker}")


def assert_synced_before_reply(trace, request_marker, stored_marker, is_reply=lambda data: True):
    """Assert that the commit which stores a request, and every write before that commit, is synced before the reply."""
    request = find_request(trace, request_marker)
    output_calls = [call for call in trace.calls if call.name not in READ_CALLS]
    reply = next(
        call
        for call in output_calls
        if call.start > request.end and call.target == request.target and is_reply(call.data)
    )
    store_calls = [call for call in output_calls if call.target.startswith(trace.data_directory)]
    syncs = [call for call in store_calls if call.name in SYNC_CALLS and call.end < reply.start]
    writes = [call for call in store_calls if call.name not in SYNC_CALLS and request.end < call.start < reply.start]
    marker_writes = [call for call in writes if stored_marker in call.data]
    assert marker_writes, f"{stored_marker} had not been written"

    def find_sync(write):
        sync = next((sync for sync in syncs if sync.target == write.target and sync.start > write.end), None)
        assert sync, f"a write to {write.target} had not been synced"
        return sync

    marker_write = marker_writes[0]
    commit_sync = find_sync(marker_write)
    for write in writes:
        # Another thread may have begun a later commit, which the reply does not depend on.
        is_in_commit = write.thread == marker_write.thread and write.start < commit_sync.end
        if (is_in_commit or write.start < marker_write.start) and write.descriptor not in trace.dsync_descriptors:
            find_sync(write)
    if marker_write.target.endswith(DATA_FILE):
        meta_writes = [call for call in writes if call.descriptor in trace.dsync_descriptors]
        assert any(commit_sync.end < call.start <= call.end < reply.start for call in meta_writes), (
            "LMDB had not committed"
        )
