"""The facts that the manager shows for each kind of fault, on a simulated fleet."""

from datetime import UTC, datetime

import pytest

from qmgr.api.reports import PartInfo
from qmgr.fleet.reported_health import MAX_REPORT_AGE
from tests.fleet.health.simulated_fleet import NETWORK_FILE, SimulatedFleet

pytestmark = pytest.mark.slow
#: Each node and its neighbour towards the manager.
LINKS = [("SHOP1", "HQ"), ("SHOP2", "HQ"), ("SHOP3", "REGION")]


@pytest.fixture
def fleet():
    with SimulatedFleet() as simulated_fleet:
        assert all(row.health.summary == ["running"] for row in simulated_fleet.get_rows().values())
        yield simulated_fleet


def get_facts(fleet, name):
    return {fact.code: fact for fact in fleet.get_health(name).facts}


def get_age(fleet, timestamp):
    return fleet.machines["HQ"].clocks.get_wall_time() - timestamp.timestamp()


def assert_recovers(fleet, name):
    fleet.run_for(30)
    assert fleet.get_health(name).summary == ["running"]


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(("shop", "hop"), LINKS)
def test_sending_end_stopped_at_shop_makes_backlog_unknown(fleet, shop, hop, force):
    channel = f"{shop}.TO.{hop}"
    fleet.stop_channel(shop, channel, force=force)
    fleet.call(shop, "put_many", "INBOX@HQ", [b"order"] * 40)
    fleet.run_for(20)

    row = fleet.get_rows()[shop]
    assert row.health.summary == [f"stopped at {shop} for 20s", "backlog unknown"]
    assert row.health.facts[0].text.endswith(f"At {shop}, run: qmgr channel start {channel}")
    assert (row.from_node, row.health.accepts_commands) == (None, False)
    fleet.start_channel(shop, channel)
    assert_recovers(fleet, shop)


@pytest.mark.parametrize(("shop", "hop"), LINKS)
def test_receiving_end_stopped_at_shop_is_no_outage(fleet, shop, hop):
    channel = f"{hop}.TO.{shop}"
    fleet.stop_channel(shop, channel)
    fleet.call("HQ", "put", f"INBOX@{shop}", b"price")
    fleet.run_for(20)

    row = fleet.get_rows()[shop]
    (fact,) = row.health.facts
    assert (fact.code, fact.node, row.connected, row.from_node.count) == ("stopped", shop, True, 0)
    assert fact.text.endswith(f"At {shop}, run: qmgr channel start {channel}")
    fleet.start_channel(shop, channel)
    assert_recovers(fleet, shop)


def test_stop_during_outage_is_shown_with_its_own_time_after_reconnection(fleet):
    fleet.machines["HQ"].kill()
    fleet.stop_channel("SHOP1", "SHOP1.TO.HQ")
    fleet.run_for(100)
    fleet.machines["SHOP1"].shut_down()
    fleet.machines["SHOP1"].boot()
    fleet.machines["HQ"].boot()
    fleet.run_for(20)
    assert fleet.get_health("SHOP1").summary == ["stopped at SHOP1 for 2m", "backlog unknown"]


def test_stop_at_hop_is_advised_remotely_only_while_the_hop_is_reachable(fleet):
    fleet.stop_channel("REGION", "REGION.TO.SHOP3")
    fleet.run_for(20)
    assert get_facts(fleet, "SHOP3")["stopped"].text.endswith("Run: qmgr --on REGION channel start REGION.TO.SHOP3")

    fleet.stop_channel("HQ", "HQ.TO.REGION")
    facts = get_facts(fleet, "SHOP3")
    assert facts["stopped"].text.endswith("At REGION, run: qmgr channel start REGION.TO.SHOP3")
    assert facts["unreachable"].label == "no path through REGION"


@pytest.mark.parametrize("is_crash", [False, True])
@pytest.mark.parametrize(("shop", "hop"), LINKS)
def test_outage_and_stop_keep_their_durations_through_restarts(fleet, shop, hop, is_crash):
    fleet.machines[shop].kill()
    fleet.run_for(100)
    fleet.stop_channel(hop, f"{hop}.TO.{shop}")
    fleet.run_for(50)
    for name in {"HQ", hop}:
        fleet.machines[name].kill() if is_crash else fleet.machines[name].shut_down()
    fleet.run_for(10)
    for name in "HQ", hop:
        fleet.machines[name].boot()
    fleet.run_for(40)

    ages = {code: get_age(fleet, fact.since) for code, fact in get_facts(fleet, shop).items()}
    assert ages == pytest.approx({"offline": 200, "stopped": 100, "backlog_unknown": 200}, abs=1)
    assert get_age(fleet, fleet.get_rows()[shop].last_seen) == pytest.approx(200, abs=1)


def test_shop_that_dies_while_the_manager_is_down_is_offline_since_the_last_contact(fleet):
    fleet.run_for(100)
    fleet.machines["HQ"].shut_down()
    fleet.machines["SHOP1"].kill()
    fleet.run_for(100)
    fleet.machines["HQ"].boot()
    fleet.run_for(20)
    assert fleet.get_health("SHOP1").summary == ["offline for 2m", "backlog unknown"]


def test_stopping_both_ends_at_the_manager_is_no_outage(fleet):
    fleet.stop_channel("HQ", "*SHOP1*")
    fleet.run_for(100)
    row = fleet.get_rows()["SHOP1"]
    assert [fact.code for fact in row.health.facts] == ["stopped", "stopped", "backlog_unknown"]
    assert get_age(fleet, row.last_seen) <= 10


def test_shop_that_is_cut_off_from_the_manager_is_not_seen_through_another_shop():
    with SimulatedFleet(text=NETWORK_FILE + '[nodes.SHOP2.channels."SHOP2.TO.SHOP1"]\nheartbeat = "5s"\n') as fleet:
        fleet.stop_channel("SHOP1", "*HQ*")
        fleet.run_for(100)
        assert fleet.machines["SHOP2"].overview.get_status().channels["running"] >= 2
        row = fleet.get_rows()["SHOP1"]
        assert (row.connected, round(get_age(fleet, row.last_seen))) == (False, 100)


def test_shops_without_a_route_exchange_messages_through_the_manager(fleet):
    assert [peer.name for peer in fleet.machines["SHOP2"].overview.get_status().peers] == ["HQ"]
    for origin, destination in ("SHOP1", "SHOP2"), ("SHOP2", "SHOP3"), ("SHOP3", "SHOP1"):
        message_id = fleet.call(origin, "put", f"INBOX@{destination}", b"transfer")
        assert [message.id for message in fleet.call(destination, "get", "INBOX", wait=10)] == [message_id]


@pytest.mark.parametrize(
    ("origin", "destination", "shop"), [("HQ", "SHOP1", "SHOP1"), ("SHOP2", "HQ", "SHOP2"), ("HQ", "SHOP3", "SHOP3")]
)
def test_full_destination_is_blocked_until_it_is_drained(fleet, origin, destination, shop):
    for _ in range(3):
        fleet.call(origin, "put", f"SMALL@{destination}", b"x")
    fleet.run_for(100)
    facts = get_facts(fleet, shop)
    assert {code: get_age(fleet, fact.since) for code, fact in facts.items()} == pytest.approx(
        {"blocked": 100, "behind": 100}, abs=6
    )
    fleet.call(destination, "ack", fleet.call(destination, "get", "SMALL", 2))
    assert_recovers(fleet, shop)


def test_suspended_subqueue_is_behind_although_its_channel_runs(fleet):
    fleet.call("SHOP1", "put", "INBOX@HQ", b"sent")
    fleet.run_for(1)
    queues = fleet.machines["SHOP1"].broker.queues
    for key, send_subqueue in queues.transmission_queues["HQ"].send_subqueues.items():
        if key.queue == "INBOX":
            queues.suspend_send_subqueue(send_subqueue.subqueue)
    fleet.call("SHOP1", "put", "INBOX@HQ", b"suspended")
    fleet.run_for(70)
    assert fleet.get_health("SHOP1").summary == ["behind for 1m10s"]


def test_failing_bridge_is_a_fact_between_its_restarts_until_it_runs(fleet):
    shop = fleet.machines["SHOP1"]
    for state, is_healthy in ("retrying", False), ("starting", True), ("stopped", False), ("starting", True):
        now = datetime.fromtimestamp(shop.clocks.get_wall_time(), UTC)
        shop.parts = [PartInfo("sales", "file source", state, "no such directory", now, is_healthy)]
        fleet.run_for(12)
        assert list(get_facts(fleet, "SHOP1")) == ["bridge"]
    assert fleet.get_health("SHOP1").summary == ["sales not running for 48s"]
    shop.parts = [PartInfo("sales", "file source", "running", "", now, True)]
    assert_recovers(fleet, "SHOP1")


def test_overdue_report_makes_backlog_unknown(fleet):
    fleet.machines["SHOP1"].reporter._timer.cancel()
    fleet.run_for(MAX_REPORT_AGE)
    row = fleet.get_rows()["SHOP1"]
    assert (row.connected, row.from_node, row.health.summary) == (True, None, ["backlog unknown"])
    assert row.health.facts[0].text.endswith("At SHOP1, run: qmgr status")


def test_failed_and_unprocessed_messages_are_facts_from_their_beginning(fleet, monkeypatch):
    monkeypatch.setattr("qmgr.fleet.reported_health.UNPROCESSED_SECONDS", 100)
    fleet.call("SHOP1", "put_many", "INBOX", [b"failed", b"unprocessed"])
    fleet.call("SHOP1", "fail", fleet.call("SHOP1", "get", "INBOX"), "no such product")
    fleet.run_for(400)
    ages = {code: get_age(fleet, fact.since) for code, fact in get_facts(fleet, "SHOP1").items()}
    assert ages == pytest.approx({"failed": 400, "unprocessed": 400}, abs=3)


def test_heartbeats_and_repeated_failures_cause_no_commit_of_their_own(fleet):
    for name in "SHOP2", "REGION":
        fleet.machines[name].kill()
    fleet.call("HQ", "put", "INBOX@SHOP2", b"price")
    fleet.machines["SHOP1"].reporter._timer.cancel()
    # Until the idle channel has closed, and the records of the first reports have been archived.
    fleet.run_for(200)
    broker = fleet.machines["HQ"].broker
    commit_number, stats = broker.store.meta.commit_number, broker.channels.initiator.sending_ends["SHOP2"].stats
    retry_count = stats.retries
    fleet.run_for(100)
    assert stats.retries - retry_count >= 9
    # An idle node commits once a minute in any case.
    assert broker.store.meta.commit_number - commit_number <= 2
