import pytest

from qmgr.demo.postgres import TemporaryPostgres
from tests.harness.ha import HaCluster, create_database
from tests.harness.nodes import reserve_port


@pytest.fixture(scope="module")
def postgres(require_postgres):
    """A server that a module's tests share. A test that stops or replicates one creates its own."""
    with TemporaryPostgres(reserve_port()) as server:
        yield server


@pytest.fixture
def ha_cluster(network, request):
    """A function that creates an `HaCluster` from a network file's text, by default in a new database."""
    clusters = []

    def create_cluster(text, connection_string=None):
        if connection_string is None:
            server = request.getfixturevalue("postgres")
            connection_string = server.get_connection_string(database=create_database(server))
        clusters.append(HaCluster(network(text), connection_string))
        return clusters[-1]

    yield create_cluster
    for cluster in clusters:
        cluster.close()
