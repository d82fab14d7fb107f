"""Random stops, kills, restarts and backlogs. After each, no view may hide a node whose messages cannot move."""

import os
from random import Random

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from qmgr.api.fleet import ListNodes
from qmgr.api.operating import StartChannels, StopChannels
from qmgr.api.tokens import CreateToken, Scope
from qmgr.fleet.reported_health import MAX_REPORT_AGE
from qmgr.fleet.reporter import compute_backlogs
from qmgr.handlers.peer_health import BEHIND_SECONDS
from tests.fleet.health.simulated_fleet import NETWORK_FILE, SimulatedFleet
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES

# The simulation is deterministic and each wait has its own limit, so the timeout must not decide a result.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SEED_COUNT = int(os.environ.get("QMGR_HEALTH_SEEDS", "12"))
STEP_COUNT = 15
#: Each node, and its neighbour towards the manager.
HOPS = {"SHOP1": "HQ", "SHOP2": "HQ", "REGION": "HQ", "SHOP3": "REGION"}
NODES = ["HQ", *HOPS]


def list_channel_ends(name):
    """Return the node and the channel of each of the four ends between `name` and its hop."""
    pair = name, HOPS[name]
    return [(node, ".TO.".join(direction)) for node in pair for direction in (pair, pair[::-1])]


def list_path(name):
    return [name, *list_path(HOPS[name])] if name in HOPS else []


def get_fact_keys(facts):
    return {(fact.code, fact.node, fact.subject) for fact in facts}


def read_metric_views(families):
    """Return the unhealthy peers, each peer's facts, and the peers whose backlog is known."""
    samples = {family.name: family.samples for family in families}
    fact_keys = {name: set() for name in HOPS}
    for sample in samples["qmgr_peer_fact_since_timestamp_seconds"]:
        fact_keys[sample.labels["peer"]].add(tuple(sample.labels[key] for key in ("code", "location", "subject")))
    unhealthy_names = {sample.labels["peer"] for sample in samples["qmgr_peer_healthy"] if not sample.value}
    return unhealthy_names, fact_keys, {sample.labels["peer"] for sample in samples["qmgr_peer_outbound_messages"]}


def read_row_views(rows):
    return (
        {row.name for row in rows if row.health.severity.needs_attention},
        {row.name: get_fact_keys(row.health.facts) for row in rows},
        {row.name for row in rows if row.from_node},
    )


class FaultModel:
    """Applies random actions to a simulated fleet, and checks the manager's view against what they did."""

    def __init__(self, fleet):
        self.fleet = fleet
        self.stopped_ends = set()
        self.actions = []

    def apply_random_action(self):
        fleet, random = self.fleet, self.fleet.random
        running_nodes = [name for name in NODES if fleet.machines[name].broker]
        action = random.choice(["stop", "stop", "start", "start", "kill", "restart", "restart", "put", "put", "fill"])
        node = random.choice(running_nodes)
        if action == "stop":
            ends = [end for name in HOPS for end in list_channel_ends(name) if end[0] == node]
            self.stopped_ends.add(end := random.choice(ends))
            fleet.stop_channel(*end, force=random.random() < 0.3)
            self.actions.append((action, end))
        elif action == "start":
            for end in [end for end in sorted(self.stopped_ends) if end[0] in running_nodes][:2]:
                self.stopped_ends.remove(end)
                fleet.start_channel(*end)
                self.actions.append((action, end))
        elif action == "kill" and node != "HQ":
            is_silent = random.random() < 0.5
            fleet.machines[node].kill(silently=is_silent)
            self.actions.append((action, node, is_silent))
        elif action in ("kill", "restart"):
            machine = fleet.machines[random.choice([node, *(name for name in NODES if name not in running_nodes)])]
            machine.kill() if action == "kill" else machine.shut_down()
            fleet.run_for(random.choice([0, 5, 50]))
            machine.boot()
            self.actions.append(("restart", machine.name, action))
        else:
            target = (
                f"{'SMALL' if action == 'fill' else 'INBOX'}@{random.choice([name for name in NODES if name != node])}"
            )
            for _ in range(3):
                fleet.call(node, "put", target, b"x")
            self.actions.append((action, node, target))

    def check_views(self):
        fleet, overview = self.fleet, self.fleet.machines["HQ"].overview
        rows = fleet.get_rows()
        assert overview.get_status().peers == [row.health for row in rows.values()]
        assert read_metric_views(overview.get_metrics()) == read_row_views(list(rows.values()))
        for name, row in rows.items():
            machine = fleet.machines[name]
            if machine.broker and row.from_node:
                assert row.from_node.count == sum(
                    backlog.count for backlog in compute_backlogs(machine.broker).values()
                )
            for fact in row.health.facts:
                if "--on" in fact.text:
                    assert not self._has_fault(fact.text.partition("--on ")[2].split()[0]), fact
        for name in self._find_stuck_nodes():
            # A node with no connection that nobody needs is shown as idle, with its backlog unknown.
            row = rows[name]
            is_unknown = row.health.severity == "idle" and row.from_node is None and not row.to_node.count
            assert row.health.severity.needs_attention or is_unknown, row

    def check_faults_are_shown(self):
        """Call this once every report would be overdue."""
        rows = self.fleet.get_rows()
        for name in self._find_stuck_nodes() | {name for name in HOPS if not self.fleet.machines[name].broker}:
            assert rows[name].health.severity.needs_attention, rows[name]

    def heal(self):
        fleet = self.fleet
        for machine in fleet.machines.values():
            machine.boot()
        for end in sorted(self.stopped_ends):
            fleet.start_channel(*end)
        self.stopped_ends.clear()
        deadline = fleet.scheduler.now + 3600
        while any(compute_backlogs(machine.broker) for machine in fleet.machines.values()):
            assert fleet.scheduler.now < deadline, "The backlogs remain after an hour of simulated time"
            for name in NODES:
                if messages := fleet.call(name, "get", "SMALL", 2):
                    fleet.call(name, "ack", messages)
            fleet.run_for(2)
        fleet.run_for(BEHIND_SECONDS + 10)

    def _has_fault(self, name):
        return any(
            not self.fleet.machines[node].broker or self.stopped_ends.intersection(list_channel_ends(node))
            for node in list_path(name)
        )

    def _find_stuck_nodes(self):
        """Return the managed nodes that still hold a message, or for which the manager holds one."""
        stuck_nodes = set()
        for name, machine in self.fleet.machines.items():
            for destination in compute_backlogs(machine.broker) if machine.broker else ():
                stuck_nodes.add(destination if name == "HQ" else name)
        return stuck_nodes


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_simulated_fleet_never_hides_stuck_messages(seed, monkeypatch):
    # The checks for a due report would otherwise take most of the run's time.
    monkeypatch.setattr("qmgr.fleet.reporter.CHECK_INTERVAL", 5.0)
    with SimulatedFleet(seed) as fleet:
        model = FaultModel(fleet)
        try:
            for _ in range(STEP_COUNT):
                model.apply_random_action()
                fleet.run_for(BEHIND_SECONDS + 15)
                model.check_views()
            fleet.run_for(MAX_REPORT_AGE)
            model.check_faults_are_shown()
            model.heal()
            model.check_views()
            assert [fact for row in fleet.get_rows().values() for fact in row.health.facts] == []
        except AssertionError as error:
            error.add_note(f"Actions: {model.actions}")
            raise


def test_daemons_never_hide_stuck_messages_in_any_view(network):
    text = NETWORK_FILE.replace('[defaults.channel]\nretry_max = "10s"\ndisconnect_after = "2m"\n', FAST_RETRIES + "\n")
    test_network = network(text.replace("[nodes.HQ]\n", '[nodes.HQ]\nhttp = "<http>"\n'))
    hq, *_ = test_network.start(*NODES)
    headers = {"Authorization": f"Bearer {hq.client.call(CreateToken('reader', Scope.READ)).token}"}
    random = Random(1)

    def fetch_path(path):
        return httpx.get(
            f"http://{test_network.get_address('http')}{path}", headers=headers, timeout=40, trust_env=False
        )

    def read_json_view(peers):
        return {
            peer["name"]: {(fact["code"], fact["node"], fact["subject"]) for fact in peer["facts"]} for peer in peers
        }

    def wait_for_agreement(is_expected):
        def is_agreed():
            views = read_row_views(hq.client.call(ListNodes()).nodes)
            return (
                is_expected(*views)
                and read_metric_views(text_string_to_metric_families(fetch_path("/metrics").text)) == views
                and read_json_view(fetch_path("/v1/status").json()["peers"]) == views[1]
                and read_json_view(row["health"] for row in fetch_path("/v1/nodes").json()["nodes"]) == views[1]
            )

        wait_until(is_agreed, lambda: hq.client.call(ListNodes()).nodes, 120)

    wait_for_agreement(lambda unhealthy_names, *_: not unhealthy_names)
    for name in random.sample(sorted(HOPS), 3):
        node, channel = random.choice(list_channel_ends(name))
        test_network[node].client.call(StopChannels(channel))
        origin, destination = channel.split(".TO.")
        test_network[origin].client.put_many(f"INBOX@{destination}", [b"x"] * 40)
        expected_keys = {("stopped", node, channel)}
        wait_for_agreement(lambda _, fact_keys, __, name=name, keys=expected_keys: keys <= fact_keys[name])
        if name == "SHOP3" or random.random() < 0.5:
            hq.kill()
            hq.start()
            wait_for_agreement(lambda _, fact_keys, __, name=name, keys=expected_keys: keys <= fact_keys[name])
        for arguments in ["node", "list"], ["status"]:
            assert f"stopped at {node} for " in hq.run_cli(*arguments).stdout
        test_network[node].client.call(StartChannels(channel))
        wait_for_agreement(lambda unhealthy_names, *_: not unhealthy_names)
    test_network["SHOP1"].kill()
    wait_for_agreement(
        lambda unhealthy_names, _, known_names: unhealthy_names == {"SHOP1"} == HOPS.keys() - known_names
    )
    assert "1 unhealthy peer" in hq.run_cli("status", "--strict", status=1).stdout
