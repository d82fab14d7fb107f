"""Nodes with a `client_listen` address, and tokens for them.

node = start_listening_node(network)             # or module_network
login = create_login(node)                       # the scope operate, or: system="erp", put=("ORDERS",)
pika.BlockingConnection(pika.URLParameters(login.amqp_url))
"""

from dataclasses import dataclass
from itertools import count
from urllib.parse import quote

from qmgr import config
from qmgr.api.tokens import CreateToken, Scope
from qmgr.config.units import split_address

LISTENING_NODE = """
insecure = true
[nodes.HQ]
client_listen = "<clients>"
[nodes.HQ.queues.ORDERS]
"""
_token_numbers = count(1)


@dataclass(frozen=True)
class Login:
    """The address of a node's client listener, and a token: `user` is its name and `password` its secret."""

    host: str
    port: int
    user: str
    password: str

    @property
    def amqp_url(self):
        return f"amqp://{quote(self.user, safe='')}:{self.password}@{self.host}:{self.port}/"

    @property
    def qmgr_url(self):
        return f"qmgr://{self.host}:{self.port}"


def start_listening_node(create_network, text=LISTENING_NODE, name="HQ"):
    """Start and return the node `name` of the network file `text`. `create_network` is the `network` fixture."""
    (node,) = create_network(text).start(name)
    return node


def get_client_address(node):
    """Return the host and the port on which `node` accepts clients."""
    host, port = split_address(config.load_network(node.network.path).nodes[node.name].client_listen)
    return "127.0.0.1" if host == "0.0.0.0" else host, port


def create_login(node, name=None, scope=None, **options):
    """Create a token on `node`. `options` are fields of `CreateToken`. The scope defaults to system or operate."""
    scope = Scope(scope or ("system" if "system" in options else "operate"))
    token = node.client.call(CreateToken(name or f"token{next(_token_numbers)}", scope, **options))
    return Login(*get_client_address(node), token.name, token.token)
