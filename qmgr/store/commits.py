"""A commit that has begun, and the executor that makes it durable.

A commit has three steps. The node *begins* it, which fixes its content. An executor *runs* its blocking I/O, and marks
it as done. The node *completes* it, in the order in which the commits began, and only then treats it as durable.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Protocol, TypeVar

T = TypeVar("T")

#: The maximum number of journal commits that are pending at once. A checkpoint may follow them.
MAX_PENDING_COMMITS: Final = 8


@dataclass(slots=True, eq=False)
class Commit:
    """One write and sync of the journal, or one checkpoint."""

    #: Blocks until the changes are on disk. Returns False if the journal has no space for them.
    write: Callable[[], bool]
    is_checkpoint: bool
    #: The values that the commit gives to `Meta.commit_number` and `Meta.running_time`.
    number: int = 0
    running_time: int = 0
    #: The monotonic time at which it began.
    started_at: float = 0.0
    is_written: bool = False
    error: Exception | None = None
    #: Set by the executor, after `run`.
    is_done: bool = False

    def run(self) -> None:
        """Call `write`, and record its result or its error."""
        try:
            self.is_written = self.write()
        except Exception as error:
            self.error = error


class CommitExecutor(Protocol):
    """Decides where and when commits run. Several may run at once, and they may finish in any order."""

    def start_commit(self, commit: Commit) -> None:
        """Call `commit.run`, now or later, and then set `commit.is_done`. A checkpoint runs on the writer thread."""

    def wait_for_commit(self, commit: Commit) -> None:
        """Block until `commit` is done."""

    def call_on_writer_thread(self, function: Callable[[], T]) -> T:
        """Return the result of `function`. LMDB's write transactions must all begin and end on one thread."""


class InlineExecutor(CommitExecutor):
    """Runs each commit at once, on the caller's thread."""

    def start_commit(self, commit: Commit) -> None:
        commit.run()
        commit.is_done = True

    def wait_for_commit(self, commit: Commit) -> None:
        assert commit.is_done

    def call_on_writer_thread(self, function: Callable[[], T]) -> T:
        return function()


INLINE_EXECUTOR: Final = InlineExecutor()
