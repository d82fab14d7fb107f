"""The Python client over the network, under broken links, restarts and wrong addresses."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import qmgr
from qmgr.client import remote_connection
from tests.harness import reserve_port, wait_until
from tests.harness.client_listener import LISTENING_NODE, create_login, start_listening_node
from tests.harness.fault_proxy import FaultProxy
from tests.protocols.network.fixtures import connect_remote, list_connections

pytestmark = pytest.mark.slow


def create_proxy(login):
    return FaultProxy(f"127.0.0.1:{reserve_port()}", f"{login.host}:{login.port}")


def drain_bodies(node):
    return [message.body for message in node.consume_messages("ORDERS", node.get_queue("ORDERS").depth)]


def test_cut_connections_store_each_put_once_and_in_order(node):
    login = create_login(node)
    bodies = [b"%04d" % number * 50 for number in range(2000)]
    with create_proxy(login) as proxy, connect_remote(login, f"qmgr://{proxy.address}") as client:
        proxy.cut_after(40_000)
        for start in range(0, len(bodies), 100):
            for body in bodies[start : start + 100]:
                client.put_nowait("ORDERS", body)
            client.flush()
        assert proxy.connection_count >= 10
    assert drain_bodies(node) == bodies


def test_transaction_whose_reply_is_lost_is_applied_once(node):
    login = create_login(node)
    node.client.put("SECRET", b"order")
    with create_proxy(login) as proxy, connect_remote(login, f"qmgr://{proxy.address}") as client:
        (order,) = client.get("SECRET")

        def commit_transaction():
            with client.transaction() as transaction:
                transaction.ack(order)
                transaction.put("ORDERS", b"invoice")

        proxy.drop_downstream()
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(commit_transaction)
            node.wait_for_depth("ORDERS", 1)
            proxy.clear_faults()
            future.result()
    assert (node.get_queue("SECRET").depth, drain_bodies(node)) == (0, [b"invoice"])


def test_silent_link_is_replaced_by_the_next_address_and_its_session_is_ended(node):
    login = create_login(node)
    node.client.put("SECRET", b"leased")
    with create_proxy(login) as proxy:
        with connect_remote(login, f"qmgr://{proxy.address},{login.host}:{login.port}", timeout=8) as client:
            assert client.get("SECRET", lease=600)
            proxy.drop_downstream()
            client.put("ORDERS", b"its first reply is lost")
            assert len(list_connections(node, login)) == 1
            assert [message.attempt for message in client.get("SECRET", wait=40)] == [2]
        assert proxy.connection_count == 1
    assert drain_bodies(node) == [b"its first reply is lost"]


def test_slow_upload_outlasts_the_timeout_on_one_connection(node):
    login = create_login(node)
    with create_proxy(login) as proxy:
        proxy.limit_rate(10_000)
        with connect_remote(login, f"qmgr://{proxy.address}", timeout=4, wait=60) as client:
            client.put("ORDERS", bytes(50_000))
            assert client.accumulator.connection.generation == 0
    assert drain_bodies(node) == [bytes(50_000)]


def test_unreachable_node_gives_an_unknown_outcome_that_can_be_resent(node):
    login = create_login(node)
    with create_proxy(login) as proxy, connect_remote(login, f"qmgr://{proxy.address}", timeout=3, wait=60) as client:
        proxy.drop_downstream()
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(client.put, "ORDERS", b"once")
            node.wait_for_depth("ORDERS", 1)
            proxy.stop_listening()
            with pytest.raises(qmgr.OutcomeUnknown, match=f"{proxy.address}: Connection refused") as error:
                future.result()
    with connect_remote(login) as client:
        assert client.resend(error.value) == error.value.ids
    assert drain_bodies(node) == [b"once"]


def test_addresses_that_refuse_or_never_reply_are_skipped(node):
    login = create_login(node)
    with socket.create_server(("127.0.0.1", reserve_port())) as silent_listener:
        addresses = [f"127.0.0.1:{reserve_port()}", f"127.0.0.1:{silent_listener.getsockname()[1]}"]
        with pytest.raises(qmgr.NodeNotRunning) as error:
            connect_remote(login, f"qmgr://{','.join(addresses)}", timeout=6)
        assert f"{addresses[0]}: Connection refused. {addresses[1]}: No reply within 2s." in str(error.value)
        with connect_remote(
            login, f"qmgr://{','.join(addresses)},{login.host}:{login.port}", timeout=4, wait=60
        ) as client:
            assert client.node == "HQ"


def test_port_of_another_service_is_reported(node):
    with closing(socket.create_server(("127.0.0.1", reserve_port()))) as listener, ThreadPoolExecutor(1) as pool:
        future = pool.submit(connect_remote, create_login(node), f"qmgr://127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with pytest.raises(qmgr.NodeNotRunning, match="not from a qmgr node"):
                future.result()


def test_killed_node_loses_no_put_and_another_node_gets_none(node, network):
    shop = start_listening_node(network, LISTENING_NODE.replace("HQ", "SHOP1"), "SHOP1")
    login, other_login = create_login(shop), create_login(node)
    url = f"qmgr://{other_login.host}:{other_login.port},{login.host}:{login.port}"
    bodies = [b"%d" % number for number in range(3000)]
    with connect_remote(login, url, timeout=100) as client:
        assert client.node == "SHOP1"
        for index, body in enumerate(bodies):
            client.put_nowait("ORDERS", body)
            if index == 1000:
                shop.kill()
        wait_until(lambda: client.accumulator.connection._dial_errors)
        shop.start()
    assert drain_bodies(shop) == bodies
    assert node.get_queue("ORDERS").depth == 0


def test_client_waits_for_a_start_and_a_clean_stop_counts_no_lost_lease(network):
    hq = start_listening_node(network)
    login = create_login(hq)
    hq.client.put_many("ORDERS", [b"a", b"b"])
    with connect_remote(login) as client:
        assert len(client.get("ORDERS", 2)) == 2
        hq.stop()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(connect_remote, login, wait=100)
        hq.start()
        with future.result() as client:
            # Messages whose lease was lost would be delivered one at a time.
            assert [message.body for message in client.get("ORDERS", 2)] == [b"a", b"b"]


def test_silent_address_is_left_before_its_timeout_once_another_replies(node, monkeypatch):
    monkeypatch.setattr(remote_connection, "MAX_DIAL_TIMEOUT", 1000)
    monkeypatch.setattr(remote_connection, "MAX_SILENCE_TIMEOUT", 1000)
    login = create_login(node)
    with socket.create_server(("127.0.0.1", reserve_port())) as silent_listener, create_proxy(login) as proxy:
        silent_address, node_address = f"127.0.0.1:{silent_listener.getsockname()[1]}", f"{login.host}:{login.port}"
        with connect_remote(login, f"qmgr://{silent_address},{node_address}", timeout=3000) as client:
            client.put("ORDERS", b"after a silent dial")
        with connect_remote(login, f"qmgr://{proxy.address},{node_address}", timeout=3000) as client:
            proxy.drop_downstream()
            client.put("ORDERS", b"after a silent connection")
    assert drain_bodies(node) == [b"after a silent dial", b"after a silent connection"]
