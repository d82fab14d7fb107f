"""Finds the files that a source of another node has claimed and not sent, as after a rename of the node.

Only that node's store tells which of them it has committed, so they are reported and never taken over.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from qmgr.bridges.files.claim import Claim
from qmgr.bridges.files.directory import Directory

#: Seconds for which another node's claim may exist before its files are reported.
REPORT_DELAY: Final = 60.0


class ForeignClaimMonitor:
    """Reports the unsent files in other nodes' claims whose names pass `is_matching`."""

    def __init__(self, is_matching: Callable[[bytes], bool]) -> None:
        self._is_matching = is_matching
        #: By claim: the monotonic times of its discovery and of its next check.
        self._claim_times: dict[bytes, tuple[float, float]] = {}

    def summarize_claims(self, directory: Directory, claim_names: set[bytes], now: float) -> tuple[int, str]:
        """Return the number of such files in the subdirectories `claim_names` of `directory`, and a description."""
        self._claim_times = {name: self._claim_times.get(name, (now, now + REPORT_DELAY)) for name in claim_names}
        counts_by_path = {}
        for name, (found_at, check_at) in sorted(self._claim_times.items()):
            if check_at > now:
                continue
            if file_count := self._count_unsent_files(directory, name):
                counts_by_path[directory.path / os.fsdecode(name)] = file_count
            else:
                # A running source on a network share retains thousands of claims, so the checks back off.
                self._claim_times[name] = found_at, now + (now - found_at)
        if not counts_by_path:
            return 0, ""
        return sum(counts_by_path.values()), (
            f"A source of another node has left files in {next(iter(counts_by_path))}. Run that source again. If its "
            "node is gone, move back the files that have not arrived, and delete the others."
        )

    def _count_unsent_files(self, directory: Directory, claim_name: bytes) -> int:
        # The claim may have been removed, or belong to another user.
        with suppress(OSError), directory.open_subdirectory(claim_name) as claim_directory:
            claim = Claim(claim_directory)
            claim.load_files([])
            return sum(map(self._is_matching, claim.pending_files))
        return 0
