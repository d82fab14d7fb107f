"""A node runs out of capacity, at its `max_bytes` or on a full disk."""

import resource
import subprocess
from pathlib import Path

import pytest

import qmgr
from qmgr.store.files import DATA_FILE
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import FAST_RETRIES, ONE_NODE, TWO_NODES
from tests.harness.stores import assert_store_valid

MIB = 1 << 20
HUB_CONFIG = f"""insecure = true
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
[nodes.HQ.queues.ORDERS]
[nodes.OFFLINE]
[nodes.OFFLINE.queues.PRICES]
[nodes.SHOP1]
[nodes.SHOP1.queues.PRICES]
"""


def put_until_rejected(checker, node, queue, size=100_000):
    """Put messages of `size` bytes until `NoSpace` is raised, and return the error text."""
    for _ in range(5000):
        body = checker.create_body(queue, size)
        try:
            checker.record_outcome(body, "accepted", node.client.put(queue, body))
        except qmgr.NoSpace as error:
            checker.record_outcome(body, "refused")
            return str(error)
    raise AssertionError(f"none of 5000 puts to {queue} with size={size} raised NoSpace")


def build_file_limit_options(size):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


@pytest.mark.parametrize("limit", ["max_bytes", "disk"])
def test_offline_peer_backlog_is_rejected_first_and_full_node_restarts_drains_and_resumes(network, limit):
    options = build_file_limit_options(20 * MIB) if limit == "disk" else {}
    net = network(HUB_CONFIG if options else HUB_CONFIG.replace("[nodes.HQ]\n", '[nodes.HQ]\nmax_bytes = "8MiB"\n'))
    hq = net["HQ"].launch(**options)
    (shop,) = net.start("SHOP1")
    hq.wait_until_up()
    offline_checker, online_checker, local_checker = DeliveryChecker(), DeliveryChecker(), DeliveryChecker()

    error_text = put_until_rejected(offline_checker, hq, "PRICES@OFFLINE")
    assert limit in error_text
    assert "the backlog for OFFLINE" in error_text
    assert "space" in [problem.subject for problem in hq.get_status().problems]
    for _ in range(40):
        assert online_checker.put_messages(hq.client, "PRICES@SHOP1", size=100_000) == "accepted"
        online_checker.drain_queue(shop, "PRICES")

    assert limit in put_until_rejected(local_checker, hq, "ORDERS")
    hq.kill()
    hq.start(**options)
    local_checker.drain_queue(hq, "ORDERS")
    offline_checker.drain_queue(net["OFFLINE"].start(), "PRICES")
    wait_until(lambda: offline_checker.put_messages(hq.client, "PRICES@OFFLINE", size=MIB) == "accepted")
    offline_checker.drain_queue(net["OFFLINE"], "PRICES")
    for checker in (offline_checker, online_checker, local_checker):
        checker.assert_delivered()
    assert_store_valid(hq)


def test_full_receiver_blocks_subqueue_with_reason_and_resumes_when_drained(network):
    shop, hq = network(TWO_NODES.replace("[nodes.HQ]\n", '[nodes.HQ]\nmax_bytes = "2MiB"\n')).start("SHOP1", "HQ")
    checker = DeliveryChecker()
    for _ in range(40):
        checker.put_messages(shop.client, "ORDERS@HQ", size=100_000)
    assert "max_bytes" in shop.wait_for_state("SHOP1.TO.HQ", "paused").held[0].reason
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


@pytest.fixture
def small_disk(tmp_path):
    """Yield a private 48 MiB tmpfs, mounted in a user namespace and accessed through /proc/PID/root."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    script = 'mount -t tmpfs -o size=48m none "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount_point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process:
        if not namespace_process.stdout.readline():
            pytest.skip("this system allows no user namespaces")
        yield Path(f"/proc/{namespace_process.pid}/root{mount_point}")


def test_node_restarts_drains_and_resumes_on_disk_filled_by_another_process(small_disk, network):
    hq = network(ONE_NODE.replace("[nodes.HQ]\n", f'[nodes.HQ]\ndata = "{small_disk}/HQ"\n'))["HQ"].start()
    checker = DeliveryChecker()
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "logs").write_bytes(bytes(48 * MIB))
    for _ in range(3):
        assert "the disk that holds" in put_until_rejected(checker, hq, "ORDERS")
        hq.kill()
        checker.drain_queue(hq.start(), "ORDERS")
        wait_until(lambda: checker.put_messages(hq.client, "ORDERS", size=3 * MIB) == "accepted")
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


def test_store_at_file_size_limit_accepts_puts_after_drain(network):
    queues = [f"Q{index}" for index in range(4)]
    net = network(ONE_NODE + "".join(f"[nodes.HQ.queues.{queue}]\n" for queue in queues))
    hq = net["HQ"].start(**build_file_limit_options(32 * MIB))
    for _ in range(2):
        checkers = {queue: DeliveryChecker() for queue in queues}
        for (queue, checker), size in zip(checkers.items(), (250_000, 70_000, 9_000, 3_000), strict=True):
            put_until_rejected(checker, hq, queue, size)
        for queue, checker in checkers.items():
            checker.drain_queue(hq, queue)
            checker.assert_delivered()
        wait_until(lambda: DeliveryChecker().put_messages(hq.client, "ORDERS", size=5 * MIB) == "accepted")
        hq.consume_messages("ORDERS", 1)


def test_history_respects_size_and_age_limits_and_store_stops_growing(network):
    net = network(f'{TWO_NODES}\n[defaults.node]\nhistory_bytes = "2MiB"\n')
    shop, hq = net.start("SHOP1", "HQ")
    file_sizes = []
    for _ in range(60):
        last_id = shop.client.put_many("ORDERS@HQ", [bytes(1000)] * 1000)[-1]
        hq.consume_messages("ORDERS", 1000)
        assert shop.get_status().history_bytes <= 3 * MIB
        file_sizes.append(max((node.data / DATA_FILE).stat().st_size for node in (shop, hq)))
    wait_until(lambda: MIB < shop.get_status().history_bytes <= 2 * MIB)
    assert file_sizes[-1] <= file_sizes[19] + 9 * MIB

    net.write(f'{TWO_NODES}\n[defaults.node]\nhistory = "200ms"\n')
    for node in (shop, hq):
        node.reload()
    wait_until(
        lambda: all(
            node.get_status().history_bytes == 0 and node.get_status().used_bytes < 100_000 for node in (shop, hq)
        )
    )

    def is_id_expired():
        try:
            shop.client.trace(last_id)
        except qmgr.NotFound:
            return True

    wait_until(is_id_expired)
    assert_store_valid(shop, hq)
