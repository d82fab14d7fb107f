"""A newer message of a class with `supersede` cancels unsent ones, at the origin and on a hop."""

from datetime import UTC, datetime
from random import Random

import pytest
from msgspec.structs import replace

import qmgr
from qmgr import config
from qmgr.api import ids
from qmgr.queues import supersede_requests, superseding
from qmgr_channels.envelope import MAX_BODY, SubqueueKey
from qmgr_channels.wire import Transfer
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES
from tests.harness.pages import run_page
from tests.queues.dedupe.network import Node

CONFIG_TEXT = """insecure = true
routes = [
    { class = "price", source = "offices", destination = "tills" },
    { class = "stock", source = "erp", destination = "tills" },
    { class = "note", source = "erp", destination = "tills" },
]
[classes]
price = { supersede = true }
stock = { supersede = true }
note = {}
[systems]
erp = { node = "HQ", groups = ["offices"] }
crm = { node = "HQ", groups = ["offices"] }
till1 = { node = "SHOP1", groups = ["tills"] }
till2 = { node = "SHOP2", groups = ["tills"] }
[nodes]
HQ = { address = "<HQ>" }
HUB = { address = "<HUB>" }
SHOP1 = {}
SHOP2 = { via = "HUB" }
"""


class RetailNode(Node):
    def _parse_config(self, settings):
        text = settings.get("text", CONFIG_TEXT).replace("<HQ>", "127.0.0.1:1").replace("<HUB>", "127.0.0.1:2")
        return config.parse_network(text, self._directory / "qmgr.toml")

    def publish(self, body, key="list", message_class="price", source="erp", **options):
        message_id = self.api.publish(message_class, body, source=source, key=key, **options)
        self.run_until_idle(0.01)
        return message_id

    def bind(self, receiver):
        resume = receiver.broker.inbound_stores.get_peer_store(self.name).create_resume()
        queue = self.broker.queues.get_transmission_queue(receiver.name)
        return queue, queue.resume_subqueues(resume, MAX_BODY)

    def send_to(self, receiver, *, chunk_limit=None, is_confirmed=True, edit_header=lambda header: header):
        """Bind, and transfer up to `chunk_limit` chunks of 1 MiB, from the highest priority down."""
        queue, positions = self.bind(receiver)
        self.run_until_idle()
        inbound_store, chunk_count = receiver.broker.inbound_stores.get_peer_store(self.name), 0
        for key, position in sorted(positions.items(), key=lambda item: -item[0].priority):
            while header := queue.find_next_header(key, position.seq):
                offset = 0
                while offset < header.envelope.size:
                    if chunk_count == chunk_limit:
                        return
                    data, checksum = queue.read_chunk(key, header, offset, 1 << 20)
                    transfer = Transfer(key, position, edit_header(header), offset, checksum, data)
                    assert inbound_store.accept_transfers([transfer]) == (1, None)
                    receiver.run_until_idle(0.01)
                    offset, chunk_count = offset + len(data), chunk_count + 1
                position = header.end
                if is_confirmed:
                    queue.confirm_position(key, position, 0, final=False)

    def count_waiting(self, peer):
        return self.broker.queues.get_transmission_queue(peer).depth

    def consume_bodies(self, queue):
        return [message.body for message in self.consume_all(queue)]


@pytest.fixture
def create_node(tmp_path):
    nodes = []

    def create(name):
        nodes.append(RetailNode(tmp_path, name, {}))
        return nodes[-1]

    yield create
    for node in nodes:
        node.close()


@pytest.fixture
def hq(create_node):
    return create_node("HQ")


@pytest.fixture
def shop(create_node):
    return create_node("SHOP1")


def test_offline_shop_gets_only_the_newest_message(hq, shop):
    for day in range(7):
        hq.publish(b"day %d" % day)
    assert hq.count_waiting("SHOP1") == 1
    assert hq.broker.queues.counters.superseded == 12
    hq.send_to(shop)
    assert shop.consume_bodies("till1") == [b"day 6"]
    hq.assert_store_valid()


@pytest.mark.parametrize(
    ("older_options", "newer_options"),
    [
        ({}, {"key": "other"}),
        ({"key": None}, {"key": None}),
        ({}, {"source": "crm"}),
        ({}, {"message_class": "stock"}),
        ({"message_class": "note"}, {"message_class": "note"}),
        ({}, {"delay": 3600}),
        ({"delay": 3600}, {}),
    ],
)
def test_message_is_kept_unless_everything_matches_and_both_are_due(hq, older_options, newer_options):
    hq.publish(b"older", **older_options)
    hq.publish(b"newer", **newer_options)
    assert hq.count_waiting("SHOP1") == 2


def test_each_destination_is_superseded_separately(hq, shop):
    hq.publish(b"older")
    hq.publish(b"newer", recipient="till2")
    assert hq.count_waiting("HUB") == 1
    hq.send_to(shop)
    assert shop.consume_bodies("till1") == [b"older"]


def test_delayed_message_supersedes_once_it_is_due(hq, shop):
    hq.publish(b"older")
    hq.publish(b"newer", delay=60)
    hq.run_until_idle(61)
    hq.send_to(shop)
    assert shop.consume_bodies("till1") == [b"newer"]


def get_schedule_options(node, option_name, seconds):
    due_at = datetime.fromtimestamp(node.broker.store.clock.get_wall_time() / 1000 + seconds, UTC)
    return {option_name: seconds if option_name == "delay" else due_at}


@pytest.mark.parametrize("option_name", ["delay", "deliver_at"])
def test_delayed_message_is_not_superseded_by_one_that_was_due_before_it(hq, shop, create_node, option_name):
    hq.publish(b"next week", **get_schedule_options(hq, option_name, 60))
    hq.publish(b"today")
    hq.run_until_idle(61)
    hq.send_to(shop)
    assert hq.broker.queues.counters.superseded == 0
    hq.publish(b"the week after")
    hq.bind(create_node("HUB"))
    hq.run_until_idle()
    assert hq.count_waiting("HUB") == 1


@pytest.mark.parametrize("option_name", ["delay", "deliver_at"])
def test_delayed_message_is_superseded_by_one_with_the_same_schedule(hq, shop, option_name):
    options = get_schedule_options(hq, option_name, 60)
    hq.publish(b"older", **options)
    hq.publish(b"newer", **options)
    hq.run_until_idle(61)
    hq.send_to(shop)
    assert hq.broker.queues.counters.superseded == 1


@pytest.mark.parametrize(("put_interval", "expected_count"), [(1, 2), (70, 1)])
def test_hop_compares_a_due_time_with_the_put_and_not_the_arrival(
    hq, create_node, monkeypatch, put_interval, expected_count
):
    monkeypatch.setattr(ids.time, "time_ns", lambda: hq.broker.store.clock.get_wall_time() * 1_000_000)
    hub = create_node("HUB")
    hq.reconfigure(text=CONFIG_TEXT.replace("supersede = true", "supersede = false"))
    hq.publish(b"delayed", delay=60)
    hq.run_until_idle(put_interval)
    hq.publish(b"immediate")
    hq.run_until_idle(100)
    hub.run_until_idle(hq.now - hub.now)
    hq.send_to(hub)
    assert hub.count_waiting("SHOP2") == expected_count


def test_iteration_reads_a_bounded_number_of_segment_bytes(hq, shop, monkeypatch):
    monkeypatch.setattr(superseding, "_COST_PER_ITERATION", 300)
    for key in "abcdefgh":
        hq.publish(bytes(200_000), key=key)
    hq.run_until_idle(1)
    store, read_sizes = hq.broker.store, []

    def read_segment(entry, original=store.read_segment):
        read_sizes.append(entry.envelope.segment_size)
        return original(entry)

    monkeypatch.setattr(store, "read_segment", read_segment)
    hq.bind(shop)
    hq.broker.run_iteration()
    assert 0 < sum(read_sizes) < 1_200_000


@pytest.mark.parametrize(("older_priority", "newer_priority"), [(1, 9), (9, 1)])
def test_priority_does_not_decide_which_message_is_newer(hq, shop, older_priority, newer_priority):
    hq.publish(b"first", priority=newer_priority)
    hq.publish(b"older", priority=older_priority)
    hq.publish(b"newer", priority=newer_priority)
    hq.send_to(shop)
    assert shop.consume_bodies("till1") == [b"newer"]


def test_restart_defers_superseding_to_the_bind(hq, shop):
    for day in range(3):
        hq.publish(b"day %d" % day)
        hq.restart()
    assert hq.count_waiting("SHOP1") == 3
    queue, _ = hq.bind(shop)
    assert queue.find_next_header(SubqueueKey("till1", "SHOP1", 4), 0) is None
    hq.send_to(shop)
    assert shop.consume_bodies("till1") == [b"day 2"]


def test_message_in_flight_counts_as_sent(hq, shop):
    hq.publish(b"older")
    hq.send_to(shop, is_confirmed=False)
    hq.publish(b"newer")
    assert hq.count_waiting("SHOP1") == 2
    hq.send_to(shop)
    assert shop.consume_bodies("till1") == [b"older", b"newer"]


def test_started_transfer_is_not_superseded_across_binds(hq, shop):
    hq.api._client.max_message_size = MAX_BODY
    hq.publish(bytes(1_500_000))
    hq.send_to(shop, chunk_limit=1)
    hq.publish(b"second")
    hq.publish(b"third")
    hq.send_to(shop)
    assert list(map(len, shop.consume_bodies("till1"))) == [1_500_000, 5]


def test_hold_ends_after_its_maximum_time(hq, shop, monkeypatch):
    monkeypatch.setattr(superseding, "_COST_PER_ITERATION", 1)
    for key in "abcdef":
        hq.publish(b"price", key=key)
    queue, _ = hq.bind(shop)
    hq.broker.run_iteration()
    assert queue.find_next_header(SubqueueKey("till1", "SHOP1", 4), 0) is None
    hq.now += supersede_requests.MAX_HOLD_TIME
    hq.broker.run_iteration()
    assert queue.find_next_header(SubqueueKey("till1", "SHOP1", 4), 0)


def test_enabling_supersede_applies_to_the_existing_backlog(hq):
    hq.reconfigure(text=CONFIG_TEXT.replace("supersede = true", "supersede = false"))
    hq.publish(b"older")
    hq.publish(b"newer")
    assert hq.count_waiting("SHOP1") == 2
    hq.reconfigure()
    assert hq.count_waiting("SHOP1") == 1


@pytest.mark.parametrize(
    ("edit_header", "expected_count"),
    [
        (lambda header: header, 1),
        (lambda header: replace(header, replayed=True), 2),
        (lambda header: replace(header, envelope=replace(header.envelope, stamp=None)), 2),
        (lambda header: replace(header, envelope=replace(header.envelope, copy_id=7)), 2),
    ],
    ids=["ordinary", "replayed", "unstamped", "moved"],
)
def test_hop_supersedes_only_with_ordinary_messages(hq, create_node, edit_header, expected_count):
    hub = create_node("HUB")
    hq.publish(b"older")
    hq.send_to(hub)
    hq.publish(b"newer")
    hq.send_to(hub, edit_header=edit_header)
    assert hub.count_waiting("SHOP2") == expected_count


def test_sequence_that_a_restore_rewound_cancels_nothing(hq, create_node):
    def rewind_stamp(header):
        stamp = replace(header.envelope.stamp, run=1, sequence=1)
        return replace(header, envelope=replace(header.envelope, stamp=stamp))

    hub = create_node("HUB")
    hq.publish(b"older")
    hq.send_to(hub)
    hq.publish(b"newer")
    hq.send_to(hub, edit_header=rewind_stamp)
    assert hub.count_waiting("SHOP2") == 2


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_shop_ends_with_the_newest_version_of_each_key_in_order(hq, create_node, seed):
    hub, shop, random = create_node("HUB"), create_node("SHOP2"), Random(seed)
    newest_versions, version = {}, 0
    for _ in range(40):
        sender, receiver = random.choice([(hq, hub), (hub, shop)])
        action = random.random()
        if action < 0.6:
            messages = []
            for key in random.choices("abcde", k=random.randint(1, 4)):
                newest_versions[key] = version = version + 1
                messages.append(qmgr.Outgoing(str(version).encode(), {"key": key}))
            hq.api.publish_many("price", messages, source="erp", recipient="till2")
            hq.run_until_idle(random.choice([0, 0.01]))
        elif action < 0.9:
            sender.send_to(receiver, chunk_limit=random.randint(0, 2), is_confirmed=random.random() < 0.5)
        else:
            sender.restart()
    hq.send_to(hub)
    hub.send_to(shop)
    received_versions = {}
    for message in shop.consume_all("till2"):
        assert int(message.body) > received_versions.get(message.key, 0)
        received_versions[message.key] = int(message.body)
    assert received_versions == newest_versions
    assert hq.broker.queues.counters.superseded + hub.broker.queues.counters.superseded or seed
    hub.assert_store_valid()


@pytest.mark.slow
def test_manual_example_runs(tmp_path):
    start_script = "qmgr init\nqmgr -n HQ run 2> HQ.log &\nqmgr -n HQ status --wait 60"
    run_page("docs/concepts/superseding.md", tmp_path, before=start_script)


@pytest.mark.slow
def test_daemons_supersede_at_origin_and_hop_and_trace_names_the_successor(network):
    net = network(CONFIG_TEXT + FAST_RETRIES)
    hq, hub = net.start("HQ", "HUB")
    message_ids = []
    for day in range(7):
        message_ids.append(hq.client.publish("price", b"day %d" % day, source="erp", key="list"))
        wait_until(lambda: hq.get_queue("HUB").depth == 0)
    expected_text = f"superseded by {message_ids[1]}"
    wait_until(lambda: hq.run_cli("trace", message_ids[0]).stdout.count(expected_text) == 2)
    hq.kill()
    hq.start()
    for shop, queue in zip(net.start("SHOP1", "SHOP2"), ("till1", "till2"), strict=True):
        assert [message.body for message in shop.consume_messages(queue, 1)] == [b"day 6"]
    wait_until(lambda: hq.get_queue("SHOP1").depth == hub.get_queue("SHOP2").depth == 0)
