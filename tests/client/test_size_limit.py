"""A connected client follows a reload that raises `max_message_size`."""

import io

import pytest

import qmgr
from qmgr.api.operating import Reload
from tests.harness.files import ONE_NODE

BODY = b"x" * 100_000


@pytest.fixture(scope="module")
def shared_node(module_network):
    return module_network(ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\nmax_message_size = "64KiB"'))["HQ"].start()


@pytest.fixture
def hq(shared_node):
    yield shared_node
    replace_limit(shared_node, "1MiB", "64KiB")


def replace_limit(node, old_limit, new_limit):
    path = node.network.path
    path.write_text(path.read_text().replace(f'"{old_limit}"', f'"{new_limit}"'))
    node.client.call(Reload())


@pytest.mark.parametrize(
    "put_body",
    [
        lambda client: client.put("ORDERS", BODY),
        lambda client: client.put("ORDERS", bytearray(BODY)),
        lambda client: client.put("ORDERS", io.BytesIO(BODY)),
        lambda client: client.put_many("ORDERS", iter([BODY]))[0],
        lambda client: client.put_nowait("ORDERS", BODY).result(),
    ],
    ids=["bytes", "bytearray", "file", "iterator", "nowait"],
)
def test_put_succeeds_after_reload_raises_limit(hq, put_body):
    with hq.connect() as client:
        with pytest.raises(qmgr.TooLarge, match="65,536"):
            put_body(client)
        replace_limit(hq, "64KiB", "1MiB")
        message_id = put_body(client)
        assert client.max_message_size == 1 << 20
    assert [(message.id, message.body) for message in hq.consume_messages("ORDERS", 1)] == [(message_id, BODY)]


async def test_async_put_nowait_succeeds_after_reload_raises_limit(hq):
    async with qmgr.connect_async(hq.network.path, "HQ") as client:
        bodies = [b"first", b"second", BODY, b"third"]
        rejected_put = [client.put_nowait("ORDERS", body) for body in bodies][2]
        for wait_for_put in (rejected_put.result, client.flush):
            with pytest.raises(qmgr.TooLarge, match="65,536"):
                await wait_for_put()
        replace_limit(hq, "64KiB", "1MiB")
        await client.put_nowait("ORDERS", BODY).result()
        assert client.max_message_size == 1 << 20
    assert [message.body for message in hq.consume_messages("ORDERS", 4)] == [b"first", b"second", b"third", BODY]


def test_put_many_copies_buffer_that_iterator_reuses(hq):
    def iter_messages():
        buffer = bytearray(b"0")
        yield buffer
        buffer[:] = b"1"
        yield qmgr.Outgoing(buffer, {})
        buffer[:] = b"2"

    hq.client.put_many("ORDERS", iter_messages())
    assert [message.body for message in hq.consume_messages("ORDERS", 2)] == [b"0", b"1"]
