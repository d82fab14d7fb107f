"""Finds the complete files of a source's directory, in the order in which they became complete.

Events tell whether a file was renamed in or closed. A scan finds the files that have no event: those from before the
start, those whose events the kernel dropped, and those that another machine wrote to a network share.
"""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

from qmgr.bridges.files.directory import Directory
from qmgr.bridges.files.names import compute_sort_key
from qmgr.platform import inotify
from qmgr.platform.polling import poll_descriptors
from qmgr.platform.shared_files import has_writer, is_remote


class FileVersion(NamedTuple):
    """Changes with each write to a file."""

    size: int
    modified_ns: int

    @classmethod
    def from_status(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns)

    def is_newer(self, other: Self) -> bool:
        """Return whether the file was written after `other`. A power loss makes a file differ too, but only older."""
        return self.size > other.size or self.modified_ns > other.modified_ns


class CompleteFile(NamedTuple):
    name: bytes
    version: FileVersion
    #: An event has shown that its writer finished. Otherwise it has only stayed unchanged.
    is_finished: bool


class _State(Enum):
    SCANNED = auto()
    CREATED = auto()
    WRITTEN = auto()
    CLOSED = auto()
    RENAMED = auto()


_EVENT_STATES = {
    inotify.CREATE: _State.CREATED,
    inotify.MODIFY: _State.WRITTEN,
    inotify.CLOSE_WRITE: _State.CLOSED,
    inotify.MOVED_TO: _State.RENAMED,
}


@dataclass(slots=True, eq=False)
class _Arrival:
    state: _State
    #: The monotonic time of the next check.
    check_at: float
    #: None if it has not been read since the last event.
    version: FileVersion | None = None
    #: A scanned file is probably complete and older than those after it, so they wait for its first check.
    blocks_successors: bool = False


class ArrivalTracker:
    """Tracks the files of `directory` whose names pass `is_matching`."""

    def __init__(self, directory: Directory, is_matching: Callable[[bytes], bool], settle_time: float) -> None:
        self._directory = directory
        self._is_matching = is_matching
        self._settle_time = settle_time
        self._is_remote = is_remote(directory.descriptor)
        self._arrivals: dict[bytes, _Arrival] = {}
        self._watch: inotify.DirectoryWatch | None = None
        # Without events, the scans find every file.
        with suppress(OSError):
            self._watch = inotify.DirectoryWatch(directory.path)
        #: Whether there may be files that are older than the next event's, and that only a scan can find.
        self.needs_scan = True

    def __contains__(self, name: bytes) -> bool:
        return name in self._arrivals

    def __len__(self) -> int:
        return len(self._arrivals)

    def close(self) -> None:
        """Stop watching the directory."""
        if self._watch:
            self._watch.close()

    def add_scanned_names(self, names: list[bytes]) -> None:
        """Track those of `names`, a listing of the directory, that no event has announced. The oldest goes first."""
        has_missed_events, self.needs_scan = self.needs_scan, False
        self.read_events()
        versions = {}
        for name in names:
            if name not in self._arrivals and self._is_matching(name):
                status = self._directory.get_status(name)
                if status and not stat.S_ISDIR(status.st_mode):
                    versions[name] = FileVersion.from_status(status)
        check_at = time.monotonic() + self._settle_time
        new_arrivals = {
            name: _Arrival(_State.SCANNED, check_at, versions[name], blocks_successors=True)
            for name in sorted(versions, key=lambda name: (versions[name].modified_ns, compute_sort_key(name)))
        }
        if has_missed_events:
            self._arrivals = new_arrivals | self._arrivals
        else:
            self._arrivals |= new_arrivals

    def read_events(self) -> None:
        """Apply the events that are queued."""
        now = time.monotonic()
        for mask, name in self._watch.iter_events() if self._watch else ():
            if mask & inotify.OVERFLOW:
                self._arrivals.clear()
                self.needs_scan = True
            is_tracked = self._arrivals.pop(name, None)
            state = _EVENT_STATES.get(mask)
            if state and (is_tracked or self._is_matching(name)):
                self._arrivals[name] = _Arrival(state, now if state is _State.RENAMED else now + self._settle_time)

    def wait_for_events(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for an event."""
        poll_descriptors([self._watch.descriptor] if self._watch else [], None, timeout)

    def take_complete_files(self, max_count: int) -> list[CompleteFile]:
        """Stop tracking up to `max_count` complete files, and return them in order."""
        self.read_events()
        now = time.monotonic()
        candidates: list[tuple[CompleteFile, _Arrival]] = []
        missing_names = []
        for name, arrival in self._arrivals.items():
            if len(candidates) == max_count or (arrival.check_at > now and arrival.blocks_successors):
                break
            if arrival.check_at > now:
                continue
            arrival.blocks_successors = False
            status = self._directory.get_status(name)
            if status is None or stat.S_ISDIR(status.st_mode):
                missing_names.append(name)
                continue
            version = FileVersion.from_status(status)
            if arrival.version in (None, version) and not self._is_open(name, arrival.state, status):
                is_finished = arrival.state in (_State.CLOSED, _State.RENAMED)
                candidates.append((CompleteFile(name, version, is_finished), arrival))
            else:
                arrival.check_at = now + self._settle_time
            arrival.version = version
        for name in missing_names:
            del self._arrivals[name]
        # A change before a file's status was read has an event by now. A later one changes its version.
        self.read_events()
        if self.needs_scan:
            return []
        files = [file for file, arrival in candidates if self._arrivals.get(file.name) is arrival]
        for file in files:
            del self._arrivals[file.name]
        return files

    def postpone_file(self, file: CompleteFile, delay: float) -> None:
        """Track `file` again, which could not be claimed, and return it no earlier than `delay` seconds from now."""
        state = _State.CLOSED if file.is_finished else _State.SCANNED
        self._arrivals[file.name] = _Arrival(state, time.monotonic() + delay, file.version)

    def check_for_writer(self, descriptor: int) -> bool | None:
        """Return whether the file `descriptor` is open for writing, or None if that is unknown."""
        return None if self._is_remote else has_writer(descriptor)

    def _is_open(self, name: bytes, state: _State, status: os.stat_result) -> bool:
        if state is _State.RENAMED or not stat.S_ISREG(status.st_mode):
            return False
        is_open = None
        with suppress(OSError), open(self._directory.open_file(name), "rb", buffering=0) as file:
            is_open = self.check_for_writer(file.fileno())
        if is_open is None:
            # A new file that has content without a write is a hard link, which is never closed.
            return state is _State.WRITTEN or (state is _State.CREATED and not status.st_size)
        return is_open
