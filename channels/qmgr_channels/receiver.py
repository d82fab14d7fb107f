"""Stores and confirms the transfers that arrive on one connection."""

from xxhash import xxh3_64_digest

from qmgr_channels import wire
from qmgr_channels.connection import PeerConnection
from qmgr_channels.envelope import SubqueueKey
from qmgr_channels.framing import ProtocolError
from qmgr_channels.interfaces import Inbound
from qmgr_channels.stats import ChannelStats


class Receiver:
    """The receiving end's state for one bound connection."""

    def __init__(self, connection: PeerConnection, store: Inbound, stats: ChannelStats) -> None:
        self._connection = connection
        self._store = store
        self._stats = stats
        self._received_mark = self._confirmed_mark = 0
        #: The ordered set of subqueues that the next confirmation reports.
        self._dirty_keys: dict[SubqueueKey, None] = {}
        #: The subqueues that accept no transfers until a probe succeeds, each with its rejection reason.
        self.blocked_subqueues: dict[SubqueueKey, str] = {}

    def handle_message(self, message: wire.TransferGroup | wire.Seek | wire.Probe | wire.Mark) -> None:
        """Apply `message` to the store. Raises `ProtocolError` if it is out of sequence or corrupt."""
        if isinstance(message, wire.Mark):
            self._received_mark = message.number
        elif isinstance(message, wire.Probe):
            rejection = (
                self._store.get_rejection_reason(message.subqueue_key, message.header) if message.header else None
            )
            self._record_result(message.subqueue_key, rejection)
        elif message.subqueue_key in self.blocked_subqueues:
            # It was sent before the sender learned of the rejection, and must not precede the rejected entry.
            return
        elif isinstance(message, wire.Seek):
            if message.previous_position != self._store.get_position(message.subqueue_key):
                raise _create_sequence_error(message.subqueue_key)
            self._store.set_position(message.subqueue_key, message.new_position)
            self._record_result(message.subqueue_key, None)
        else:
            self._store_transfers(message)

    def send_confirm(self) -> None:
        """Confirm everything that has arrived since the last call. The frame is sent only after the commit."""
        if not self._dirty_keys and self._received_mark == self._confirmed_mark:
            return
        reports = [self._store.create_report(key) for key in self._dirty_keys]
        for report in reports:
            report.blocked_reason = self.blocked_subqueues.get(report.subqueue_key)
        self._connection.send(wire.Confirm(self._received_mark, self._store.get_commit_number(), reports))
        self._dirty_keys.clear()
        self._confirmed_mark = self._received_mark

    def _store_transfers(self, group: wire.TransferGroup) -> None:
        key, transfers = group.subqueue_key, group.transfers
        position = self._store.get_position(key)
        message_counts = []
        for transfer in transfers:
            header, data = transfer.header, transfer.data
            envelope = header.envelope
            if transfer.previous_position != position:
                raise _create_sequence_error(key)
            if xxh3_64_digest(data) != transfer.checksum:
                raise ProtocolError("a transfer whose data does not match its checksum: it was damaged in transit")
            remaining_size = envelope.segment_size + envelope.large_size - transfer.offset - len(data)
            if not data or remaining_size < 0 or header.end.seq < envelope.count:
                raise ProtocolError(
                    f"a transfer that does not fit its envelope (offset={transfer.offset}, length={len(data)}, "
                    f"seq={header.end.seq}; the envelope has size={envelope.size}, count={envelope.count})"
                )
            if remaining_size:
                message_counts.append(0)
            else:
                position = header.end
                message_counts.append(header.live_mask.bit_count() if header.skip_mask else envelope.count)
        accepted_count, rejection = self._store.accept_transfers(transfers)
        self._record_result(key, rejection)
        self._stats.bytes += sum([len(transfer.data) for transfer in transfers])
        self._stats.messages += sum(message_counts[:accepted_count])

    def _record_result(self, key: SubqueueKey, rejection: str | None) -> None:
        self._dirty_keys[key] = None
        if rejection is None:
            self.blocked_subqueues.pop(key, None)
        else:
            self.blocked_subqueues[key] = rejection


def _create_sequence_error(key: SubqueueKey) -> ProtocolError:
    return ProtocolError(f"a transfer for {key.queue}@{key.node} that does not follow the previous transfer")
