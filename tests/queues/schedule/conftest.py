from tests.queues.dedupe.conftest import create_network, network  # noqa: F401
