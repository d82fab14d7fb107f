"""A route is removed from the config while its messages are stored."""

import pytest

from qmgr.config import edit
from tests.harness.files import TWO_NODES

CONFIG = f"""{TWO_NODES}
[systems.erp]
node = "HQ"
[systems.till]
node = "SHOP1"
[classes.order]
[[routes]]
class = "order"
source = "till"
destination = "erp"
"""


@pytest.mark.slow
def test_pending_messages_of_removed_route_are_kept_counted_and_delivered(network):
    net = network(CONFIG)
    (shop,) = net.start("SHOP1")
    waiting_ids = [shop.client.publish("order", b"%d" % number, source="till") for number in range(3)]
    edit.remove_route(net.path, "order", "till", "erp")
    shop.reload()
    shop.client.publish("order", b"unrouted", source="till")
    shop.kill()
    assert shop.start().get_queue("HQ").depth == 3
    assert [message.id for message in net["HQ"].start().consume_messages("erp", 3)] == waiting_ids
