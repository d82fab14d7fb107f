"""One session: its links by handle, and the frames that arrive on its channel."""

from typing import Final

from qmgr.errors import QmgrError
from qmgr.protocols.amqp.limits import Resource
from qmgr.protocols.amqp10.consumer_link import ConsumerLink
from qmgr.protocols.amqp10.context import ConnectionContext, Operation
from qmgr.protocols.amqp10.coordinator_link import CoordinatorLink
from qmgr.protocols.amqp10.errors import Condition, ConnectionFailure, LinkFailure, SessionFailure
from qmgr.protocols.amqp10.incoming_link import IncomingLink
from qmgr.protocols.amqp10.link import Link
from qmgr.protocols.amqp10.performatives import (
    RECEIVER,
    Attach,
    Begin,
    Coordinator,
    Detach,
    End,
    Error,
    Flow,
    Transfer,
)
from qmgr.protocols.amqp10.producer_link import ProducerLink
from qmgr.protocols.amqp10.session_writer import WINDOW_SIZE, SessionWriter
from qmgr.protocols.amqp10.unsettled import UnsettledDeliveries

HANDLE_MAX: Final = 4095
#: For the links that the node has refused or detached, and whose handles the client has not freed.
MAX_DETACHED_HANDLES: Final = 256
_LINKS_PER_STEP: Final = 64


class Session:
    """A session that the client has begun. Its methods raise `SessionFailure` or `ConnectionFailure`."""

    def __init__(self, context: ConnectionContext, channel: int, request: Begin) -> None:
        """Reply to `request`. If the token has too many channels, the session is ended at once."""
        self._context = context
        self._writer = SessionWriter(context, channel, request.next_outgoing_id, request.incoming_window)
        self.unsettled_deliveries = UnsettledDeliveries(context, self._writer)
        self._handle_max = min(request.handle_max, HANDLE_MAX)
        self._links: dict[int, Link] = {}
        self._incoming_links: dict[int, IncomingLink] = {}
        self._detached_handles: set[int] = set()
        #: Whether the node has sent its end frame, after which it ignores all frames but the client's end.
        self.is_ended = False
        self._writer.write_performative(
            Begin(
                remote_channel=channel,
                next_outgoing_id=0,
                incoming_window=WINDOW_SIZE,
                outgoing_window=WINDOW_SIZE,
                handle_max=self._handle_max,
            )
        )
        try:
            context.gateway_session.acquire_resource(Resource.CHANNELS)
        except QmgrError as error:
            self.is_ended = True
            self._writer.write_performative(End(Error.from_exception(error)))

    def flush(self) -> None:
        """Apply and write the settlements that have been collected from consecutive frames."""
        self.unsettled_deliveries.flush()
        self._writer.write_deferred_settlements()

    def handle_transfer(self, handle: int, delivery_id: int | None, transfer: Transfer, payload: bytes) -> None:
        """Pass a transfer frame to its link."""
        self._writer.next_incoming_id += 1
        link = self._incoming_links.get(handle)
        if link is None:
            if self._find_link(handle):
                raise SessionFailure(Condition.NOT_ALLOWED, f"A transfer has handle={handle}, which is a receiver.")
            return
        if isinstance(link, CoordinatorLink):
            self.flush()
        try:
            link.receive_transfer(delivery_id, transfer, payload)
        except LinkFailure as error:
            # The results of the earlier messages must precede the detach frame.
            self._context.gateway_session.flush()
            self._fail_link(link, error)

    def handle_flow(self, flow: Flow) -> None:
        """Apply a flow frame to the session, and to its link if it has one."""
        link = None if flow.handle is None else self._find_link(flow.handle)
        self._writer.update_window(flow)
        if link and link.handle in self._links:
            try:
                link.handle_flow(flow)
            except LinkFailure as error:
                self._fail_link(link, error)
        elif flow.echo and flow.handle is None:
            self._writer.write_flow()
        self._writer.run_window_callbacks()

    def handle_attach(self, request: Attach) -> Operation[None]:
        """Attach a link, or refuse it with a null terminus and a detach frame that has the reason."""
        handle = request.handle
        if handle > self._handle_max:
            raise ConnectionFailure(Condition.FRAMING_ERROR, f"handle={handle} exceeds handle-max={self._handle_max}.")
        if handle in self._links or handle in self._detached_handles:
            raise SessionFailure(Condition.HANDLE_IN_USE, f"An attach has handle={handle}, which is in use.")
        if len(self._detached_handles) >= MAX_DETACHED_HANDLES:
            raise SessionFailure(
                Condition.RESOURCE_LIMIT_EXCEEDED,
                f"The client has not replied to the detach frames of {len(self._detached_handles)} links.",
            )
        try:
            self._context.gateway_session.acquire_resource(Resource.CHANNELS)
        except QmgrError as error:
            self._refuse_link(request, error)
            return
        link = self._links[handle] = self._create_link(request)
        try:
            self._writer.write_performative((yield from link.attach(request)))
        except (QmgrError, LinkFailure) as error:
            self._remove_link(link, is_clean=False)
            self._refuse_link(request, error)
            return
        if isinstance(link, IncomingLink):
            self._incoming_links[handle] = link
        link.start()

    def handle_detach(self, request: Detach) -> Operation[None]:
        """Detach a link, and reply once its messages have been stored or settled."""
        gateway_session = self._context.gateway_session
        gateway_session.flush()
        link = self._find_link(request.handle)
        if link is None:
            self._detached_handles.remove(request.handle)
            return
        self._remove_link(link, is_clean=request.error is None)
        reply = Detach(link.handle, request.closed)
        try:
            if request.closed:
                yield from link.close_terminus()
        except QmgrError as error:
            reply.error = Error.from_exception(error)
        gateway_session.flush()
        self._writer.write_performative(reply)

    def end(self, error: Exception | None = None, *, is_clean: bool) -> Operation[None]:
        """Stop the links, and write the end frame with `error`. Further calls do nothing."""
        if not self.is_ended:
            if error:
                self._context.log_error("amqp channel closed", error)
            yield from self.stop_links(is_clean=is_clean)
            self.is_ended = True
            self._context.gateway_session.release_resource(Resource.CHANNELS)
            self._writer.write_performative(End(Error.from_exception(error) if error else None))

    def stop_links(self, *, is_clean: bool) -> Operation[None]:
        """Report the results of the earlier frames, and stop all links with no detach frames."""
        self.flush()
        self._context.gateway_session.flush()
        while self._links:
            self._remove_link(next(reversed(self._links.values())), is_clean=is_clean)
            if not len(self._links) % _LINKS_PER_STEP:
                yield False
        self._context.gateway_session.flush()

    def _create_link(self, request: Attach) -> Link:
        arguments = (self._context, self._writer, request.handle, self._fail_link)
        if request.role == RECEIVER:
            return ConsumerLink(*arguments, self.unsettled_deliveries)
        return CoordinatorLink(*arguments) if isinstance(request.target, Coordinator) else ProducerLink(*arguments)

    def _find_link(self, handle: int) -> Link | None:
        """Return the link `handle`, or None if the node has detached it and the client may not know yet."""
        link = self._links.get(handle)
        if link is None and handle not in self._detached_handles:
            raise SessionFailure(Condition.UNATTACHED_HANDLE, f"No link has handle={handle}.")
        return link

    def _remove_link(self, link: Link, *, is_clean: bool) -> None:
        del self._links[link.handle]
        self._incoming_links.pop(link.handle, None)
        link.stop(is_clean=is_clean)
        self._context.gateway_session.release_resource(Resource.CHANNELS)

    def _refuse_link(self, request: Attach, error: Exception) -> None:
        reply = Attach(request.name, request.handle, not request.role, initial_delivery_count=0)
        try:
            self._writer.write_performative(reply)
        except LinkFailure as size_error:
            raise SessionFailure(size_error.condition, str(size_error)) from None
        self._write_detach(request.handle, error)

    def _fail_link(self, link: Link, error: Exception) -> None:
        if self._links.get(link.handle) is link:
            self._writer.write_deferred_settlements()
            self._remove_link(link, is_clean=False)
            self._write_detach(link.handle, error)

    def _write_detach(self, handle: int, error: Exception) -> None:
        self._context.log_error("amqp link detached", error)
        self._detached_handles.add(handle)
        self._writer.write_performative(Detach(handle, closed=True, error=Error.from_exception(error)))
