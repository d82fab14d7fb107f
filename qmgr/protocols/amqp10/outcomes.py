"""Maps the outcomes with which a client settles a delivery to those of the gateway."""

from typing import Final, NamedTuple

from qmgr.protocols.amqp.interfaces import Outcome
from qmgr.protocols.amqp10.performatives import Accepted, DeliveryOutcome, Modified, Rejected


class Settlement(NamedTuple):
    """An outcome of the gateway, with the reason for a rejection."""

    outcome: Outcome
    reason: str | None = None


ACCEPT: Final = Settlement(Outcome.ACCEPT)
RELEASE: Final = Settlement(Outcome.RELEASE)
REQUEUE: Final = Settlement(Outcome.REQUEUE)


def convert_outcome(outcome: DeliveryOutcome | None) -> Settlement:
    """Return the settlement for `outcome`. A delivery that is settled with no outcome is requeued."""
    if isinstance(outcome, Accepted):
        return ACCEPT
    if isinstance(outcome, Rejected):
        error = outcome.error
        return Settlement(Outcome.REJECT, (error.description or error.condition) if error else "rejected by the client")
    if outcome is None:
        return REQUEUE
    if isinstance(outcome, Modified) and outcome.undeliverable_here:
        # A requeued message would return to the same link, which the outcome forbids.
        return Settlement(Outcome.REJECT, "the client settled it as undeliverable-here")
    return REQUEUE if isinstance(outcome, Modified) and outcome.delivery_failed else RELEASE
