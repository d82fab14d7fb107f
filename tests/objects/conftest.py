import shutil

import pytest

from tests.objects.node import ObjectNode
from tests.simulation.simulation import create_temporary_directory


@pytest.fixture
def directory():
    path = create_temporary_directory()
    yield path
    shutil.rmtree(path)


@pytest.fixture
def node(directory):
    node = ObjectNode(directory)
    yield node
    node.close()


@pytest.fixture
def client(node):
    return node.connect()
