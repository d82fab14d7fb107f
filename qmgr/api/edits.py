"""The request that lists what a reload or a push of the saved network file would change."""

import msgspec

from qmgr.api.request import Request


class PendingEdits(msgspec.Struct):
    """Each edit is a phrase such as "added classes.order". It names a table, and shows no value."""

    #: The digest of the saved file.
    digest: str
    #: How the saved file differs from the active one.
    unapplied: list[str]
    #: On the managing node: how it differs from the latest push or, before the first, from the nodes' file.
    unpushed: list[str]
    #: The number of that push.
    push: int | None


class ListPendingEdits(Request[PendingEdits]):
    """Lists the edits in the saved network file that are not applied or not pushed. It may raise `ConfigError`."""

    access = "read"
