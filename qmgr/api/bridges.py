"""The requests that operate bridges. A `pattern` is a bridge's name, or a glob. No `family` means every family."""

from typing import Final, Literal

from qmgr.api.reports import PartInfo
from qmgr.api.request import Request
from qmgr_channels.envelope import Name

#: The name of a section of the network file, and of the command that operates its bridges.
Family = Literal["kafka", "files", "sql"]
#: The first word of `PartInfo.kind`, which "source" or "destination" follows.
FAMILY_LABELS: Final[dict[Family, str]] = {"kafka": "Kafka", "files": "file", "sql": "SQL"}


class ListBridges(Request[list[PartInfo]]):
    """Lists the matching bridges."""

    access = "read"
    pattern: Name = "*"
    family: Family | None = None


class StartBridges(Request[list[PartInfo]]):
    """Starts the matching bridges."""

    pattern: Name
    family: Family | None = None


class StopBridges(Request[list[PartInfo]]):
    """Stops the matching bridges, also across restarts. One is `stopping` until it has settled its messages."""

    pattern: Name
    family: Family | None = None


class ClaimOutbox(Request[str]):
    """Makes the SQL source `name` take its table over from the source that owns it. Returns that owner."""

    name: Name
