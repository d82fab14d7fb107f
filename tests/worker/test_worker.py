"""A worker's leases, prefetching, poison messages, reconnection and shutdown."""

import signal

import pytest

from tests.handlers.bus import get_copies, get_statuses, list_queue_messages, wait_for_copy
from tests.harness import wait_until


def test_lease_is_renewed_while_handler_runs(hq, workers):
    (slow_id,) = workers.publish_jobs("wait gate")
    workers.start_worker("--lease", "1s")
    workers.wait_for_event("began", slow_id)
    # A lease that began later, and is twice as long, expires first.
    reference_id = hq.client.put("till", b"")
    hq.client.get("till", lease=2)
    wait_until(lambda: get_statuses(hq, "till")[reference_id] != "processing")
    assert get_statuses(hq, "erp") == {slow_id: "processing"}
    workers.create_flag("gate")
    wait_for_copy(hq, slow_id, "erp", status="processed")
    assert workers.get_event_ids("began") == [slow_id]


def test_slow_handler_releases_prefetch_and_higher_priority_runs_next(hq, workers):
    sent_ids = workers.publish_jobs(*[""] * 500, "wait gate", *[""] * 500)
    workers.start_worker()
    workers.wait_for_event("began", sent_ids[500])
    wait_until(lambda: hq.get_queue("erp").processing == 1)
    (urgent_id,) = workers.publish_jobs("", message_class="urgent")
    consumed_messages = hq.consume_messages("erp", 2)
    assert [(message.id, message.attempt) for message in consumed_messages] == [(urgent_id, 1), (sent_ids[501], 1)]

    (urgent_id,) = workers.publish_jobs("", message_class="urgent")
    workers.create_flag("gate")
    hq.wait_for_depth("erp", 0)
    assert workers.get_event_ids("began") == [*sent_ids[:501], urgent_id, *sent_ids[502:]]


def test_slow_handler_does_not_block_other_threads(hq, workers):
    slow_id, *remaining_ids = workers.publish_jobs("wait gate", *[""] * 200)
    workers.start_worker("--concurrency", 2)
    workers.wait_for_event("ended", *remaining_ids)
    wait_until(lambda: get_statuses(hq, "erp") == {slow_id: "processing"})


def test_sigterm_finishes_running_jobs_and_releases_prefetch(hq, workers):
    sent_ids = workers.publish_jobs(*[""] * 100, "wait gate", *[""] * 100)
    worker = workers.start_worker()
    workers.wait_for_event("began", sent_ids[100])
    worker.send_signal(signal.SIGTERM)
    wait_until(lambda: hq.get_queue("erp").processing == 1)
    workers.create_flag("gate")
    assert worker.wait(30) == 0
    assert workers.get_event_ids("ended") == sent_ids[:101]
    assert [(message.id, message.attempt) for message in hq.consume_messages("erp", 100)] == [
        (message_id, 1) for message_id in sent_ids[101:]
    ]
    assert get_statuses(hq, "erp") == {}


def test_only_poison_message_gets_error_status(hq, workers):
    sent_ids = workers.publish_jobs(*[""] * 20, "die", *[""] * 20)
    registered_ids = [hq.client.register("Thing", b"answer" + b" " * number, source="erp") for number in range(5)]
    worker = workers.start_worker("--concurrency", 4)
    while hq.get_queue("erp").depth or hq.get_queue("erp.OUTBOX").depth:
        wait_until(
            lambda worker=worker: worker.poll() or not hq.get_queue("erp").depth + hq.get_queue("erp.OUTBOX").depth
        )
        if worker.poll():
            worker = workers.start_worker("--concurrency", 4)
    assert [(message.id, message.status) for message in list_queue_messages(hq, "erp")] == [(sent_ids[20], "error")]
    assert workers.get_event_ids("began").count(sent_ids[20]) == 3
    assert all(get_copies(hq, message_id)["erp.OUTBOX@HQ"].status == "processed" for message_id in registered_ids)
    assert len(list_queue_messages(hq, "till")) == 5


def test_suspected_poison_message_runs_in_isolation(hq, workers):
    (suspect_id,) = workers.publish_jobs("wait second")
    other_client = hq.connect()
    other_client.get("erp")
    (slow_id,) = workers.publish_jobs("wait first")
    workers.start_worker("--concurrency", 4)
    workers.wait_for_event("began", slow_id)
    other_client.disconnect()
    wait_for_copy(hq, suspect_id, "erp", reason="its consumer disconnected")
    (after_id,) = workers.publish_jobs("")
    workers.create_flag("first")
    workers.wait_for_event("began", suspect_id)
    registered_id = hq.client.register("Thing", b"answer", source="erp")
    assert get_copies(hq, registered_id)["erp.OUTBOX@HQ"].status == "new"
    workers.create_flag("second")
    workers.wait_for_event("began", after_id, registered_id)
    assert [(event["event"], event["id"]) for event in workers.read_events()[:4]] == [
        ("began", slow_id),
        ("ended", slow_id),
        ("began", suspect_id),
        ("ended", suspect_id),
    ]


@pytest.mark.slow
def test_slow_handlers_and_lost_leases_do_not_block_other_messages(hq, workers):
    first_id, second_id = workers.publish_jobs("wait first", "wait second")
    other_client = hq.connect()
    other_client.get("erp", 2)
    (slow_id,) = workers.publish_jobs("wait slow")
    workers.start_worker("--concurrency", 4)
    workers.wait_for_event("began", slow_id)
    other_client.disconnect()
    wait_for_copy(hq, second_id, "erp", reason="its consumer disconnected")
    workers.wait_for_event("ended", *workers.publish_jobs("", ""))
    assert first_id not in workers.get_event_ids("began")

    workers.create_flag("slow")
    workers.wait_for_event("began", first_id)
    workers.wait_for_event("ended", *workers.publish_jobs(""), *workers.publish_jobs("", message_class="urgent"))
    wait_for_copy(hq, hq.client.register("Thing", b"answer", source="erp"), "erp.OUTBOX@HQ", status="processed")
    assert second_id not in workers.get_event_ids("began")
    workers.create_flag("first")
    workers.create_flag("second")
    workers.wait_for_event("ended", first_id, second_id)


def test_worker_waits_for_node_and_survives_restart_without_duplicate_runs(hq, workers):
    running_id, successor_id = workers.publish_jobs("wait late", "", key="k")
    (finishing_id,) = workers.publish_jobs("wait early")
    hq.stop()
    worker = workers.start_worker("--concurrency", 3)
    wait_until(lambda: workers.read_log("waiting for the node"))
    hq.start()
    workers.wait_for_event("began", running_id, finishing_id)

    hq.kill()
    wait_until(lambda: workers.read_log("lost the node, and waiting for it"))
    workers.create_flag("early")
    workers.wait_for_event("ended", finishing_id)
    hq.start()
    workers.wait_for_event("ended", *(later_ids := workers.publish_jobs("")))
    wait_until(lambda: get_statuses(hq, "erp") == {running_id: "processing", successor_id: "awaiting_processing"})
    workers.create_flag("late")
    hq.wait_for_depth("erp", 0)
    assert sorted(workers.get_event_ids("began")) == sorted([running_id, finishing_id, successor_id, *later_ids])
    workers.stop_worker(worker)


@pytest.mark.slow
def test_worker_stops_on_sigterm_while_node_is_down(hq, workers):
    (slow_id,) = workers.publish_jobs("wait gate")
    worker = workers.start_worker()
    workers.wait_for_event("began", slow_id)
    hq.kill()
    workers.create_flag("gate")
    workers.stop_worker(worker)
    hq.start()
    assert hq.consume_messages("erp", 1)[0].id == slow_id


@pytest.mark.slow
def test_worker_suspended_past_lease_settles_message_that_was_not_redelivered(hq, workers):
    (slow_id,) = workers.publish_jobs("wait gate")
    worker = workers.start_worker("--lease", "1s", "--concurrency", 2)
    workers.wait_for_event("began", slow_id)
    worker.send_signal(signal.SIGSTOP)
    wait_for_copy(hq, slow_id, "erp", reason="its lease of 1s expired")
    worker.send_signal(signal.SIGCONT)
    workers.create_flag("gate")
    workers.wait_for_event("ended", *(later_ids := workers.publish_jobs("")))
    wait_for_copy(hq, slow_id, "erp", status="processed")
    assert workers.get_event_ids("began") == [slow_id, *later_ids]
