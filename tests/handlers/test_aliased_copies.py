"""Two nodes whose configs disagree: a system that the origin routes to is an alias on the node that hosts it."""

import pytest

from qmgr.api.operating import ChangeCopies, ShowMessage
from tests.harness.files import FAST_RETRIES

pytestmark = pytest.mark.slow

COMMON_CONFIG = f"""insecure = true
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
[nodes.SHOP1]
via = "HQ"
[systems.till]
node = "SHOP1"
[systems.scale]
node = "SHOP1"
groups = ["readers"]
[systems.erp]
node = "HQ"
groups = ["readers"]
[classes.note]
[[routes]]
class = "note"
source = "till"
destination = "readers"
"""


def start_nodes(network, alias_target):
    """On SHOP1, `crm` is a system of HQ. On HQ it is an alias of `alias_target`."""
    hq_network = network(COMMON_CONFIG + f'[nodes.HQ.queues.crm]\ntarget = "{alias_target}"\n')
    shop_network = network(COMMON_CONFIG + '[systems.crm]\nnode = "HQ"\ngroups = ["readers"]\n', hq_network.addresses)
    return hq_network["HQ"].start(), shop_network["SHOP1"].start()


def test_alias_of_another_recipient_does_not_duplicate_message(network):
    hq, shop = start_nodes(network, "erp")
    message_id = shop.client.publish("note", b"", source="till")
    shop.wait_for_depth("HQ", 0)
    assert [row.queue for row in hq.client.call(ShowMessage(message_id))] == ["erp"]


def test_copy_aliased_back_to_origin_has_separate_history(network):
    _, shop = start_nodes(network, "scale@SHOP1")
    message_id = shop.client.publish("note", b"", source="till")
    shop.wait_for_depth("scale", 2)
    shop.client.fail(shop.client.get("scale", 1), "no such article")
    shop.consume_messages("scale", 1)
    copies = [copy for copy in shop.client.trace(message_id)[0].copies if copy.destination == "scale"]
    assert sorted(copy.status for copy in copies) == ["error", "processed"]
    assert shop.client.call(ChangeCopies("retry", ids=[message_id], destination="scale", status="error")).count == 1
