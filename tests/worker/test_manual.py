"""Runs the Python examples of handlers.md and routes.md with real messages."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import qmgr
from tests.harness.pages import read_blocks

CONFIG = """insecure = true
routes = [
    { class = "order", source = "till1", destination = "erp" },
    { class = "stock_query", source = "till1", destination = "erp" },
    { class = "stock", source = "erp", destination = "till1" },
]
classes = { order = {}, stock_query = {}, stock = {} }
systems = { erp = { node = "HQ" }, till1 = { node = "HQ" } }
[nodes.HQ]
"""


@pytest.fixture(scope="module")
def hq(module_network):
    return module_network(CONFIG).start("HQ")[0]


@pytest.fixture
def message(hq):
    hq.client.publish("order", b"TEA", source="till1")
    return hq.consume_messages("erp", 1)[0]


def find_example(page, substring):
    (text,) = [block.text for block in read_blocks(page) if block.language == "python" and substring in block.text]
    return text


def load_example_app(substring, **namespace):
    namespace |= {"qmgr": qmgr, "app": qmgr.App("erp")}
    exec(find_example("docs/how-to/handlers.md", substring), namespace)
    return namespace["app"]


def test_first_example_publishes_price(message):
    publication = load_example_app("load_price", load_price=bytes.lower).outgoing_handlers["Price"].function(message)
    assert (publication.message_class, publication.body) == ("price", b"tea")


def test_handlers_yield_publications_and_return_replies(message):
    order = SimpleNamespace(json=lambda: b"{}", customer="c", number="1")
    app = load_example_app("load_order", load_order=lambda reference: order, count=lambda sku: b"17")
    assert [publication.options for publication in app.outgoing_handlers["Order"].function(message)] == [
        {"key": "c", "dedupe_key": "1"}
    ]
    assert app.incoming_handlers["stock_query"].function(message).body == b"17"


def test_redelivered_message_is_applied_once(message):
    db = sqlite3.connect(":memory:")
    db.executescript("CREATE TABLE applied (id PRIMARY KEY); CREATE TABLE stock AS SELECT 'TEA' sku, 10 quantity")
    app = load_example_app("INSERT OR IGNORE", db=db, parse=lambda body: (2, body.decode()))
    for _ in range(2):
        app.incoming_handlers["order"].function(message)
    assert db.execute("SELECT quantity FROM stock").fetchall() == [(8,)]
    db.close()


def test_order_is_retried_until_product_is_in_id_map(hq, message):
    app = load_example_app("app.map_id", external_id="TEA", local_id="7")
    app.attach(hq.client)
    with pytest.raises(qmgr.Retry, match="no product TEA yet"):
        app.incoming_handlers["order"].function(message)
    app.incoming_handlers["product"].function(message)
    app.incoming_handlers["order"].function(message)


def test_request_receives_reply(hq):
    request_code, reply_code = find_example("docs/concepts/routes.md", "q.request").splitlines()
    with hq.connect() as requester, ThreadPoolExecutor() as threads:
        namespace = {"q": requester}
        pending_request = threads.submit(exec, request_code.replace("timeout=3", "timeout=40"), namespace)
        exec(reply_code, {"q": hq.client, "request": hq.consume_messages("erp", 1)[0]})
        pending_request.result()
    assert namespace["answer"].body == b"17"
