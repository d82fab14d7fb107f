"""Shrinks the steps of long operations, so that a few messages take several loop iterations."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

STEP_LIMITS = [
    "qmgr.fleet.reporter.MAX_SCANNED_ENTRIES",
    "qmgr.handlers.message_admin.SLICE_SIZE",
    "qmgr.handlers.message_scan.SLICE_SIZE",
    "qmgr.handlers.settlement.SLICE_SIZE",
    "qmgr.queues.dispatch_result.MAX_GET_BATCHES",
    "qmgr.queues.expiry._MAX_ENTRIES_PER_ITERATION",
    "qmgr.queues.leases._MAX_REVOCATIONS_PER_ITERATION",
    "qmgr.queues.local._MAX_ENTRIES_PER_ITERATION",
    "qmgr.queues.rerouting.MAX_ENTRIES_PER_ITERATION",
    "qmgr.queues.retention._MAX_ENTRIES_PER_ITERATION",
    "qmgr.queues.send_subqueue.MAX_ENTRIES_PER_STEP",
    "qmgr.queues.send_subqueue._CONFIRMED_ENTRIES_PER_STEP",
    "qmgr.queues.transmission._MAX_SKIPPED_ENTRIES",
    "qmgr_channels.sender.ENTRY_BUDGET",
    "qmgr_channels.wire.MAX_TRANSFERS_PER_FRAME",
]


@contextmanager
def limit_steps(entry_count):
    """Have each step handle about `entry_count` entries, and each iteration one frame of each kind of input."""
    values = dict.fromkeys(STEP_LIMITS, entry_count) | {
        "qmgr.queues.dispatch.SCAN_LIMIT": 16 * entry_count + 1,
        "qmgr.queues.outcomes._RECEIPT_MESSAGE_BYTES": 64 * entry_count,
        "qmgr.store.blob_digests.STEP_BYTES": entry_count << 15,
        "qmgr_channels.input_scheduler.TIME_SLICE": 0,
    }
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(patch(name, value))
        yield
