"""Sends operators' requests to an in-process node, and follows their cursors."""

from msgspec.structs import replace

from qmgr.api.search import ResendMessages, SearchMessages
from qmgr.broker.session import Call, Session
from qmgr.errors import QmgrError


def start_request(node, request):
    """Run the first step of `request`, and return the list that will receive its reply."""
    replies = []
    node.broker.handle_request(request, Call(Session("a test"), replies.append))
    return replies


def call_node(node, request):
    replies = start_request(node, request)
    node.run_until_idle()
    (reply,) = replies
    if isinstance(reply, QmgrError):
        raise reply
    return reply


def list_pages(node, request):
    """Return the replies to `request` and to its continuations, up to the first with an error."""
    pages = [call_node(node, request)]
    while pages[-1].next and not getattr(pages[-1], "error", None):
        pages.append(call_node(node, replace(request, after=pages[-1].next)))
    return pages


def search_messages(node, **conditions):
    return [message for page in list_pages(node, SearchMessages(**conditions)) for message in page.messages]


def search_ids(node, **conditions):
    return [message.id for message in search_messages(node, **conditions)]


def resend_messages(node, to, **options):
    """Run a whole resend, and return the number of copies."""
    pages = list_pages(node, ResendMessages(to, **options))
    assert pages[-1].error is None
    return sum(page.count for page in pages)
