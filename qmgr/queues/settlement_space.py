"""The space check for a request that settles messages."""

from collections.abc import Sequence

from qmgr.api.messaging import Settlement, Verdict
from qmgr.errors import NoSpace
from qmgr.queues.leases import LeaseTable
from qmgr.queues.registry import QueueRegistry


def require_settlement_space(
    queues: QueueRegistry, settlements: Sequence[tuple[LeaseTable, Settlement]], *, is_atomic: bool
) -> None:
    """Raise `NoSpace` if the retries, failures and cancellations in `settlements` do not fit.

    Their leases then continue. Unless `is_atomic`, the acks and releases are applied before raising, so that a full
    store drains.
    """
    sizes = [size for leases, settlement in settlements for size in leases.estimate_sizes(settlement)]
    if not sizes:
        return
    try:
        queues.require_change_space(sum(sizes))
    except NoSpace:
        for leases, settlement in () if is_atomic else settlements:
            if settlement.verdict in (Verdict.ACK, Verdict.RELEASE):
                leases.apply_settlement(settlement)
        raise
