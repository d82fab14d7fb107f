import pytest

from tests.protocols.http.fixtures import HTTP_NETWORK, HttpNode


@pytest.fixture(scope="module")
def server(module_network):
    """A daemon that a module's tests share."""
    with HttpNode(module_network(HTTP_NETWORK)) as http_node:
        yield http_node
