"""Converts a handler's result or exception into the outcome that is sent to the node."""

import logging
import random
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Final

from qmgr.api.messaging import Verdict
from qmgr.client.message import Message
from qmgr.client.prepared import Outgoing, PreparedPut, prepare_messages
from qmgr.client.targets import Options, TargetOptions, build_reply_target, build_route_target
from qmgr.errors import BadRequest
from qmgr.worker.results import Publication, Reply, Retry
from qmgr_channels.envelope import MAX_BODY

INITIAL_BACKOFF: Final = 1.0
MAX_BACKOFF: Final = 300.0


@dataclass(frozen=True, slots=True, eq=False)
class Outcome:
    """How to settle a message, and the puts to commit with that settlement."""

    verdict: Verdict
    reason: str | None = None
    delay: float = 0.0
    puts: Sequence[PreparedPut] = ()


PROCESSED: Final = Outcome(Verdict.ACK)
RELEASED: Final = Outcome(Verdict.RELEASE)
NOTHING_TO_PUBLISH: Final = Outcome(Verdict.CANCEL, "its handler had nothing to publish")


def log_event(level: int, event: str, error: BaseException | None = None, **fields: object) -> None:
    """Log `event` with `fields`, and with the traceback of `error` if there is one."""
    logging.getLogger("qmgr").log(level, event, exc_info=error, extra={"fields": fields})


def compute_backoff(attempt: int) -> float:
    """Return the delay in seconds before the retry that follows delivery number `attempt`."""
    # The jitter spreads out the retries of messages that arrived together.
    return min(INITIAL_BACKOFF * 2.0 ** min(attempt - 1, 30), MAX_BACKOFF) * random.uniform(0.8, 1.0)


def outcome_from_exception(message: Message, error: BaseException) -> Outcome:
    """Return the outcome for a handler that raised `error`. Anything but `Retry` is logged, and fails `message`."""
    # A task group wraps the exceptions of its tasks.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, Retry):
        delay = compute_backoff(message.attempt) if error.delay is None else error.delay
        return Outcome(Verdict.RETRY, error.reason or "its handler raised Retry", delay)
    reason = "".join(traceback.format_exception_only(error)).strip()
    fields = {"id": message.id, "class": message.message_class, "attempt": message.attempt, "reason": reason}
    log_event(logging.ERROR, "handler failed", error, **fields)
    return Outcome(Verdict.FAIL, reason)


def outcome_from_result(message: Message, result: object, system: str, is_outgoing: bool) -> Outcome:
    """Return the outcome for a handler of `system` that returned `result`. A generator is run to its end.

    Raises `BadRequest` or `TooLarge` for an invalid publication.
    """
    if result is None:
        return NOTHING_TO_PUBLISH if is_outgoing else PROCESSED
    items = result if isinstance(result, Iterable) and not isinstance(result, (str, bytes, dict)) else [result]
    publications = [_resolve_publication(message, item, system, is_outgoing) for item in items]
    # The node checks max_message_size, which a reload can change while the worker runs.
    puts = [
        prepare_messages(target_options, [publication for _, publication in group], {}, MAX_BODY)
        for target_options, group in groupby(publications, lambda pair: pair[0])
    ]
    return Outcome(Verdict.ACK, puts=puts) if puts else outcome_from_result(message, None, system, is_outgoing)


def _resolve_publication(
    message: Message, item: object, system: str, is_outgoing: bool
) -> tuple[TargetOptions, Outgoing]:
    if not isinstance(item, Publication):
        raise BadRequest(f"A handler must return or yield qmgr.Publication or qmgr.Reply, not {type(item).__name__}.")
    options: Options = item.options.copy()
    if not isinstance(item, Reply):
        return build_route_target(item.message_class, system, item.recipient, options), Outgoing(item.body, options)
    if is_outgoing:
        raise BadRequest("A registration has no source to reply to. Return a qmgr.Publication instead.")
    return build_reply_target(message, item.message_class, options), Outgoing(item.body, options)
