"""A managed network in which SHOP2 is behind the hop HUB and accepts only small messages. SHOP3 never runs."""

from qmgr.api.operating import ChangeMessages
from tests.harness.files import FAST_RETRIES

SIZE_LIMIT = 'max_message_size = "1KiB"'
HUB_NETWORK = f"""insecure = true
managed_by = "HQ"
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
http = "<http>"
queues = {{ ORDERS = {{}}, COPIES = {{}} }}
[nodes.HUB]
address = "<HUB>"
[nodes.SHOP1.queues.PRICES]
[nodes.SHOP2]
via = "HUB"
{SIZE_LIMIT}
queues = {{ PRICES = {{}} }}
[nodes.SHOP3.queues.PRICES]
"""


def start_nodes(network, *names):
    """Start HQ and the nodes `names`, wait until each has exchanged a message with HQ, and return them all."""
    hq, *nodes = network(HUB_NETWORK).start("HQ", *names)
    for node in nodes:
        node.client.put("ORDERS@HQ", b"")
    hq.consume_messages("ORDERS", len(nodes))
    for name in {"HUB", "SHOP1"} & set(names):
        hq.wait_for_state(f"HQ.TO.{name}", "running")
    return hq, *nodes


def resend_dead_letter(hub, shop2, message_id):
    """Lift the size limit of SHOP2, send the dead letter `message_id` on from `hub`, and process it."""
    hub.network.write(HUB_NETWORK.replace(SIZE_LIMIT, ""))
    shop2.stop()
    hub.reload()
    shop2.start()
    hub.wait_for_state("HUB.TO.SHOP2", "running")
    assert hub.client.call(ChangeMessages("move", "DEAD", ids=[message_id])).count == 1
    assert [message.id for message in shop2.consume_messages("PRICES", 1)] == [message_id]
