"""Writes the frames of one session, and keeps its transfer ids and windows."""

from collections import deque
from collections.abc import Callable
from itertools import groupby
from typing import Final

from qmgr.protocols.amqp10.composites import Composite
from qmgr.protocols.amqp10.context import ConnectionContext
from qmgr.protocols.amqp10.delivery_frames import TRANSFER_HEADER_SIZE, encode_settlement, encode_transfer_header
from qmgr.protocols.amqp10.errors import Condition, LinkFailure
from qmgr.protocols.amqp10.frames import encode_frame
from qmgr.protocols.amqp10.performatives import MAX_UINT, RECEIVER, Flow

#: The node limits its input by link credit and by not reading, so each flow frame opens both windows fully.
WINDOW_SIZE: Final = (1 << 31) - 1


def subtract_serial(minuend: int, subtrahend: int) -> int:
    """Return the signed difference of two sequence numbers, which wrap around at 32 bits."""
    return ((minuend - subtrahend + (1 << 31)) & MAX_UINT) - (1 << 31)


class SessionWriter:
    """The sending side of a session. The node uses the same channel and handle numbers as the client."""

    def __init__(self, context: ConnectionContext, channel: int, next_incoming_id: int, remote_window: int) -> None:
        self._output = context.output
        self._max_frame_size = context.max_frame_size
        self._channel = channel
        #: The session increments it for each transfer frame, and it is truncated to 32 bits when it is sent.
        self.next_incoming_id = next_incoming_id
        self.next_delivery_id = 0
        self._next_outgoing_id = 0
        #: How many more transfer frames the client accepts.
        self.remote_window = remote_window
        #: The frames of one delivery that did not fit in the window, the handle of its link, and its whole size.
        self._unsent_frames: deque[bytearray] = deque()
        self._unsent_handle = self._unsent_size = 0
        self._window_callbacks: dict[Callable[[], object], None] = {}
        self._deferred_ids: list[int] = []
        self._deferred_state = b""

    @property
    def is_window_open(self) -> bool:
        """Whether a delivery may begin. While it is true, no delivery is partly sent."""
        return self.remote_window > 0

    def write_performative(self, performative: Composite) -> None:
        """Write one frame. Raises `LinkFailure` if it exceeds the client's maximum frame size."""
        frame = encode_frame(self._channel, performative.encode())
        if len(frame) > self._max_frame_size:
            raise LinkFailure(
                Condition.FRAME_SIZE_TOO_SMALL,
                f"The {performative.type_name} frame has {len(frame):,} bytes, "
                f"which exceeds max-frame-size={self._max_frame_size:,}.",
            )
        self._output.write(bytearray(frame))

    def write_flow(
        self,
        handle: int | None = None,
        delivery_count: int | None = None,
        link_credit: int | None = None,
        *,
        is_draining: bool = False,
    ) -> None:
        """Write the flow state of the session and, with `handle`, of that link."""
        flow = Flow(
            next_incoming_id=self.next_incoming_id & MAX_UINT,
            incoming_window=WINDOW_SIZE,
            next_outgoing_id=self._next_outgoing_id & MAX_UINT,
            outgoing_window=WINDOW_SIZE,
            handle=handle,
            delivery_count=None if delivery_count is None else delivery_count & MAX_UINT,
            link_credit=link_credit,
            drain=is_draining,
        )
        self.write_performative(flow)

    def write_settlements(self, role: bool, delivery_ids: list[int], state: bytes) -> None:
        """Settle `delivery_ids` with the encoded `state`, in one frame for each run of consecutive ids."""
        first_id, last_id = delivery_ids[0], delivery_ids[-1]
        if last_id - first_id < len(delivery_ids) and delivery_ids == list(range(first_id, last_id + 1)):
            self._output.write(bytearray(encode_settlement(self._channel, role, first_id, last_id, state)))
            return
        frames = bytearray()
        for _, items in groupby(enumerate(delivery_ids), lambda item: item[1] - item[0]):
            run = [delivery_id for _, delivery_id in items]
            frames += encode_settlement(self._channel, role, run[0], run[-1], state)
        self._output.write(frames)

    def defer_settlement(self, delivery_id: int, state: bytes) -> None:
        """Settle a delivery of the client in one frame with its neighbours, at `write_deferred_settlements`."""
        if state != self._deferred_state:
            self.write_deferred_settlements()
            self._deferred_state = state
        self._deferred_ids.append(delivery_id)

    def write_deferred_settlements(self) -> None:
        """Write the settlements that `defer_settlement` has collected."""
        if self._deferred_ids:
            self.write_settlements(RECEIVER, self._deferred_ids, self._deferred_state)
            self._deferred_ids = []

    def write_deliveries(self, handle: int, payloads: list[bytes], *, is_settled: bool) -> int:
        """Begin a delivery for each of the first `payloads`, as far as the window allows, and return their number.

        They have consecutive ids from `next_delivery_id`. The last may continue when the window opens again.
        """
        channel, delivery_id, window = self._channel, self.next_delivery_id, self.remote_window
        max_payload_size = self._max_frame_size - TRANSFER_HEADER_SIZE
        parts: list[bytes | bytearray] = []
        delivery_count = 0
        for payload in payloads:
            if window <= 0:
                break
            if len(payload) <= max_payload_size:
                parts += encode_transfer_header(channel, handle, delivery_id, len(payload), is_settled, False), payload
                window -= 1
            else:
                self._write_parts(parts, window)
                self._unsent_handle, self._unsent_size = handle, len(payload)
                self._unsent_frames += self._split_payload(handle, delivery_id, payload, is_settled=is_settled)
                self._write_unsent_frames()
                parts, window = [], self.remote_window
            delivery_id = (delivery_id + 1) & MAX_UINT
            delivery_count += 1
        self._write_parts(parts, window)
        self.next_delivery_id = delivery_id
        return delivery_count

    def get_partial_delivery_size(self, handle: int) -> int:
        """Return the size in bytes of the delivery of the link `handle` that is partly sent, or 0 if it has none."""
        return self._unsent_size if self._unsent_frames and self._unsent_handle == handle else 0

    def call_when_window_opens(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, when a flow frame next leaves the window open."""
        self._window_callbacks[callback] = None

    def discard_link_output(self, handle: int, window_callback: Callable[[], object]) -> None:
        """Discard the unsent frames of the link `handle`, which is being detached, and its `window_callback`."""
        self._window_callbacks.pop(window_callback, None)
        if self.get_partial_delivery_size(handle):
            self._unsent_frames.clear()

    def update_window(self, flow: Flow) -> None:
        """Apply the session fields of the client's `flow`, and continue a delivery that is partly sent."""
        unseen_frame_count = subtract_serial(self._next_outgoing_id, flow.next_incoming_id or 0)
        self.remote_window = flow.incoming_window - max(unseen_frame_count, 0)
        self._write_unsent_frames()

    def run_window_callbacks(self) -> None:
        """Run the callbacks of `call_when_window_opens` in order, while the window is open."""
        while self._window_callbacks and self.is_window_open:
            callback = next(iter(self._window_callbacks))
            del self._window_callbacks[callback]
            callback()

    def _write_parts(self, parts: list[bytes | bytearray], remaining_window: int) -> None:
        if parts:
            self._output.write(bytearray().join(parts))
            self._next_outgoing_id += self.remote_window - remaining_window
            self.remote_window = remaining_window

    def _split_payload(self, handle: int, delivery_id: int, payload: bytes, *, is_settled: bool) -> list[bytearray]:
        chunk_size, view = self._max_frame_size - TRANSFER_HEADER_SIZE, memoryview(payload)
        frames = []
        for offset in range(0, len(payload), chunk_size):
            chunk = view[offset : offset + chunk_size]
            has_more = offset + chunk_size < len(payload)
            header = encode_transfer_header(self._channel, handle, delivery_id, len(chunk), is_settled, has_more)
            frames.append(bytearray().join((header, chunk)))
        return frames

    def _write_unsent_frames(self) -> None:
        while self._unsent_frames and self.remote_window > 0:
            self._output.write(self._unsent_frames.popleft())
            self.remote_window -= 1
            self._next_outgoing_id += 1
