"""When a certificate is renewed, and when its renewal counts as failing."""

from dataclasses import dataclass
from typing import Final, Self

from qmgr.tls.identity import Identity

RENEWAL_FRACTION: Final = 2 / 3
MAX_CHECK_INTERVAL: Final = 300.0
MAX_REPLY_TIMEOUT: Final = 3600.0
_MIN_LIFETIME: Final = 5.0


@dataclass(frozen=True)
class RenewalSchedule:
    """The times for one certificate. `renew_at` is in Unix seconds, and the others are durations in seconds."""

    renew_at: float
    #: The time between two checks of the wall clock, and between two attempts.
    check_interval: float
    #: A renewal that has taken longer than this is failing.
    reply_timeout: float

    @classmethod
    def from_identity(cls, identity: Identity, configured_lifetime: float) -> Self:
        """Return the schedule of `identity`. A certificate that outlasts `configured_lifetime` is renewed by that."""
        lifetime = max(min(identity.expires_at - identity.issued_at, configured_lifetime), _MIN_LIFETIME)
        return cls(
            min(identity.issued_at + lifetime * RENEWAL_FRACTION, identity.expires_at),
            min(lifetime / 20, MAX_CHECK_INTERVAL),
            get_reply_timeout(lifetime),
        )


def get_reply_timeout(lifetime: float) -> float:
    """Return the seconds after which the renewal of a certificate that lasts `lifetime` seconds is failing."""
    return min(lifetime / 9, MAX_REPLY_TIMEOUT)
