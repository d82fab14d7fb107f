"""The network that the handler tests share, and functions that query its nodes.

SHOP2 is reached through HQ, and SHOP3 never runs.
"""

from qmgr.api.operating import ChangeMessages, ListMessages, ListQueues
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES

ROUTES = [
    ("order", "tills", "erp"),
    ("price", "erp", "tills"),
    ("price", "erp", "till1"),
    ("note", "erp", "crm"),
    ("note", "till1", "erp"),
    ("note", "till1", "till2"),
    ("note", "crm", "small"),
    ("note", "crm", "closed"),
    ("note", "crm", "erp"),
    ("note", "till2", "small"),
    ("note", "till2", "erp"),
    ("query", "tills", "erp"),
    ("query", "crm", "erp"),
    ("stock", "erp", "tills"),
    ("acme/order", "acme_till", "acme_erp"),
]

CONFIG = f"""insecure = true
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
max_message_size = "1MiB"
[nodes.HQ.queues]
A = {{}}
B = {{}}
small = {{ max_depth = 2 }}
closed = {{ put = false }}
[nodes.SHOP1]
address = "<SHOP1>"
[nodes.SHOP2]
via = "HQ"
[nodes.SHOP3]
address = "<SHOP3>"
[nodes.SHOP3.queues.A]

[systems]
erp = {{ node = "HQ" }}
crm = {{ node = "HQ" }}
small = {{ node = "HQ" }}
closed = {{ node = "HQ" }}
till1 = {{ node = "SHOP1", groups = ["tills"] }}
till2 = {{ node = "SHOP2", groups = ["tills"] }}
till3 = {{ node = "SHOP3", groups = ["tills"] }}
acme_erp = {{ node = "HQ", company = "acme" }}
acme_till = {{ node = "SHOP1", company = "acme" }}

[classes]
order = {{ priority = 7 }}
price = {{}}
note = {{}}
query = {{}}
stock = {{}}
"acme/order" = {{}}
""" + "".join(
    f'[[routes]]\nclass = "{message_class}"\nsource = "{source}"\ndestination = "{destination}"\n'
    for message_class, source, destination in ROUTES
)


def get_copies(node, key):
    """Return the copies in `node`'s trace of the message with the id or dedupe key `key`, by destination."""
    return {copy.destination: copy for copy in node.client.trace(key)[0].copies}


def wait_for_copy(node, key, destination, **expected):
    """Wait until the copy for `destination` has the `expected` field values, and return it."""

    def find_matching_copy():
        copy = get_copies(node, key)[destination]
        return all(getattr(copy, name) == value for name, value in expected.items()) and copy

    return wait_until(find_matching_copy, lambda: f"expected {expected}, but found {get_copies(node, key)}")


def list_queue_messages(node, queue, **filters):
    return node.client.call(ListMessages(queue, limit=10_000, **filters)).messages


def get_statuses(node, queue):
    return {message.id: message.status for message in list_queue_messages(node, queue)}


def change_messages(node, action, queue=None, **options):
    return node.client.call(ChangeMessages(action, queue, **options))


def purge_queues(node):
    """Delete the messages in all queues of `node`."""
    for queue in node.client.call(ListQueues()):
        if queue.depth or queue.failed:
            change_messages(node, "delete", queue.name)
