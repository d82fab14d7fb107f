"""The refcounts and entry locations that `enqueue` stores."""

import pytest

from qmgr.queues.enqueue import enqueue
from qmgr.store.records import SubqueueKind


@pytest.mark.parametrize("share_blob", [False, True])
@pytest.mark.parametrize("subqueue_count", [0, 1, 3])
def test_blob_is_deleted_with_its_last_reference(queue_node, subqueue_count, share_blob):
    store, source = queue_node.store, queue_node.create_batch("abc")
    subqueues = [queue_node.orders.get_subqueue(SubqueueKind.FRESH, priority) for priority in range(subqueue_count)]
    enqueue(store, source, 0b101, subqueues, store.index.create_record(source.envelope), share_blob=share_blob)
    selections = list(queue_node.queues.find_entries(source.envelope.id))
    assert [(subqueue, mask) for subqueue, _, mask in selections] == [(subqueue, 0b101) for subqueue in subqueues]
    for subqueue, entry, mask in selections:
        assert store.db.count_rows("blobs") == 1
        subqueue.remove_messages(entry, mask)
    assert store.db.count_rows("blobs") == share_blob
