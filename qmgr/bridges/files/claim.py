"""A claim: a private subdirectory into which a source has renamed a batch of files, before it reads them.

The claim's name never repeats, so it distinguishes a file from any earlier or later one with the same name.

A sent file is retained if a writer may still have it open. If it then changes, it becomes pending again, so that the
rest of its content is not lost. The claim's manifest lists the retained files, each with the version that was sent.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from qmgr.bridges.files.arrivals import FileVersion
from qmgr.bridges.files.directory import Directory
from qmgr.bridges.files.names import compute_sort_key


@dataclass(slots=True)
class PendingFile:
    """A claimed file that has not been sent."""

    version: FileVersion
    #: Whether its writer is known to have finished.
    is_finished: bool = False
    #: If it has been postponed: the monotonic time before which it is not read.
    read_at: float = 0.0


class Claim:
    """The state of the files in `directory`. The methods raise `OSError`."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        #: In the order in which they are sent.
        self.pending_files: dict[bytes, PendingFile] = {}
        self.retained_versions: dict[bytes, FileVersion] = {}
        self._manifest: dict[bytes, FileVersion] = {}

    def load_files(self, commits: Iterable[Mapping[bytes, tuple[int, int]]]) -> None:
        """Read the state from disk. `commits` has the versions that the node has recorded for this claim."""
        self._manifest = self.directory.read_manifest(dict[bytes, FileVersion]) or {}
        committed_versions = {name: FileVersion(*version) for commit in commits for name, version in commit.items()}
        sent_versions = self._manifest | committed_versions
        statuses = {name: self.directory.get_status(name) for name in self.directory.list_input_names()}
        versions = {name: FileVersion.from_status(status) for name, status in statuses.items() if status}
        for name in sorted(versions, key=lambda name: (versions[name].modified_ns, compute_sort_key(name))):
            if name in sent_versions and not versions[name].is_newer(sent_versions[name]):
                self.retained_versions[name] = sent_versions[name]
            else:
                self.pending_files[name] = PendingFile(versions[name])

    def has_due_file(self) -> bool:
        """Return whether a pending file may be read now."""
        now = time.monotonic()
        return any(file.read_at <= now for file in self.pending_files.values())

    def postpone_file(self, name: bytes, version: FileVersion, delay: float) -> None:
        """Make `name` pending with `version`, to be read after `delay` seconds if it is then unchanged."""
        self.pending_files[name] = PendingFile(version, read_at=time.monotonic() + delay)

    def mark_sent(self, name: bytes, settle_time: float) -> None:
        """Remove or retain the pending file `name`, whose message is durable. If it has changed, it stays pending."""
        file = self.pending_files.pop(name)
        status = self.directory.get_status(name)
        if status and FileVersion.from_status(status).is_newer(file.version):
            self.postpone_file(name, FileVersion.from_status(status), settle_time)
        elif file.is_finished:
            self.directory.remove_file(name)
        else:
            self.retained_versions[name] = file.version

    def remove_retained_file(self, name: bytes) -> None:
        """Delete the retained file `name`."""
        self.directory.remove_file(name)
        del self.retained_versions[name]

    def save_state(self) -> None:
        """Make the removals and the retained versions durable. The node's record of them lasts only one commit."""
        self.directory.sync_entries()
        if not self.retained_versions.items() <= self._manifest.items():
            self.directory.write_manifest(self.retained_versions)
            self._manifest = dict(self.retained_versions)
