"""The network files of the console's tests, and a helper that creates failed messages."""

from tests.harness.files import FAST_RETRIES

#: Both shops dial HQ, which manages them.
FLEET = f"""insecure = true
managed_by = "HQ"
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
http = "<http>"
[nodes.HQ.queues.ORDERS]
[nodes.HQ.queues.TO_ORDERS]
target = "ORDERS"
[nodes.SHOP1]
http = "<shop_http>"
[nodes.SHOP2]

[systems.erp]
node = "HQ"
[systems.till1]
node = "SHOP1"
groups = ["tills"]
[systems.till2]
node = "SHOP2"
groups = ["tills"]

[classes.order]
[classes.price]

[[routes]]
class = "price"
source = "erp"
destination = "tills"
"""
#: A Kafka source whose broker address has no listener.
BRIDGE = '[kafka.sources.web]\nbrokers = ["<kafka>"]\ntopic = "orders"\nsystem = "erp"\nclass = "order"\n'


def put_failed_messages(node, queue, count, reason="no such article", **options):
    """Put `count` messages to `queue`, fail them with `reason`, and return their ids."""
    ids = [node.client.put(queue, b"tea %d" % number, **options) for number in range(count)]
    node.client.fail(node.client.get(queue, count), reason)
    return ids
