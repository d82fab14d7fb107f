import pytest

from tests.queues.queue_node import QueueNode


@pytest.fixture
def queue_node(tmp_path):
    node = QueueNode(tmp_path)
    yield node
    node.store.close()
