"""Commands and pushes reach a shop behind a hop throughout an upgrade from release 0.1.0."""

import pytest

from qmgr.tls import authority
from tests.certificates.fixtures import NETWORK_FILE, create_released_ca
from tests.compatibility.fleet import MixedVersionFleet
from tests.harness import wait_until
from tests.harness.terminal import bind_cli


def push_and_command(client, shop_name):
    from qmgr.api.fleet import OnNode, PushFile
    from qmgr.api.operating import ListQueues

    client.call(PushFile())
    create_request = getattr(OnNode, "from_request", None) or OnNode.of
    return b"PRICES" in client.call(create_request(shop_name, ListQueues(), 120))


@pytest.mark.slow
@pytest.mark.parametrize("old_name", ["HQ", "SHOP2"])
def test_manager_and_shop_are_upgraded_in_either_order(network, release_directory, old_name):
    manager_name, shop_name = ("OLD" if name == old_name else name for name in ("HQ", "SHOP2"))
    test_network = network(NETWORK_FILE.replace(old_name, "OLD"))
    create_released_ca(test_network.directory / "tls")
    for name in manager_name, "REGION", shop_name:
        authority.issue_certificate(test_network.directory / "tls", name)
    fleet = MixedVersionFleet(test_network, release_directory)
    fleet.start(manager_name, "REGION", shop_name)
    manager, shop = test_network[manager_name], test_network[shop_name]
    assert fleet.call(manager_name, push_and_command, shop_name)
    wait_until(lambda: (shop.data / "pushed.toml").exists())

    fleet.upgrade()
    assert fleet.call(manager_name, push_and_command, shop_name)
    wait_until(lambda: any(event["number"] > 1 for event in shop.read_log_events("push received")))
    bind_cli(manager)("--on", shop_name, "token", "create", "reader", "--read", "--timeout", "2m")
    assert (shop.get_status().dead, shop.read_log_events("push ignored")) == (0, [])
