"""The values that a handler can return, and the exception that requests a retry."""

from datetime import timedelta
from typing import Unpack

from qmgr.api.limits import MAX_DURATION
from qmgr.client.prepared import Body
from qmgr.client.targets import Duration, Options, Recipient, to_seconds
from qmgr.errors import BadRequest


class Retry(Exception):
    """Raise it in a handler to have the message redelivered after `delay`.

    Without `delay`, the backoff starts at about a second and doubles with each attempt, up to five minutes. The number
    of attempts is unlimited. `trace` shows `reason`, on the origin node too.
    """

    def __init__(self, delay: Duration | None = None, reason: str | None = None) -> None:
        if delay is not None and not (
            isinstance(delay, (int, float, timedelta)) and 0 <= to_seconds(delay) <= MAX_DURATION
        ):
            raise BadRequest(f"Invalid delay={delay!r}: expected seconds or a timedelta. Pass text as `reason=`.")
        super().__init__(delay, reason)
        self.delay = None if delay is None else to_seconds(delay)
        self.reason = None if reason is None else str(reason)


class Publication:
    """A message that a handler returns or yields. The parameters are those of `Client.publish`.

    The app's system publishes it in the same commit that acknowledges the handler's message.
    """

    def __init__(
        self, message_class: str, body: Body, *, recipient: Recipient = None, **options: Unpack[Options]
    ) -> None:
        self.message_class = message_class
        self.body = body
        self.recipient = recipient
        self.options = options


class Reply(Publication):
    """A publication that replies to the handler's message, and is sent only to that message's source.

    `message_class` needs a route of its own.
    """

    def __init__(self, message_class: str, body: Body, **options: Unpack[Options]) -> None:
        super().__init__(message_class, body, **options)
