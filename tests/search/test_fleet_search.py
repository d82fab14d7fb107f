"""How the managing node merges the other nodes' replies to a search."""

from contextlib import closing

import msgspec
import pytest

from qmgr.api.search import SearchFleet, SearchPage
from qmgr.broker.session import Call, Session
from qmgr.fleet.searching import DistributedSearch
from tests.harness.in_process import InProcessNode

NETWORK_FILE = """insecure = true
managed_by = "HQ"
nodes = { HQ = { address = "127.0.0.1:1" }, SHOP1 = {}, SHOP2 = {} }
"""


def encode_page(**fields):
    return msgspec.msgpack.encode(SearchPage(**{"messages": [], "next": "1-1"} | fields))


class RecordingDispatcher:
    """Keeps the callback of each request, so that the test can reply."""

    def __init__(self):
        self.reply_callbacks = []

    def get_unreachable_reason(self, node):
        return None

    def send_request(self, node, request, operator, timeout, on_reply):
        self.reply_callbacks.append(on_reply)


@pytest.mark.parametrize(
    "reply",
    [
        encode_page(next="??").replace(b"??", b"\xff\xff"),
        encode_page(total=(1 << 64) - 1),
        encode_page(scanned=-1),
        encode_page(next="1" * 5000),
    ],
    ids=["invalid UTF-8", "overflowing total", "negative count", "long cursor"],
)
def test_node_with_invalid_reply_is_reported_as_unsearched(tmp_path, reply):
    dispatcher, pages = RecordingDispatcher(), []
    with closing(InProcessNode(tmp_path, NETWORK_FILE)) as hq:
        for _ in range(2):
            request = SearchFleet(after=pages[-1].next if pages else None)
            DistributedSearch(hq.broker, dispatcher, request, Call(Session("a test"), pages.append))
            hq.run_until_idle()
        for on_reply in dispatcher.reply_callbacks:
            on_reply(reply)
    assert ([item.node for item in pages[1].unsearched], pages[1].next) == (["SHOP1", "SHOP2"], None)
