"""The trial and rollback of a pushed config that changes the route to the manager."""

from tests.fleet.fixtures import FAST_ROLLBACK_FILE, NETWORK_FILE, read_push_states, replace_manager_address
from tests.harness import wait_until


def test_push_with_wrong_manager_address_is_rolled_back(start_fleet):
    fleet = start_fleet("SHOP1")
    managed_node = fleet["SHOP1"]
    proven_digest = fleet.push_config(NETWORK_FILE + "# good\n").digest
    fleet.wait_for_config_state("SHOP1", "current")

    fleet.push_config(replace_manager_address(FAST_ROLLBACK_FILE))

    row = fleet.wait_for_row("SHOP1", lambda row: "disconnected SHOP1 from HQ" in row.config_reason)
    assert (row.config_state, row.config_digest, row.push) == ("rolled_back", proven_digest, 1)
    sent_id = managed_node.client.put("ORDERS@HQ", b"still flowing")
    assert fleet.hq.consume_messages("ORDERS", 1)[0].id == sent_id
    fleet.push_config(NETWORK_FILE)
    fleet.wait_for_config_state("SHOP1", "current")


def test_crash_during_trial_restarts_with_proven_config(start_fleet):
    fleet = start_fleet("SHOP1")
    managed_node = fleet["SHOP1"]
    proven_digest = managed_node.get_status().config_digest
    candidate_digest = fleet.push_config(replace_manager_address(NETWORK_FILE)).digest
    wait_until(lambda: managed_node.get_status().config_digest == candidate_digest)
    managed_node.kill()
    fleet.hq.stop()
    managed_node.start()

    status = managed_node.get_status()
    assert (status.config_digest, status.config_path) == (proven_digest, str(managed_node.network.path))
    assert any("restarted during the trial" in problem.text for problem in status.problems)


def test_valid_config_is_retried_after_manager_outage_during_trial(start_fleet):
    fleet = start_fleet("SHOP1")
    managed_node = fleet["SHOP1"]
    new_address_text = FAST_ROLLBACK_FILE.replace("<HQ>", "<NEW>")
    fleet.push_config(new_address_text.replace('listen = "<NEW>"', 'listen = "<HQ>"'))
    wait_until(lambda: read_push_states(managed_node))
    fleet.hq.stop()
    trial_count = read_push_states(managed_node).count("trial")
    wait_until(lambda: read_push_states(managed_node).count("trial") > trial_count, "the node to try both configs")

    fleet.manager_network.write(new_address_text)
    fleet.hq.start()

    wait_until(lambda: read_push_states(managed_node)[-1] == "current")
    assert managed_node.get_channel("HQ.TO.SHOP1").address == fleet.manager_network.get_address("NEW")


def test_config_that_changes_manager_route_is_kept_after_echo(start_fleet):
    fleet = start_fleet("SHOP1")
    fleet.push_config(NETWORK_FILE.replace("[defaults.channel]", '[defaults.channel]\nheartbeat = "5s"'))
    fleet.wait_for_config_state("SHOP1", "current")
    assert read_push_states(fleet["SHOP1"]) == ["trial", "current"]


def test_node_that_shares_manager_file_rolls_back_to_previous_config(network):
    net = network(NETWORK_FILE)
    hq, managed_node = net.start("HQ", "SHOP1")
    proven_digest = managed_node.get_status().config_digest
    net.write(replace_manager_address(FAST_ROLLBACK_FILE))
    hq.run_cli("config", "push", "--wait", "0")

    wait_until(lambda: read_push_states(managed_node)[:2] == ["trial", "rolled_back"])
    wait_until(lambda: managed_node.get_status().config_digest == proven_digest)
