"""The network file that `qmgr init` writes."""

from typing import Final

_TLS: Final = """\
# Nodes connect with mutual TLS, with each node's files in tls/<name>: see "qmgr tls --help".
# For plain TCP on a network that you trust, uncomment the next line.
# insecure = true"""

_INSECURE: Final = """\
# Plain TCP: any host that can connect to a node can impersonate another. Remove this line for mutual TLS.
insecure = true"""

_TEXT: Final = """\
# The whole network, in one file that is the same on every node. It holds no secrets.
# After a change, run "qmgr check", then "qmgr reload".

{security}

# This node may push the file to the others and operate them.
managed_by = "HQ"

[nodes.HQ]
address = "127.0.0.1:1414"  # where the other nodes dial it: one address, or a list to try in turn
http = "127.0.0.1:9414"     # /metrics, /healthz, the API and the console

# A local queue. Try: qmgr -n SHOP1 put ORDERS@HQ hello
[nodes.HQ.queues.ORDERS]

# A node with no address only dials out, for both directions, so it works behind NAT.
[nodes.SHOP1]

# A system is an application. Its inbox is the queue of its name on its node.
[systems.erp]
node = "HQ"

[systems.till1]
node = "SHOP1"
groups = ["tills"]

[classes.order]
priority = 7  # 0 to 9

# Either end of a route may be a group. Try: qmgr -n SHOP1 publish order --as till1 hello
[[routes]]
class = "order"
source = "tills"
destination = "erp"
"""


def render_template(insecure: bool = False) -> str:
    """Return the text of a new network file, which uses plain TCP if `insecure` is set."""
    return _TEXT.format(security=_INSECURE if insecure else _TLS)
