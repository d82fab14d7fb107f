"""A get with `unsuspected_attempts`, as bridges send it, receives the messages of a lost lease as a batch again."""

import pytest

from qmgr.api.messaging import Get
from qmgr.broker.session import Call, Session
from tests.harness.files import ONE_NODE
from tests.harness.in_process import InProcessNode


@pytest.mark.parametrize("key", [None, "one key"])
def test_messages_are_isolated_only_after_the_unsuspected_attempts(tmp_path, key):
    node = InProcessNode(tmp_path, ONE_NODE)
    node.create_client().put_many("ORDERS", [b"body"] * 10, key=key)
    isolation_flags = []
    for _ in range(4):
        session, replies = Session("a bridge"), []
        node.broker.handle_request(
            Get("ORDERS", 10, max_successors=10, unsuspected_attempts=2), Call(session, replies.append)
        )
        node.run_until_idle()
        isolation_flags.append(any(delivery.alone for delivery in replies[0]))
        node.broker.end_session(session)
        node.run_until_idle()
    node.close()
    assert isolation_flags == [False, False, False, True]
