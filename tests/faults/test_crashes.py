"""Daemons are killed under load, and clients lose their connection."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import Random

import pytest

import qmgr
from qmgr.api import ids, local_socket
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import ONE_NODE, TWO_NODES
from tests.harness.links import build_proxied_file
from tests.harness.waiting import repeat_in_background


@contextmanager
def produce_in_background(client, queue):
    """Put batches of random sizes continuously from a thread, and yield their delivery checker."""
    checker, random, batch_shapes = DeliveryChecker(), Random(queue), [(1, 10)] * 6 + [(40, 200)] * 3 + [(1, 700_000)]
    with repeat_in_background(lambda: checker.put_messages(client, queue, *random.choice(batch_shapes)), 0.002):
        yield checker


@pytest.mark.parametrize("kill_count", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_killing_either_node_under_load_causes_no_loss_or_duplicates(network, kill_count):
    shop, hq = network(build_proxied_file().replace("<PROXY>", "<HQ>")).start("SHOP1", "HQ")
    random = Random(kill_count)
    with (
        produce_in_background(shop.connect(), "ORDERS@HQ") as orders_checker,
        produce_in_background(hq.connect(), "PRICES@SHOP1") as prices_checker,
    ):
        for killed_node in [shop, hq] * (kill_count // 2):
            for node, queue in ((hq, "ORDERS"), (shop, "PRICES")):
                target_depth = node.get_queue(queue).depth + random.randint(1, 200)
                wait_until(
                    lambda node=node, queue=queue, target_depth=target_depth: (
                        node.get_queue(queue).depth >= target_depth
                    )
                )
            killed_node.kill()
            killed_node.start()
    for checker, node, queue in ((orders_checker, hq, "ORDERS"), (prices_checker, shop, "PRICES")):
        checker.drain_queue(node, queue)
        checker.assert_delivered()
        assert set(checker.outcomes.values()) == {"accepted"}


def test_backlog_is_sent_after_crash_without_new_put(network):
    net, checker = network(TWO_NODES), DeliveryChecker()
    (shop,) = net.start("SHOP1")
    checker.put_messages(shop.client, "ORDERS@HQ", 100)
    shop.kill()
    _, hq = net.start("SHOP1", "HQ")
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


@contextmanager
def drop_reply(node, marker):
    """Yield a client behind a proxy that forwards the request containing `marker` and drops its reply."""
    with local_socket.open_socket_address(node.data) as path, socket.socket(socket.AF_UNIX) as listener:
        socket_path, moved_path = node.data / local_socket.NAME, node.data / "real"
        socket_path.rename(moved_path)
        listener.bind(path)
        listener.listen()
        request_seen = threading.Event()

        def forward_requests(client_socket, node_socket):
            with suppress(OSError):
                while data := client_socket.recv(1 << 16):
                    if marker in data:
                        request_seen.set()
                    node_socket.sendall(data)

        def proxy_connection():
            with listener.accept()[0] as client_socket, socket.socket(socket.AF_UNIX) as node_socket:
                moved_path.rename(socket_path)
                node_socket.connect(path)
                threading.Thread(target=forward_requests, args=(client_socket, node_socket), daemon=True).start()
                while (data := node_socket.recv(1 << 16)) and not request_seen.is_set():
                    client_socket.sendall(data)
                client_socket.shutdown(socket.SHUT_RDWR)
                return data

        with ThreadPoolExecutor(1) as pool:
            dropped_reply = pool.submit(proxy_connection)
            yield node.connect()
            assert dropped_reply.result(), "the proxy did not drop a reply"


def test_put_with_lost_reply_is_retried_and_stored_once(network):
    (hq,) = network(ONE_NODE).start("HQ")
    with drop_reply(hq, b"the order") as client:
        message_id = client.put("ORDERS", b"the order")
    assert [message.id for message in hq.client.get("ORDERS", 10)] == [message_id]


def test_id_reused_with_different_body_is_rejected_and_named_in_error(network, monkeypatch):
    shop, hq = network(TWO_NODES).start("SHOP1", "HQ")
    batch_id = ids.generate_batch_id()
    monkeypatch.setattr(ids, "generate_batch_id", lambda: batch_id)
    message_id = shop.client.put("ORDERS@HQ", b"first")
    assert shop.client.put("ORDERS@HQ", b"first") == message_id
    shop.kill()
    shop.start()
    with pytest.raises(qmgr.QmgrError, match=message_id) as exc_info:
        shop.client.put("ORDERS@HQ", b"second")
    assert exc_info.value.code == "id_reused"
    assert [message.body for message in hq.consume_messages("ORDERS", 1)] == [b"first"]
    assert hq.get_queue("ORDERS").depth == 0
