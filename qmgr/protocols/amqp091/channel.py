"""One channel: dispatches its methods, and handles transactions and closing."""

from collections.abc import Callable
from typing import Any, Final

from pamqp.base import Frame as Method
from pamqp.commands import Basic, Channel, Confirm, Exchange, Queue, Tx

from qmgr.errors import PreconditionFailed, QmgrError, QuotaExceeded, StoreFailed
from qmgr.protocols.amqp.gateway import Gateway
from qmgr.protocols.amqp.session import GatewaySession
from qmgr.protocols.amqp091.consuming import ChannelConsumers
from qmgr.protocols.amqp091.context import ChannelContext
from qmgr.protocols.amqp091.declarations import Declarations
from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode, format_reply_text, get_reply_code
from qmgr.protocols.amqp091.frames import METHOD_FRAME, Frame
from qmgr.protocols.amqp091.handshake import ClientSettings
from qmgr.protocols.amqp091.methods import encode_method, get_method_name
from qmgr.protocols.amqp091.publishing import ChannelPublisher
from qmgr_channels.output_buffer import OutputBuffer

_PUBLISH_ID: Final = Basic.Publish.index.to_bytes(4)
_ACK_ID: Final = Basic.Ack.index.to_bytes(4)
_ACK_SIZE: Final = 13


class AmqpChannel:
    """A channel from channel.open until both sides have closed it. After an error, its frames are discarded."""

    def __init__(
        self, number: int, gateway: Gateway, session: GatewaySession, settings: ClientSettings, output: OutputBuffer
    ) -> None:
        self.context = ChannelContext(number, gateway, session, settings, output, self.fail)
        self.publisher = ChannelPublisher(self.context)
        self.declarations = Declarations(self.context)
        self.consumers = ChannelConsumers(self.context, self.declarations.resolve_queue_name)

    def handle_message_frames(self, frames: list[Frame], start_index: int) -> int:
        """Handle this channel's publishes and acks from `start_index` on, and return the index after them.

        It also returns when the session must wait. Raises `ProtocolError`.
        """
        context, publisher = self.context, self.publisher
        own_number, session, frame_count = context.number, context.session, len(frames)
        index = start_index
        method_class: type[Method] = Basic.Publish
        try:
            while index < frame_count and context.is_open:
                frame_type, channel_number, payload = frames[index]
                if frame_type != publisher.expected_frame_type or channel_number != own_number:
                    break
                if frame_type != METHOD_FRAME:
                    index += 1
                    if publisher.receive_content(payload) and session.is_waiting:
                        break
                elif payload.startswith(_PUBLISH_ID):
                    index += 1
                    publisher.begin_message(payload)
                else:
                    ack_payloads = _list_acks(frames, index)
                    if ack_payloads:
                        index += len(ack_payloads)
                        method_class = Basic.Ack
                        self.consumers.accept_deliveries(ack_payloads)
                    break
        except QmgrError as error:
            self._fail_after_flush(error, method_class)
        return index

    def handle_method(self, method: Method) -> None:
        """Handle a method other than publish, ack and those that open and close. Raises `ProtocolError`."""
        handler = _HANDLERS.get(type(method))
        if handler is None:
            reason = f"A client may not send {get_method_name(type(method))} on channel {self.context.number}."
            raise ProtocolError(ReplyCode.COMMAND_INVALID, reason)
        try:
            if not isinstance(method, (Basic.Nack, Basic.Reject)):
                # An earlier publish may fail and close the channel, and the method must then have no effect.
                self.context.session.flush()
                self._require_no_pending_get(method)
            if self.context.is_open:
                handler(self, method)
        except QmgrError as error:
            self._fail_after_flush(error, type(method))

    def _require_no_pending_get(self, method: Method) -> None:
        if self.consumers.has_pending_get:
            raise QuotaExceeded(
                f"{get_method_name(type(method))} arrived while a basic.get waits for the client to read its output. "
                "Wait for each reply before sending the channel's next request."
            )

    def _fail_after_flush(self, error: QmgrError, method_class: type[Method]) -> None:
        """Send the results of the earlier publishes, and then close the channel with `error`."""
        if isinstance(error, StoreFailed):
            raise error
        self.context.session.flush()
        self.fail(error, method_class)

    def fail(self, error: QmgrError, method_class: type[Method]) -> None:
        """Send channel.close with `error`, which a method of `method_class` caused. Further calls do nothing."""
        context = self.context
        if not context.is_open:
            return
        self.release_resources()
        reply_code = get_reply_code(error)
        class_id, method_id = divmod(method_class.index, 1 << 16)
        reply_text = format_reply_text(reply_code, str(error))
        fields = {"reply_code": reply_code, "reply_text": reply_text, "class_id": class_id, "method_id": method_id}
        context.output.write(encode_method(context.number, Channel.Close, **fields))
        context.log_error("amqp channel closed", error)

    def release_resources(self) -> None:
        """Roll back, cancel the consumers and requeue the unacked messages. Nothing is sent afterwards."""
        if self.context.is_open:
            self.context.is_open = False
            self._discard_transaction()
            self.publisher.discard_partial_message()
            self.consumers.close()

    def drop_messages(self) -> None:
        """Free the messages that the channel holds, because its connection has ended."""
        self.context.is_open = False
        self.context.transaction = None
        self.publisher.drop_messages()
        self.consumers.drop_messages()

    def _change_flow(self, method: Channel.Flow) -> None:
        if not method.active:
            reason = "channel.flow with active=false is not implemented. Use basic.qos or basic.cancel."
            raise ProtocolError(ReplyCode.NOT_IMPLEMENTED, reason)
        self.context.send_method(Channel.FlowOk, active=True)

    def _select_confirms(self, method: Confirm.Select) -> None:
        if self.context.is_transactional:
            raise PreconditionFailed("Cannot switch a channel from tx mode to confirm mode.")
        self.publisher.enable_confirms()
        self.context.send_reply(method, Confirm.SelectOk)

    def _select_transactions(self, method: Tx.Select) -> None:
        if self.publisher.is_confirming:
            raise PreconditionFailed("Cannot switch a channel from confirm mode to tx mode.")
        self.context.is_transactional = True
        self.context.send_method(Tx.SelectOk)

    def _commit(self, method: Tx.Commit) -> None:
        def handle_result(error: QmgrError | None) -> None:
            if error:
                self.fail(error, Tx.Commit)
            else:
                self.consumers.commit_settlements()
                self.publisher.end_transaction(is_committed=True)
                self.context.send_method(Tx.CommitOk)

        self._require_transactional(method)
        transaction, self.context.transaction = self.context.transaction, None
        if transaction:
            transaction.commit(handle_result)
        else:
            handle_result(None)

    def _roll_back(self, method: Tx.Rollback) -> None:
        self._require_transactional(method)
        self._discard_transaction()
        self.context.send_method(Tx.RollbackOk)

    def _require_transactional(self, method: Method) -> None:
        if not self.context.is_transactional:
            raise PreconditionFailed(f"{get_method_name(type(method))} requires tx.select on the channel.")

    def _discard_transaction(self) -> None:
        transaction, self.context.transaction = self.context.transaction, None
        if transaction:
            transaction.roll_back()
        self.consumers.roll_back_settlements()
        self.publisher.end_transaction(is_committed=False)


def _list_acks(frames: list[Frame], start_index: int) -> list[bytes]:
    """Return the payloads of the consecutive basic.ack frames of one channel from `start_index` on."""
    payloads = []
    own_number = frames[start_index][1]
    for index in range(start_index, len(frames)):
        frame_type, channel_number, payload = frames[index]
        if (
            frame_type != METHOD_FRAME
            or channel_number != own_number
            or len(payload) != _ACK_SIZE
            or payload[:4] != _ACK_ID
        ):
            break
        payloads.append(payload)
    return payloads


_HANDLERS: Final[dict[type[Method], Callable[[AmqpChannel, Any], None]]] = {
    Channel.Flow: AmqpChannel._change_flow,
    Confirm.Select: AmqpChannel._select_confirms,
    Tx.Select: AmqpChannel._select_transactions,
    Tx.Commit: AmqpChannel._commit,
    Tx.Rollback: AmqpChannel._roll_back,
    Exchange.Declare: lambda channel, method: channel.declarations.declare_exchange(method),
    Exchange.Delete: lambda channel, method: channel.declarations.delete_exchange(method),
    Exchange.Bind: lambda channel, method: channel.declarations.change_exchange_binding(method),
    Exchange.Unbind: lambda channel, method: channel.declarations.change_exchange_binding(method),
    Queue.Declare: lambda channel, method: channel.declarations.declare_queue(method),
    Queue.Delete: lambda channel, method: channel.declarations.delete_queue(method),
    Queue.Purge: lambda channel, method: channel.declarations.purge_queue(method),
    Queue.Bind: lambda channel, method: channel.declarations.change_queue_binding(method),
    Queue.Unbind: lambda channel, method: channel.declarations.change_queue_binding(method),
    Basic.Qos: lambda channel, method: channel.consumers.set_prefetch_limit(method),
    Basic.Consume: lambda channel, method: channel.consumers.start_consumer(method),
    Basic.Cancel: lambda channel, method: channel.consumers.cancel_consumer(method),
    # Some clients answer the node's basic.cancel, although that has the flag no-wait.
    Basic.CancelOk: lambda channel, method: None,
    Basic.Get: lambda channel, method: channel.consumers.get_message(method),
    Basic.Nack: lambda channel, method: channel.consumers.reject_deliveries(method),
    Basic.Reject: lambda channel, method: channel.consumers.reject_deliveries(method),
    Basic.Recover: lambda channel, method: channel.consumers.recover_deliveries(method),
    Basic.RecoverAsync: lambda channel, method: channel.consumers.recover_deliveries(method),
}
