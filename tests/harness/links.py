"""A network in which SHOP1 reaches HQ through a `FaultProxy`."""

from contextlib import contextmanager

from tests.harness.fault_proxy import FaultProxy
from tests.harness.files import FAST_RETRIES


def build_proxied_file(settings="", extra_tables=""):
    """Return a network file in which SHOP1 has no address. `settings` go in [defaults.channel]."""
    return f"""insecure = true
{FAST_RETRIES}{settings}
[nodes.HQ]
address = "<PROXY>"
listen = "<HQ>"
[nodes.HQ.queues.ORDERS]

[nodes.SHOP1]
[nodes.SHOP1.queues.PRICES]
{extra_tables}"""


@contextmanager
def start_proxied_network(network, settings="", extra_tables=""):
    """Yield the running nodes SHOP1 and HQ, and the proxy between them."""
    proxied_network = network(build_proxied_file(settings, extra_tables))
    with FaultProxy(proxied_network.get_address("PROXY"), proxied_network.get_address("HQ")) as proxy:
        yield *proxied_network.start("SHOP1", "HQ"), proxy


def read_anonymous_memory(node):
    """Return the daemon's anonymous memory in MiB."""
    with open(f"/proc/{node.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon:")) / 1024
