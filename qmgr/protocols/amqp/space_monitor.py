"""Tells a client when the node has no space for its publishes, and when it has again."""

from typing import Final

from qmgr.api.limits import SEGMENT_TARGET
from qmgr.client.targets import TargetOptions, validate_target
from qmgr.errors import NoSpace, QmgrError
from qmgr.handlers.targets import require_capacity, resolve_target
from qmgr.protocols.amqp.context import ConnectionContext
from qmgr.protocols.amqp.interfaces import SessionListener

#: Seconds between the checks of a blocked connection.
CHECK_INTERVAL: Final = 0.5


class SpaceMonitor:
    """The blocked state of one connection. It is advisory: the node keeps reading, since acks are what frees space."""

    def __init__(self, context: ConnectionContext, listener: SessionListener) -> None:
        self._context = context
        self._listener = listener
        self._target_options: TargetOptions | None = None
        self._timer = context.create_timer(self._check_space)

    def block_connection(self, target_options: TargetOptions, error: NoSpace) -> None:
        """Report the connection as blocked until a full batch fits in the destinations of `target_options`."""
        self._target_options = target_options
        if self._context.record.blocked_reason is None:
            self._context.record.blocked_reason = str(error)
            self._timer.schedule_after(CHECK_INTERVAL)
            self._listener.set_blocked(str(error))

    def _check_space(self) -> None:
        context = self._context.broker.context
        assert self._target_options
        try:
            resolved_target = resolve_target(context, validate_target(self._target_options), self._context.session)
            require_capacity(context.queues, resolved_target, 1, SEGMENT_TARGET)
        except NoSpace:
            self._timer.schedule_after(CHECK_INTERVAL)
            return
        except QmgrError:
            # The next publish reports any other error.
            pass
        self._context.record.blocked_reason = None
        self._listener.set_blocked(None)
