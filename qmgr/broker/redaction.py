"""Removes from a reply what could reveal a body to a token with `no_bodies`.

A consumer's error often quotes the value that it could not process, and later reasons repeat the earlier ones.
"""

from typing import Final

from qmgr.api.fleet import FleetTrace
from qmgr.api.reports import CopyInfo, MessageInfo, MessagePage, TraceInfo
from qmgr.api.search import SearchPage
from qmgr.api.status import Status

HIDDEN_REASON: Final = "(hidden from a --no-bodies token)"


def hide_reasons(reply: object) -> None:
    """Replace the reason of each message in `reply`, in place. A trace still says why a copy waits to be sent."""
    if isinstance(reply, list):
        for item in reply:
            hide_reasons(item)
    elif isinstance(reply, MessagePage | SearchPage):
        hide_reasons(reply.messages)
    elif isinstance(reply, FleetTrace):
        hide_reasons(reply.traces)
    elif isinstance(reply, TraceInfo):
        hide_reasons([copy for copy in reply.copies if copy.status is not Status.AWAITING_SEND or copy.remote_status])
    elif isinstance(reply, MessageInfo | CopyInfo) and reply.reason:
        reply.reason = HIDDEN_REASON
