"""A worker that holds a run of one ordering key's messages."""

import pytest

import qmgr
from qmgr.api.limits import DEFAULT_LEASE
from qmgr.client.future import Future
from qmgr.client.local_connection import LocalConnection
from qmgr.worker.outcome import outcome_from_result
from qmgr.worker.prefetcher import Prefetcher
from tests.handlers.bus import get_statuses, list_queue_messages
from tests.harness import wait_until

pytestmark = pytest.mark.slow


def list_attempts(workers):
    return [(event["id"], event["attempt"]) for event in workers.read_events("began")]


def test_handler_threads_run_one_key_in_order_through_a_retry_and_a_failure(hq, workers):
    sent_ids = workers.publish_jobs(*[""] * 200, "until 2", *[""] * 200, "raise", *[""] * 200, key="k")
    workers.start_worker("--concurrency", 4)
    hq.wait_for_depth("erp", 0)
    expected = [(message_id, 1) for message_id in sent_ids]
    expected.insert(201, (sent_ids[200], 2))
    assert list_attempts(workers) == expected
    assert workers.get_event_ids("ended") == sent_ids[:401] + sent_ids[402:]


def test_slow_handler_releases_the_rest_of_its_run_and_blocks_no_other_key(hq, workers):
    sent_ids = workers.publish_jobs(*[""] * 200, "wait gate", *[""] * 200, key="k")
    workers.start_worker("--concurrency", 2)
    workers.wait_for_event("began", sent_ids[200])
    (other_id,) = workers.publish_jobs("", key="other")
    workers.wait_for_event("ended", other_id)
    wait_until(lambda: hq.get_queue("erp").processing == 1)
    workers.create_flag("gate")
    hq.wait_for_depth("erp", 0)
    assert list_attempts(workers) == [(message_id, 1) for message_id in (*sent_ids[:201], other_id, *sent_ids[201:])]


def test_poison_message_in_a_long_run_is_isolated_after_one_crash(hq, workers):
    sent_ids = workers.publish_jobs(*[""] * 300, "die", *[""] * 100, key="k")
    for _ in range(3):
        assert workers.start_worker().wait(30) == 9
    workers.start_worker()
    hq.wait_for_depth("erp", 0)
    assert [(message.id, message.status) for message in list_queue_messages(hq, "erp")] == [(sent_ids[300], "error")]
    assert list(dict.fromkeys(workers.get_event_ids("began"))) == sent_ids
    assert len(set(list_attempts(workers))) == len(list_attempts(workers))


def test_running_handler_blocks_its_redelivered_run_after_a_restart(hq, workers):
    sent_ids = workers.publish_jobs(*[""] * 200, "wait gate", *[""] * 50, key="k")
    workers.start_worker("--concurrency", 3)
    workers.wait_for_event("began", sent_ids[200])
    hq.kill()
    hq.start()
    workers.wait_for_event("ended", *(other_ids := workers.publish_jobs("")))
    wait_until(lambda: [*get_statuses(hq, "erp").values()].count("processing") == 1)
    assert workers.get_event_ids("began") == sent_ids[:201] + other_ids
    workers.create_flag("gate")
    hq.wait_for_depth("erp", 0)
    assert workers.get_event_ids("began") == sent_ids[:201] + other_ids + sent_ids[201:]


def test_successor_waits_until_the_node_accepts_a_publication(hq, workers):
    sent_ids, messages = workers.publish_jobs(*[""] * 50, key="k"), []
    connection = LocalConnection(hq.data, "HQ", 30)
    prefetcher = Prefetcher(connection, ["erp"], 1, DEFAULT_LEASE)
    with qmgr.Client(connection, 0):
        while len(messages) < len(sent_ids):
            job = prefetcher.get_next_job()
            if isinstance(job, Future):
                job.wait_blocking()
                continue
            messages.append(job.message)
            outcome = outcome_from_result(job.message, qmgr.Publication("answer", b""), "erp", is_outgoing=False)
            # No reply is handled while the lock is held.
            with connection.lock:
                assert isinstance(prefetcher.get_next_job(job, outcome), Future)
        prefetcher.is_stopping = True
    assert [message.id for message in messages] == sent_ids
    assert any(message.received.run_deadline for message in messages)
    assert hq.get_queue("till").depth == len(sent_ids)
