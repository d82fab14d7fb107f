"""Creates a node's broker without listeners or an event loop."""

from qmgr.broker.core import Broker
from qmgr.handlers.table import HANDLERS


def create_broker(network, name, environment, dial=lambda link, peer, address: None):
    broker = Broker(network, name, environment, dial)
    broker.register_handlers(HANDLERS)
    return broker
