"""The link on which a client declares and discharges its local transactions."""

from typing import Final

from qmgr.codecs.amqp10_types import decode_value, skip_value
from qmgr.codecs.values import DecodeError
from qmgr.errors import QmgrError
from qmgr.protocols.amqp10.composites import Composite, decode_composite
from qmgr.protocols.amqp10.context import Operation
from qmgr.protocols.amqp10.errors import AmqpError, Condition, LinkFailure, get_condition
from qmgr.protocols.amqp10.incoming_link import IncomingLink
from qmgr.protocols.amqp10.performatives import (
    RECEIVER,
    TRANSACTION_COMMAND,
    Accepted,
    Attach,
    Coordinator,
    Declare,
    Declared,
    DeliveryState,
    Discharge,
    Error,
    Rejected,
)

CAPABILITIES: Final = ("amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn")
_VALUE_SECTION_DESCRIPTORS: Final = (0x77, "amqp:amqp-value:*", "amqp:value:*")
#: A message has at most this many sections before its body.
_MAX_LEADING_SECTIONS: Final = 5


class CoordinatorLink(IncomingLink):
    """A link whose target is the transaction coordinator. Detaching it rolls back its open transactions."""

    def attach(self, request: Attach) -> Operation[Attach]:
        yield from ()
        return self._build_reply(request, Coordinator(CAPABILITIES))

    def stop(self, *, is_clean: bool) -> None:
        super().stop(is_clean=is_clean)
        self._context.transactions.roll_back_transactions(self)

    def close_terminus(self) -> Operation[None]:
        yield from ()

    def _receive_message(self, delivery_id: int, is_settled: bool, state: DeliveryState | None, payload: bytes) -> None:
        if is_settled:
            raise LinkFailure(Condition.ILLEGAL_STATE, "A transaction command must be sent unsettled.")

        def write_state(reply: Composite) -> None:
            if not self._is_stopped:
                self._writer.write_settlements(RECEIVER, [delivery_id], reply.encode())

        def write_result(error: Exception | None) -> None:
            write_state(Rejected(Error.from_exception(error)) if error else Accepted())

        def write_commit_result(error: Exception | None) -> None:
            if error:
                # Qpid JMS reports the rollback condition as an in-doubt commit, and any other one as a rollback.
                condition = get_condition(error) if self._context.is_qpid_jms else Condition.TRANSACTION_ROLLBACK
                error = AmqpError(condition, f"The transaction was rolled back. {error}")
                self._context.log_error("amqp commit failed", error)
            write_result(error)

        transactions = self._context.transactions
        try:
            command = _decode_command(payload)
            if isinstance(command, Discharge) and command.fail:
                transactions.pop_transaction(command.txn_id).roll_back()
                write_result(None)
            elif isinstance(command, Discharge):
                transactions.pop_transaction(command.txn_id).commit(write_commit_result)
            elif command.global_id is None:
                write_state(Declared(transactions.declare_transaction(self).transaction_id))
            else:
                raise LinkFailure(Condition.NOT_IMPLEMENTED, "Distributed (XA) transactions are not supported.")
        except (LinkFailure, QmgrError) as error:
            write_result(error)


def _decode_command(payload: bytes) -> Declare | Discharge:
    """Return the command in the amqp-value section of the message `payload`. Raises `DecodeError`."""
    offset = 0
    for _ in range(_MAX_LEADING_SECTIONS + 1):
        if payload[offset : offset + 2] not in (b"\x00\x53", b"\x00\x80", b"\x00\xa3"):
            break
        descriptor, value_offset = decode_value(payload, offset + 1)
        if descriptor in _VALUE_SECTION_DESCRIPTORS:
            command: Declare | Discharge = decode_composite(payload, value_offset, TRANSACTION_COMMAND)[0]
            return command
        offset = skip_value(payload, value_offset)
    raise DecodeError("A message to the coordinator must have an amqp-value section with a declare or a discharge.")
