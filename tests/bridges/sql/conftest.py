from contextlib import ExitStack, closing

import pytest

from tests.harness import databases


@pytest.fixture(scope="session")
def get_server():
    """A function that returns the running server of a kind. All tests share it."""
    servers = {}
    with ExitStack() as stack:

        def get_running_server(kind):
            if kind not in servers:
                databases.require_server(kind)
                servers[kind] = stack.enter_context(closing(databases.create_server(kind))).start()
            return servers[kind]

        yield get_running_server


@pytest.fixture(
    params=[pytest.param(kind, marks=[] if kind == "sqlite" else pytest.mark.slow) for kind in databases.KINDS]
)
def database(request, get_server):
    """An empty database of each kind."""
    return get_server(request.param).create_database()
