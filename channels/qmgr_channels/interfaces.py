"""The interfaces that a node implements for its channels: queues and transports."""

from collections.abc import Iterable
from typing import Protocol

from qmgr_channels.envelope import SUPPORTED_FEATURES, Position, SubqueueKey, TransferHeader
from qmgr_channels.output_buffer import Transport
from qmgr_channels.wire import Resume, SubqueueReport, Timeline, Transfer


class Outbound(Protocol):
    """The transmission queue to one peer."""

    #: The subqueues whose next message requires a `Feature` that the connected peer lacks, each with the reason.
    unsupported_subqueues: dict[SubqueueKey, str]

    def has_work(self) -> bool:
        """Return whether any message is unconfirmed."""

    def has_sent_messages(self) -> bool:
        """Return whether it has sent any message that a restored peer could lack."""

    def find_lost_commits(self, timeline: Timeline) -> list[tuple[int, int]]:
        """Return each run and commit in which the peer confirmed messages, and which its `timeline` lacks."""

    def resume_subqueues(
        self,
        resume: Resume,
        max_message_size: int,
        *,
        accepts_mixed_batches: bool = True,
        features: int = SUPPORTED_FEATURES,
    ) -> dict[SubqueueKey, Position]:
        """Reconcile with the peer's positions, and return the position from which each subqueue continues.

        `max_message_size`, `accepts_mixed_batches` and `features` are from the peer's bind.
        """

    def take_appended_keys(self) -> Iterable[SubqueueKey]:
        """Return the subqueues that have had entries appended since the last call."""

    def read_transfers(
        self, key: SubqueueKey, position: Position, size_limit: int, max_entry_size: int, max_count: int
    ) -> list[Transfer]:
        """Return one transfer for each entry after `position`, for as long as an entry can be sent whole and as stored.

        The list ends after `max_count` transfers or `size_limit` bytes of content, and before an entry that exceeds
        `max_entry_size` bytes. If it is empty, `find_next_header` says what follows.
        """

    def find_next_header(self, key: SubqueueKey, after_seq: int, *, will_start: bool = False) -> TransferHeader | None:
        """Return the header of the entry that follows the sequence number `after_seq`, if there is one.

        `will_start` says that the caller reads its content from offset 0 next. The result is also None while the queue
        needs further loop iterations to prepare the entry, and `take_appended_keys` then returns the subqueue again.
        """

    def read_chunk(
        self, key: SubqueueKey, header: TransferHeader, offset: int, size: int
    ) -> tuple[memoryview, bytes] | None:
        """Return up to `size` bytes of an entry's content, from `offset` on, and their checksum.

        Returns None if the content is corrupt. The entry has then been removed from the subqueue.
        """

    def confirm_position(self, key: SubqueueKey, position: Position, commit: int, *, final: bool) -> None:
        """Record that the peer has stored everything up to `position`, in its commit number `commit`.

        If `final`, the peer has nothing after `position`, and will discard the transfers that are in flight.
        """

    def handle_disconnect(self) -> None:
        """Discard the state of the connection that has ended."""


class Inbound(Protocol):
    """The store for the messages from one peer."""

    def create_resume(self) -> Resume:
        """Return this store's timeline and its state of every subqueue."""

    def check_lost_commits(self, lost_commits: list[tuple[int, int]]) -> None:
        """Apply the sender's evidence that this store was restored. It is empty if the sender has none."""

    def create_report(self, key: SubqueueKey) -> SubqueueReport:
        """Return the position and the partly received entry of a subqueue."""

    def get_position(self, key: SubqueueKey) -> Position:
        """Return the position up to which a subqueue has been stored."""

    def get_rejection_reason(self, key: SubqueueKey, header: TransferHeader) -> str | None:
        """Return why no message of this entry can be accepted now, or None if some can."""

    def accept_transfers(self, transfers: list[Transfer]) -> tuple[int, str | None]:
        """Store consecutive transfers of one subqueue together with the position, as far as their messages fit.

        Returns the number of transfers that were stored completely, and the reason if the next one was not.
        """

    def set_position(self, key: SubqueueKey, position: Position) -> None:
        """Set the position of a subqueue, and discard its partly received entry."""

    def get_commit_number(self) -> int:
        """Return the number of the commit that contains, or will contain, everything accepted so far."""


class PeerTransport(Transport, Protocol):
    """A transport to another node."""

    @property
    def remote(self) -> str:
        """The remote address, for display."""

    def has_deferred_input(self) -> bool:
        """Return whether input has arrived that the connection has not been given yet."""

    def get_rejection_reason(self, node: str) -> str | None:
        """Return why the remote side is not authenticated as `node`, or None if it is."""
