"""The result of `verify`."""

from typing import Final, Literal

import msgspec

#: Further findings are counted, but not listed.
MAX_FINDINGS: Final = 1000

FindingKind = Literal["file", "journal", "incident", "record", "content", "lane", "references", "expiry", "index"]


class Finding(msgspec.Struct):
    """One instance of damage or inconsistency in a store."""

    kind: FindingKind
    text: str
    #: A local queue, or the peer of a transmission queue.
    queue: str | None = None
    #: The ids of the affected messages, if they are known.
    ids: list[str] = []


class Verification(msgspec.Struct):
    """The totals and findings of one store."""

    node: str | None = None
    #: Copies that wait in a queue, and copies that are kept as history.
    messages: int = 0
    history: int = 0
    #: The size of the content whose checksums were verified.
    bytes: int = 0
    findings: list[Finding] = []
    more_findings: int = 0

    @property
    def is_valid(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def add_finding(self, finding: Finding) -> None:
        """List `finding`, or only count it if `MAX_FINDINGS` are already listed."""
        if len(self.findings) < MAX_FINDINGS:
            self.findings.append(finding)
        else:
            self.more_findings += 1
