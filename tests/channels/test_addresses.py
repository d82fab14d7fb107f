"""A channel whose peer has several addresses or a standby, on a simulated clock."""

from random import Random

import pytest
from msgspec.structs import replace

from qmgr_channels.ping import Ping
from qmgr_channels.reasons import ChannelReasonCode
from qmgr_channels.states import State
from tests.channels.in_memory import TYPE_PAIRS, MemoryNetwork

#: In these pairs, only the shop dials.
ORIGINS_BY_PAIR = {"sender-receiver": "SHOP", "server-receiver": "SHOP", "server-requester": "HQ"}


class FailoverNetwork(MemoryNetwork):
    """SHOP dials HQ, which runs at the address "a". The others refuse until a test changes that."""

    def __init__(self, pair="sender-receiver", addresses=("a", "b"), latency=0.01, bandwidth=1e9, **settings):
        super().__init__(latency, bandwidth)
        self.origin, self.destination = ("HQ", "SHOP") if ORIGINS_BY_PAIR[pair] == "HQ" else ("SHOP", "HQ")
        self.name = f"{self.origin}.TO.{self.destination}"
        self.define_channel(self.origin, self.destination, pair, **settings)
        shop = self["SHOP"]
        self.pending_dials.clear()
        shop.specs[self.name] = replace(shop.specs[self.name], addresses=addresses, can_fail_over=True)
        shop.restart_process()
        shop.apply_specs()
        self.channel = shop.initiator.channels[self.name]
        self.node_names = {"a": "HQ"}
        self.refusing_addresses = set(addresses) - {"a"}

    def deliver_message(self, body=b"order"):
        """Put a message, and return the simulated time until it has arrived."""
        received_bodies = self[self.destination].inbounds[self.origin].received_bodies
        expected_count = len(received_bodies) + 1
        self[self.origin].put(self.destination, body)
        return self.advance_until(lambda: len(received_bodies) == expected_count, timeout=5000)

    def freeze_address(self, address):
        """Make the address accept connections, on which nothing is ever sent."""
        self.drop_frames()
        self.frozen_addresses.add(address)

    def start_instance(self, address):
        self["HQ"].restart_process()
        self["HQ"].apply_specs()
        self.add_address(address)

    def add_address(self, address):
        self.node_names[address] = "HQ"
        for addresses in (self.refusing_addresses, self.frozen_addresses):
            addresses.discard(address)


@pytest.mark.parametrize("pair", ORIGINS_BY_PAIR)
@pytest.mark.parametrize(
    ("fault", "max_seconds"), [("refusing_addresses", 0.2), ("unresponsive_addresses", 1.3), ("frozen_addresses", 1.3)]
)
def test_failed_addresses_are_skipped_without_a_retry(pair, fault, max_seconds):
    network = FailoverNetwork(pair, ("b", "c", "a"))
    network.refusing_addresses.clear()
    getattr(network, fault).update("bc")
    assert network.deliver_message() < max_seconds
    assert (network.channel.dialer.address, network.channel.stats.retries) == ("a", 0)


def test_reason_and_ping_name_the_failure_of_each_address():
    network = FailoverNetwork(addresses=("x:1", "y:1", "z:1"))
    network.refusing_addresses = {"x:1"}
    network.frozen_addresses.add("y:1")
    network.node_names["z:1"] = "OTHER"
    network["SHOP"].put("HQ", b"order")
    network.advance_until(lambda: network.channel.state is State.RETRYING)
    expected = (
        "x:1 refused the connection; y:1: no reply within 20s; "
        "z:1: HQ refused: SHOP dialled HQ, but the node at this address is OTHER"
    )
    assert (network.channel.reason, network.channel.attempts) == (expected, 1)
    assert network.channel.reason_code is ChannelReasonCode.REJECTED_BY_PEER
    results = []
    Ping(network.channel, results.append)
    network.advance_time(30)
    assert results == [expected]


def test_ping_reports_the_first_address_that_replies_once():
    network = FailoverNetwork(addresses=("b", "c", "a"))
    network.freeze_address("b")
    network.refusing_addresses.clear()
    network.add_address("c")
    results = []
    Ping(network.channel, results.append)
    network.advance_time(60)
    assert results == [pytest.approx(0.02, abs=0.001)]


@pytest.mark.parametrize("pair", ORIGINS_BY_PAIR)
@pytest.mark.parametrize("latency", [0.01, 0.3, 0.6, 1.2, 4])
def test_two_slow_links_to_one_process_do_not_displace_each_other(pair, latency):
    network = FailoverNetwork(pair, latency=latency)
    network.add_address("b")
    network.deliver_message()
    network.advance_time(300)
    assert (network.channel.state, network.channel.stats.retries) == (State.RUNNING, 0)
    assert network.channel.dialer.address == "a"


def test_link_that_is_slower_than_the_echo_timeout_keeps_its_connection():
    network = FailoverNetwork(bandwidth=2000, compression="off")
    network.add_address("b")
    assert network.deliver_message(bytes(400_000)) > 200
    assert (network.channel.dialer.address, network.channel.stats.retries) == ("a", 0)


@pytest.mark.parametrize("pair", ORIGINS_BY_PAIR)
@pytest.mark.parametrize(("addresses", "max_seconds"), [(("a", "b"), 1.3), (("a",), 6.3)])
@pytest.mark.parametrize("idle_seconds", [0, 4, 9])
def test_frozen_instance_is_left_soon_after_another_starts(pair, addresses, max_seconds, idle_seconds):
    network = FailoverNetwork(pair, addresses)
    network.deliver_message()
    network.advance_time(idle_seconds)
    network.freeze_address("a")
    network.advance_time(8)
    network.start_instance(addresses[-1])
    assert network.deliver_message() < max_seconds
    expected = f"the connection to a was silent, and HQ replied at {addresses[-1]}"
    assert expected in [transition.reason for transition in network.channel.transitions]


def test_broken_link_is_replaced_by_the_other_link_at_the_heartbeat_timeout():
    network = FailoverNetwork()
    network.add_address("b")
    network.deliver_message()
    network.freeze_address("a")
    assert network.deliver_message() < 32
    assert network.channel.dialer.address == "b"


@pytest.mark.parametrize(("outage_seconds", "max_seconds"), [(1, 2.2), (35, 2.2), (200, 10.2), (3000, 30.2)])
def test_backoff_is_short_while_a_failover_is_likely(outage_seconds, max_seconds):
    network = FailoverNetwork("server-requester")
    network.deliver_message()
    network.refusing_addresses.add("a")
    network.reset_connections()
    network.advance_time(outage_seconds)
    assert network.channel.attempts < 220
    network.start_instance("b")
    assert network.deliver_message() < max_seconds


def test_retry_limit_counts_rounds_and_keeps_the_configured_backoff():
    network = FailoverNetwork(retry_min=10, retry_limit=3)
    network.refusing_addresses.add("a")
    network["SHOP"].put("HQ", b"order")
    assert network.advance_until(lambda: network.channel.state is State.STOPPED) > 5 + 10 + 15
    assert network.channel.reason == "reached retry_limit = 3: a refused the connection; b refused the connection"


def test_stopped_channel_stops_probing():
    network = FailoverNetwork()
    network.freeze_address("a")
    network["SHOP"].put("HQ", b"order")
    network.advance_time(3)
    network.channel.stop(network.channel._reason, force=True)
    network.advance_time(0.1)
    network.add_address("b")
    frame_count = network.frames_sent
    network.advance_time(60)
    assert (network.channel.state, network.frames_sent) == (State.STOPPED, frame_count)


@pytest.mark.parametrize("pair", TYPE_PAIRS)
def test_each_new_instance_displaces_the_frozen_one_without_being_taken_for_a_clone(pair):
    network = MemoryNetwork()
    origin, destination = ("HQ", "SHOP") if TYPE_PAIRS[pair][2] else ("SHOP", "HQ")
    network.define_channel(origin, destination, pair)
    received_bodies = network[destination].inbounds[origin].received_bodies
    for count in range(1, 12):
        network[origin].put(destination, b"order")
        assert network.advance_until(lambda count=count: len(received_bodies) == count) < 1
        network.drop_frames()
        network["HQ"].restart_process()
        network["HQ"].apply_specs()
    assert network["SHOP"].rejection_texts == []


@pytest.mark.parametrize("seed", range(12))
def test_channel_recovers_from_any_sequence_of_faults(seed):
    random = Random(seed)
    network = FailoverNetwork(random.choice(list(ORIGINS_BY_PAIR)), ("a", "b", "c"), random.choice([0.01, 0.4, 2]))
    network.node_names = dict.fromkeys("abc", "HQ")
    faults = [
        network.add_address,
        network.start_instance,
        network.freeze_address,
        network.refusing_addresses.add,
        lambda address: network.node_names.update({address: "OTHER"}),
        lambda address: network.reset_connections(),
        lambda address: network.channel.stop(network.channel._reason, force=random.random() < 0.5),
        lambda address: network.channel.restart(network.channel._reason),
    ]
    bodies = [b"%d" % number for number in range(40)]
    for body in bodies:
        network[network.origin].put(network.destination, body)
        random.choice(faults)(random.choice("abc"))
        network.advance_time(random.choice([0, 0.02, 1, 7, 25]))
    network.add_address(random.choice("abc"))
    network.channel.restart(network.channel._reason)
    received_bodies = network[network.destination].inbounds[network.origin].received_bodies
    network.advance_until(lambda: list(received_bodies) == bodies, timeout=150)
