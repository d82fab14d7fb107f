"""Records revoked tokens outside the data directory, so that restoring an old copy of it cannot undo a revocation.

Each line has a token's digest and name. Digests are unique, so the nodes of one machine share the file.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

from qmgr.api.reports import Problem
from qmgr.platform import fsutil

FILE_NAME: Final = "revoked-tokens"
_DIGEST_PATTERN: Final = re.compile(rb"^[0-9a-f]{64}\b", re.MULTILINE)


class RevocationFile:
    """The file is beside the network file or, if that directory is read-only, beside the data directory."""

    def __init__(self, config_path: Path, data_directory: Path) -> None:
        self._paths = list(dict.fromkeys(path.parent / FILE_NAME for path in (config_path, data_directory)))
        self._digests: set[str] = set()
        self._read_errors: list[str] = []
        #: Why the last `append_missing` failed, as full sentences.
        self.write_error: str | None = None

    def load_digests(self) -> set[str]:
        """Read the file in both locations, and return its digests. `get_problems` reports read errors."""
        self._digests = set()
        self._read_errors = []
        for path in self._paths:
            try:
                self._digests.update(digest.decode() for digest in _DIGEST_PATTERN.findall(path.read_bytes()))
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                continue
            except OSError as error:
                self._read_errors.append(f"Cannot read {path}: {error.strerror}.")
        return self._digests

    def append_missing(self, names_by_digest: Mapping[str, str]) -> None:
        """Durably append the revocations in `names_by_digest` that the file lacks. Set or clear `write_error`."""
        missing_names = {digest: name for digest, name in names_by_digest.items() if digest not in self._digests}
        self.write_error = None
        if not missing_names:
            return
        # Each line starts with the line break, so a torn append cannot damage the next one.
        content = "".join(f"\n{digest} {name}" for digest, name in missing_names.items()).encode()
        failures = []
        for path in self._paths:
            try:
                _append_durably(path, content)
            except OSError as error:
                failures.append(f"{path} ({error.strerror})")
            else:
                self._digests.update(missing_names)
                return
        self.write_error = (
            f"Cannot record the revocation of {', '.join(missing_names.values())} in {' or '.join(failures)}, so an "
            "older copy of the data directory would undo it. Make one of those files writable, then run: qmgr reload"
        )

    def get_problems(self) -> Iterator[Problem]:
        """Yield a problem for each failure of the last read and of the last write."""
        for error in self._read_errors:
            remedy = "If this store is an old copy, revoked tokens may be accepted. Correct that, then run: qmgr reload"
            yield Problem("tokens", f"{error} {remedy}")
        if self.write_error:
            yield Problem("tokens", self.write_error)


def _append_durably(path: Path, content: bytes) -> None:
    with open(fsutil.open_for_owner(path, os.O_WRONLY | os.O_APPEND, 0o644), "ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    fsutil.sync_directory(path.parent)
