"""The requests with which a source stores messages together with a record of the files that they came from."""

import msgspec

from qmgr.api.messaging import Put
from qmgr.api.request import Request


class SentFiles(msgspec.Struct, array_like=True):
    """The files of one commit. `claim` is the name of the subdirectory that has them."""

    claim: bytes
    #: By name: the size and the modification time in nanoseconds.
    versions: dict[bytes, tuple[int, int]]


class CommitFiles(Request[None]):
    """Stores `put`, and `files` as the last commit of the source `bridge`, atomically.

    Unlike a dedupe key, that record does not expire, so it identifies the sent files after any downtime.
    """

    access = "use"
    bridge: str
    files: SentFiles
    put: Put


class ListSentFiles(Request[list[SentFiles]]):
    """Returns the last commit of each file source that has run on the node."""

    access = "use"
