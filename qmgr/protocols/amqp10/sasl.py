"""The server's side of the SASL exchange. The only mechanism is PLAIN, with a token's name and secret."""

from typing import Final

from qmgr.errors import Unauthorized
from qmgr.protocols.amqp.gateway import Gateway
from qmgr.protocols.amqp10.composites import Composite
from qmgr.protocols.amqp10.errors import Condition, ConnectionFailure
from qmgr.protocols.amqp10.performatives import (
    SaslChallenge,
    SaslCode,
    SaslInit,
    SaslMechanisms,
    SaslOutcome,
    SaslResponse,
)
from qmgr.server.authentication import Identity

PLAIN: Final = "PLAIN"
MECHANISMS: Final = SaslMechanisms((PLAIN,))
FAILURE_OUTCOME: Final = SaslOutcome(SaslCode.AUTHENTICATION_FAILED)


class SaslServer:
    """Authenticates one connection."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._has_sent_challenge = False
        #: Set once the client has authenticated.
        self.identity: Identity | None = None

    def handle_frame(self, frame: Composite) -> Composite:
        """Return the reply to `frame`. Raises `Unauthorized` or `ConnectionFailure` if the exchange has failed."""
        if isinstance(frame, SaslInit) and not self._has_sent_challenge:
            if frame.mechanism != PLAIN:
                raise Unauthorized(f"The SASL mechanism {frame.mechanism!r:.64} is not supported. Use {PLAIN}.")
            if not frame.initial_response:
                self._has_sent_challenge = True
                return SaslChallenge(b"")
            response = frame.initial_response
        elif isinstance(frame, SaslResponse) and self._has_sent_challenge:
            response = frame.response
        else:
            raise ConnectionFailure(Condition.ILLEGAL_STATE, f"Unexpected {frame.type_name} in the SASL exchange.")
        parts = response.split(b"\0")
        if len(parts) != 3 or parts[0] not in (b"", parts[1]):
            raise Unauthorized("Invalid SASL PLAIN response: expected no other identity, a user name and a password.")
        self.identity = self._gateway.authenticate(parts[1].decode(errors="replace"), parts[2])
        return SaslOutcome(SaslCode.OK)
