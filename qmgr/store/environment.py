"""A node's sources of time, randomness and disk usage, and its commit executor. A simulation substitutes its own."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random, SystemRandom

from qmgr.platform import system_clock
from qmgr.store.commit_log import CommitLog
from qmgr.store.commits import INLINE_EXECUTOR, CommitExecutor
from qmgr_channels.wire import TimeInterval


def _read_free_disk_bytes(directory: Path) -> int:
    """Return the bytes that a store may still allocate on the file system of `directory`."""
    try:
        usage = shutil.disk_usage(directory)
    except (FileNotFoundError, NotADirectoryError):
        # The directory was deleted under the running node. The next commit writes the store back there.
        return _read_free_disk_bytes(directory.absolute().parent)
    # Leave 5% of the disk, up to 256 MiB, to the operating system and its logs.
    return max(usage.free - min(usage.total // 20, 256 << 20), 0)


@dataclass(frozen=True)
class Environment:
    """The inputs of a node other than its sockets and its store. The defaults read the real system."""

    read_monotonic_time: Callable[[], float] = time.monotonic
    read_wall_time: Callable[[], float] = time.time
    #: The kernel's generator. A seeded one would repeat its tags in a machine that is restored from a snapshot.
    random: Random = field(default_factory=SystemRandom)
    read_free_disk_bytes: Callable[[Path], int] = _read_free_disk_bytes
    #: Returns the seconds of suspension since the boot, which the monotonic clock does not count.
    read_suspended_seconds: Callable[[], float] = system_clock.read_suspended_seconds
    read_boot_id: Callable[[], int] = system_clock.read_boot_id
    read_synchronized_time: Callable[[], TimeInterval | None] = system_clock.read_synchronized_time
    commit_executor: CommitExecutor = INLINE_EXECUTOR
    #: The log that each commit is appended to, if the node has `ha`.
    commit_log: CommitLog | None = None
