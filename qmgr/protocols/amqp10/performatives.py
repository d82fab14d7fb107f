"""The composite types of the transport, messaging, transaction and security layers of AMQP 1.0, in wire order."""

from enum import IntEnum
from typing import Annotated, Final

from qmgr.protocols.amqp10.composites import (
    BINARY,
    BOOLEAN,
    STRING,
    SYMBOL,
    UBYTE,
    ULONG,
    USHORT,
    AnyValue,
    Composite,
    Flag,
    Number,
    OptionalNumber,
    OptionalString,
    SymbolMap,
    Symbols,
    create_choice_type,
)
from qmgr.protocols.amqp10.errors import get_condition

MAX_UINT: Final = (1 << 32) - 1
#: The values of the field `role`.
SENDER: Final = False
RECEIVER: Final = True
#: An error's description is truncated to this many bytes, so that its frame fits in the smallest frame size.
MAX_DESCRIPTION_SIZE: Final = 384


class SenderSettleMode(IntEnum):
    """Whether the deliveries of a link are settled when they are sent."""

    UNSETTLED = 0
    SETTLED = 1
    MIXED = 2


class SaslCode(IntEnum):
    """The result of authentication."""

    OK = 0
    AUTHENTICATION_FAILED = 1


class Error(Composite):
    code = 0x1D
    type_name = "error"
    condition: Annotated[str, SYMBOL]
    description: OptionalString = None
    info: SymbolMap = None

    @classmethod
    def from_exception(cls, error: Exception) -> "Error":
        """Return the condition and the text of `error`."""
        description = str(error).encode(errors="replace")[:MAX_DESCRIPTION_SIZE].decode(errors="ignore")
        return cls(get_condition(error), description)


OptionalError = Annotated[Error | None, create_choice_type(Error)]


class Received(Composite):
    code = 0x23
    type_name = "received"
    section_number: Number
    section_offset: Annotated[int, ULONG]


class Accepted(Composite):
    code = 0x24
    type_name = "accepted"


class Rejected(Composite):
    code = 0x25
    type_name = "rejected"
    error: OptionalError = None


class Released(Composite):
    code = 0x26
    type_name = "released"


class Modified(Composite):
    code = 0x27
    type_name = "modified"
    delivery_failed: Flag = False
    undeliverable_here: Flag = False
    message_annotations: SymbolMap = None


DeliveryOutcome = Accepted | Rejected | Released | Modified
OptionalOutcome = Annotated[DeliveryOutcome | None, create_choice_type(Accepted, Rejected, Released, Modified)]


class Coordinator(Composite):
    code = 0x30
    type_name = "coordinator"
    capabilities: Symbols = ()


class Declare(Composite):
    code = 0x31
    type_name = "declare"
    global_id: AnyValue = None


class Discharge(Composite):
    code = 0x32
    type_name = "discharge"
    txn_id: Annotated[bytes, BINARY]
    fail: Flag = False


class Declared(Composite):
    code = 0x33
    type_name = "declared"
    txn_id: Annotated[bytes, BINARY]


class TransactionalState(Composite):
    code = 0x34
    type_name = "transactional-state"
    txn_id: Annotated[bytes, BINARY]
    outcome: OptionalOutcome = None


DeliveryState = DeliveryOutcome | Received | Declared | TransactionalState
OptionalState = Annotated[
    DeliveryState | None,
    create_choice_type(Received, Accepted, Rejected, Released, Modified, Declared, TransactionalState),
]


class Terminus(Composite):
    """The fields with which both a source and a target begin."""

    address: OptionalString = None
    durable: Number = 0
    expiry_policy: Annotated[str, SYMBOL] = "session-end"
    timeout: Number = 0
    dynamic: Flag = False
    dynamic_node_properties: SymbolMap = None


class Source(Terminus):
    code = 0x28
    type_name = "source"
    distribution_mode: Annotated[str | None, SYMBOL] = None
    filter: SymbolMap = None
    default_outcome: OptionalOutcome = None
    outcomes: Symbols = ()
    capabilities: Symbols = ()


class Target(Terminus):
    code = 0x29
    type_name = "target"
    capabilities: Symbols = ()


class Open(Composite):
    code = 0x10
    type_name = "open"
    container_id: Annotated[str, STRING]
    hostname: OptionalString = None
    max_frame_size: Number = MAX_UINT
    channel_max: Annotated[int, USHORT] = 0xFFFF
    #: In milliseconds. 0 means none.
    idle_time_out: Number = 0
    outgoing_locales: Symbols = ()
    incoming_locales: Symbols = ()
    offered_capabilities: Symbols = ()
    desired_capabilities: Symbols = ()
    properties: SymbolMap = None


class Begin(Composite, kw_only=True):
    code = 0x11
    type_name = "begin"
    remote_channel: Annotated[int | None, USHORT] = None
    next_outgoing_id: Number
    incoming_window: Number
    outgoing_window: Number
    handle_max: Number = MAX_UINT
    offered_capabilities: Symbols = ()
    desired_capabilities: Symbols = ()
    properties: SymbolMap = None


class Attach(Composite):
    code = 0x12
    type_name = "attach"
    name: Annotated[str, STRING]
    handle: Number
    role: Flag
    snd_settle_mode: Annotated[int, UBYTE] = SenderSettleMode.MIXED
    rcv_settle_mode: Annotated[int, UBYTE] = 0
    source: Annotated[Source | None, create_choice_type(Source)] = None
    target: Annotated[Target | Coordinator | None, create_choice_type(Target, Coordinator)] = None
    unsettled: AnyValue = None
    incomplete_unsettled: Flag = False
    initial_delivery_count: OptionalNumber = None
    #: 0 means no limit.
    max_message_size: Annotated[int, ULONG] = 0
    offered_capabilities: Symbols = ()
    desired_capabilities: Symbols = ()
    properties: SymbolMap = None


class Flow(Composite, kw_only=True):
    code = 0x13
    type_name = "flow"
    next_incoming_id: OptionalNumber = None
    incoming_window: Number
    next_outgoing_id: Number
    outgoing_window: Number
    handle: OptionalNumber = None
    delivery_count: OptionalNumber = None
    link_credit: OptionalNumber = None
    available: OptionalNumber = None
    drain: Flag = False
    echo: Flag = False
    properties: SymbolMap = None


class Transfer(Composite):
    code = 0x14
    type_name = "transfer"
    handle: Number
    delivery_id: OptionalNumber = None
    delivery_tag: Annotated[bytes | None, BINARY] = None
    message_format: OptionalNumber = None
    settled: Annotated[bool | None, BOOLEAN] = None
    more: Flag = False
    rcv_settle_mode: Annotated[int | None, UBYTE] = None
    state: OptionalState = None
    resume: Flag = False
    aborted: Flag = False
    batchable: Flag = False


class Disposition(Composite):
    code = 0x15
    type_name = "disposition"
    role: Flag
    first: Number
    last: OptionalNumber = None
    settled: Flag = False
    state: OptionalState = None
    batchable: Flag = False


class Detach(Composite):
    code = 0x16
    type_name = "detach"
    handle: Number
    closed: Flag = False
    error: OptionalError = None


class End(Composite):
    code = 0x17
    type_name = "end"
    error: OptionalError = None


class Close(Composite):
    code = 0x18
    type_name = "close"
    error: OptionalError = None


class SaslMechanisms(Composite):
    code = 0x40
    type_name = "sasl-mechanisms"
    sasl_server_mechanisms: Symbols


class SaslInit(Composite):
    code = 0x41
    type_name = "sasl-init"
    mechanism: Annotated[str, SYMBOL]
    initial_response: Annotated[bytes | None, BINARY] = None
    hostname: OptionalString = None


class SaslChallenge(Composite):
    code = 0x42
    type_name = "sasl-challenge"
    challenge: Annotated[bytes, BINARY]


class SaslResponse(Composite):
    code = 0x43
    type_name = "sasl-response"
    response: Annotated[bytes, BINARY]


class SaslOutcome(Composite):
    code = 0x44
    type_name = "sasl-outcome"
    outcome_code: Annotated[int, UBYTE]
    additional_data: Annotated[bytes | None, BINARY] = None


PERFORMATIVE: Final = create_choice_type(Open, Begin, Attach, Flow, Transfer, Disposition, Detach, End, Close)
SASL_FRAME_BODY: Final = create_choice_type(SaslMechanisms, SaslInit, SaslChallenge, SaslResponse, SaslOutcome)
TRANSACTION_COMMAND: Final = create_choice_type(Declare, Discharge)
