"""The messages of the channel protocol. A frame is a list of them.

Each is a msgpack array that starts with its tag. A reader ignores unknown trailing fields, so a later release can
add optional fields without a new version.

    dialler -> Bind         listener -> Bind | CallBack | Close
    receiver -> Resume      sender -> Ready
    sender -> Transfer, Seek, Probe, Mark        receiver -> Confirm
"""

import sys
from collections.abc import Sequence
from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr_channels import framing
from qmgr_channels.envelope import RECEIPTS, Checksum, Name, Natural, Position, SubqueueKey, TransferHeader
from qmgr_channels.framing import ProtocolError
from qmgr_channels.spec import ChannelType

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

VERSION: Final = 1
OLDEST_VERSION: Final = 1
MAX_FRAME: Final = 4 << 20
#: With the longest names, this many envelopes and their content still fit in `MAX_FRAME`.
MAX_TRANSFERS_PER_FRAME: Final = 1024
#: A receiver stores this many in one step.
MAX_TRANSFERS_PER_GROUP: Final = 512
#: The frame size limit until the peer's bind has been accepted.
MAX_FIRST_FRAME: Final = 8 << 10
#: The text in a close frame is truncated to this many characters.
MAX_CLOSE_TEXT: Final = 1500
#: The reason in a `StopNotice` is truncated to this many characters.
MAX_STOP_TEXT: Final = 300

#: In Unix milliseconds.
MAX_TIME: Final = 1 << 47

ReasonText = Annotated[str, Meta(max_length=2000)]
UnixTime = Annotated[int, Meta(ge=0, le=MAX_TIME)]


class TimeInterval(msgspec.Struct, array_like=True, frozen=True):
    """Bounds of the true time, in Unix milliseconds."""

    earliest: UnixTime
    latest: UnixTime

    def __post_init__(self) -> None:
        if self.earliest > self.latest:
            raise ValueError(f"earliest={self.earliest} is after latest={self.latest}")


class StopNotice(msgspec.Struct, array_like=True, frozen=True):
    """A channel between the two nodes that is stopped on the node that sends this."""

    channel: Name
    #: For how many milliseconds it has been stopped.
    age: Annotated[int, Meta(ge=0, le=1 << 40)]
    reason: Annotated[str, Meta(max_length=MAX_STOP_TEXT)]


#: A notice for every stopped channel, of which there is one in each direction.
StopNotices = Annotated[list[StopNotice], Meta(max_length=2)]


class _Message(msgspec.Struct, array_like=True, tag_field="tag"):
    pass


class Bind(_Message, tag=1):
    """The first message from each end: it identifies the node, the channel and its settings."""

    version: int
    channel: Name
    type: ChannelType
    node: Name
    to: Name
    #: Random for each run of a daemon. It distinguishes a clone from a reconnection.
    process: Natural
    heartbeat: Annotated[float, Meta(ge=0.001, le=1e9)]
    max_message_size: Natural
    #: The bind only tests connectivity, and does not change the channel's state.
    ping: bool = False
    #: When this was sent. Absent unless the sender's time is confirmed: its wall clock alone is never sent.
    time: TimeInterval | None = None
    #: The node understands `Envelope.parts` and `TransferHeader.age`. Release 0.1.0 does not.
    accepts_mixed_batches: bool = False
    #: Each `Feature` that the node supports. Release 0.1.0 has none.
    features: Natural = 0
    #: None from release 0.1.0.
    stops: StopNotices | None = None


class CallBack(_Message, tag=2):
    """A sender's reply to a requester's bind: the sender closes this connection and dials the requester."""


class Close(_Message, tag=3):
    """The last message on a connection. In reply to a bind, it is a rejection."""

    reason: ReasonText
    #: The close is not a failure: for example, the channel is idle or yields its slot.
    is_idle: bool = False
    #: As in `Bind`, if a bind is rejected because the channel is stopped.
    stops: StopNotices | None = None


class Heartbeat(_Message, tag=4):
    """Keeps an idle connection from timing out."""

    #: Requests an `Echo` of this number.
    echo: Natural | None = None
    #: As in `Bind`, from a node whose time was confirmed after the bind.
    time: TimeInterval | None = None
    #: As in `Bind`, when a channel has been stopped or started.
    stops: StopNotices | None = None


class Echo(_Message, tag=5):
    """The reply to a `Heartbeat` that has `echo` set."""

    number: Natural


class SubqueueReport(msgspec.Struct, array_like=True):
    """The receiver's state of one subqueue."""

    subqueue_key: SubqueueKey
    position: Position
    #: Why the receiver has blocked this subqueue, if it has.
    blocked_reason: ReasonText | None = None
    #: The tag of the entry that is partly received, and the number of its bytes that were received.
    staged_tag: Natural = 0
    staged_size: Natural = 0
    #: When the position last changed, in Unix milliseconds. A gap is reported as starting at this time.
    moved_at: UnixTime = 0


class Timeline(msgspec.Struct, array_like=True):
    """A store's commit history. A restored store lacks the end of one run, and all the runs after it."""

    store: Natural
    #: The most recent runs of the daemon, oldest first: the run's id and its last commit.
    runs: Annotated[list[tuple[Natural, Natural]], Meta(min_length=1)]


class Resume(_Message, tag=6):
    """The receiver's first message after the bind: its timeline and its position in each subqueue."""

    timeline: Timeline
    subqueues: list[SubqueueReport]


class Ready(_Message, tag=7):
    """The sender has its slot, and has applied the positions of `Resume`."""

    #: Each run and commit in which the receiver confirmed messages, and which it has since lost to a restore.
    lost_commits: list[tuple[Natural, Natural]] = []


class Transfer(_Message, tag=8):
    """One chunk of an entry's content, from `offset` on. The receiver must be at `previous_position`."""

    subqueue_key: SubqueueKey
    previous_position: Position
    header: TransferHeader
    offset: Natural
    checksum: Checksum
    data: memoryview


class Seek(_Message, tag=9):
    """Sets a subqueue's position without a transfer, and discards its partly received entry."""

    subqueue_key: SubqueueKey
    previous_position: Position
    new_position: Position


class Probe(_Message, tag=10):
    """Asks whether a blocked subqueue would now accept an entry, without sending the entry's content."""

    subqueue_key: SubqueueKey
    header: TransferHeader | None


class Mark(_Message, tag=11):
    """Numbers a frame of transfers. The `Confirm` with the same number opens the window."""

    number: Natural


class Confirm(_Message, tag=12):
    """The receiver's durable positions in the subqueues that have changed, and the last `Mark` that it received."""

    mark: Natural
    #: The receiver's commit that contains these positions.
    commit: Natural
    subqueues: list[SubqueueReport]


class Quiesce(_Message, tag=13):
    """The receiver asks the sender to finish the entries in flight and then close."""

    reason: ReasonText


class _Compressed(_Message, tag=14):
    data: memoryview


Message = (
    Bind | CallBack | Close | Heartbeat | Echo | Resume | Ready | Transfer | Seek | Probe | Mark | Confirm | Quiesce
)


class TransferGroup(msgspec.Struct):
    """Consecutive transfers of one subqueue in one frame, which are stored together. It is not itself on the wire."""

    subqueue_key: SubqueueKey
    transfers: list[Transfer]


#: What a connection passes to its owner. Transfers arrive only within a `TransferGroup`.
Input = Message | TransferGroup

_UNCOMPRESSED_DECODER: Final[msgspec.msgpack.Decoder[list[Message]]] = msgspec.msgpack.Decoder(list[Message])
_FRAME_DECODER: Final[msgspec.msgpack.Decoder[list[Message | _Compressed]]] = msgspec.msgpack.Decoder(
    list[Message | _Compressed]
)


def encode(messages: Sequence[Message]) -> bytearray:
    """Return `messages` as one length-prefixed frame."""
    return framing.encode_frame(messages)


def encode_compressed(messages: Sequence[Message]) -> bytearray:
    """Return `messages` as one length-prefixed frame, compressed with Zstandard."""
    return framing.encode_frame([_Compressed(memoryview(zstd.compress(msgspec.msgpack.encode(messages), 3)))])


def decode(frame: memoryview, limit: int = MAX_FRAME) -> list[Message]:
    """Return the messages of `frame`.

    Raises `ProtocolError` if it is malformed, or decompresses to more than `limit` bytes.
    """
    messages: list[Message] = []
    for message in framing.decode(_FRAME_DECODER, frame):
        if isinstance(message, _Compressed):
            decompressed_data = _decompress(message.data, limit)
            limit -= len(decompressed_data)
            messages += framing.decode(_UNCOMPRESSED_DECODER, decompressed_data)
        else:
            messages.append(message)
    return messages


def group_transfers(messages: list[Message]) -> list[Input]:
    """Return `messages` with the transfers in groups of at most `MAX_TRANSFERS_PER_GROUP`.

    A transfer of receipts is a group of its own, since it may cost as much as a whole group of others.
    """
    inputs: list[Input] = []
    key, transfers = None, []
    for message in messages:
        if type(message) is not Transfer:
            key = None
            inputs.append(message)
        elif message.subqueue_key == key and len(transfers) < MAX_TRANSFERS_PER_GROUP:
            transfers.append(message)
        else:
            key, transfers = message.subqueue_key, [message]
            inputs.append(TransferGroup(key, transfers))
            if key.queue == RECEIPTS:
                key = None
    return inputs


def _decompress(data: memoryview, limit: int) -> bytes:
    decompressor = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 23})
    try:
        decompressed_data = decompressor.decompress(data, limit)
    except zstd.ZstdError as error:
        raise ProtocolError(f"a frame that does not decompress ({error})") from None
    if not decompressor.eof:
        raise ProtocolError(f"a compressed frame that is truncated or decompresses to more than {limit:,} bytes")
    return decompressed_data
