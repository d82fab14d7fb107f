"""How a handler's result, exception and publications are settled."""

from datetime import timedelta

import pytest

import qmgr
from qmgr.worker.outcome import compute_backoff
from tests.handlers.bus import change_messages, list_queue_messages, wait_for_copy
from tests.harness import wait_until


def test_handler_outcome_determines_status(hq, workers):
    processed_id, raised_id, exited_id, invalid_result_id, retried_id, delayed_id = workers.publish_jobs(
        "", "raise", "exit", "return", "until 9", "later"
    )
    (no_handler_id,), (disabled_id,) = (
        workers.publish_jobs("", message_class="other"),
        workers.publish_jobs("", message_class="off"),
    )
    (disabled_by_option_id,) = workers.publish_jobs("", message_class="urgent")
    classless_id = hq.client.put("erp", b"")
    worker = workers.start_worker("--disable", "urgent")

    wait_for_copy(hq, processed_id, "erp", status="processed")
    wait_for_copy(hq, raised_id, "erp", status="error", reason="ValueError: нет товара")
    wait_for_copy(hq, exited_id, "erp", status="error", reason="SystemExit: 3")
    assert "not bytes" in wait_for_copy(hq, invalid_result_id, "erp", status="error").reason
    wait_for_copy(hq, no_handler_id, "erp", status="no_handler", reason="erp has no handler for other")
    wait_for_copy(hq, disabled_id, "erp", status="no_handler", reason="the handler for off is disabled")
    wait_for_copy(hq, disabled_by_option_id, "erp", status="no_handler")
    wait_for_copy(hq, classless_id, "erp@HQ", status="no_handler")
    wait_for_copy(hq, delayed_id, "erp", status="awaiting_processing", reason="no product yet")
    wait_for_copy(hq, retried_id, "erp", status="processed")
    assert [event["attempt"] for event in workers.read_events("began") if event["id"] == retried_id] == list(
        range(1, 10)
    )
    failure = workers.read_log("handler failed")[0]
    assert failure["id"] == raised_id
    assert "in run_script" in failure["traceback"]

    workers.stop_worker(worker)
    workers.start_worker()
    change_messages(hq, "retry", ids=[disabled_by_option_id])
    wait_for_copy(hq, disabled_by_option_id, "erp", status="processed")


def test_handler_uses_id_map_replies_and_receives_large_body(hq, workers):
    workers.start_worker()
    workers.publish_jobs("map 17")
    assert hq.client.request("job", b"ask", source="till").body == b"17"
    workers.wait_for_event("ended", *workers.publish_jobs("x" * (5 << 20)))
    assert workers.read_events("ended")[-1]["size"] == 5 << 20


def test_outgoing_handler_publishes_atomically(hq, workers):
    def register_object(reference, object_type="Thing"):
        return hq.client.register(object_type, reference, source="erp")

    no_publication_id, raised_id, rejected_id = (
        register_object(b""),
        register_object(b"answer raise"),
        register_object(b"answer nonsense"),
    )
    unknown_type_id, two_publications_id = register_object(b"", "Other"), register_object(b"answer answer")
    workers.start_worker("--concurrency", 3)
    outbox = "erp.OUTBOX@HQ"
    wait_for_copy(hq, no_publication_id, outbox, status="cancelled", reason="its handler had nothing to publish")
    wait_for_copy(hq, raised_id, outbox, status="error", reason="KeyError: 4711")
    assert "nonsense" in wait_for_copy(hq, rejected_id, outbox, status="error").reason
    wait_for_copy(hq, unknown_type_id, outbox, status="no_handler")
    wait_for_copy(hq, two_publications_id, outbox, status="processed")
    published_messages = hq.client.get("till", 10)
    hq.client.ack(published_messages)
    assert [(message.body, message.headers, message.priority, message.source) for message in published_messages] == [
        (b"0", {"n": 0}, 5, "erp"),
        (b"1", {"n": 1}, 5, "erp"),
    ]
    assert hq.client.trace(two_publications_id)[0].published == [message.id for message in published_messages]


@pytest.mark.slow
def test_publications_share_batches_in_order_and_rejection_fails_only_one(hq, workers):
    references = [b"answer nonsense" if number == 150 else b"answer answer" for number in range(600)]
    keyed_references = [qmgr.Outgoing(reference, {"key": str(number)}) for number, reference in enumerate(references)]
    registrations = hq.client.register_many("Thing", keyed_references, source="erp")
    rejected_id = registrations.pop(150)
    workers.start_worker()
    published_messages = hq.consume_messages("till", 2 * len(registrations))
    assert "nonsense" in wait_for_copy(hq, rejected_id, "erp.OUTBOX@HQ", status="error").reason
    assert [(message.body, message.headers) for message in published_messages] == [
        (b"0", {"n": 0}),
        (b"1", {"n": 1}),
    ] * len(registrations)
    assert [
        message_id for registration in registrations for message_id in hq.client.trace(registration)[0].published
    ] == [message.id for message in published_messages]
    assert len({message.id[:-4] for message in published_messages}) < len(registrations)


def test_publication_with_a_dedupe_conflict_fails_only_its_own_message(hq, workers):
    references = [qmgr.Outgoing(reference, {"key": "one"}) for reference in (b"a 1", b"a 2", b"a 1", b"b 3")]
    _, conflicting_id, duplicate_id, _ = hq.client.register_many("Keyed", references, source="erp")
    workers.start_worker()
    published_messages = hq.consume_messages("till", 2)
    assert [(message.dedupe_key, message.body) for message in published_messages] == [("a", b"1"), ("b", b"3")]
    assert published_messages[0].id in wait_for_copy(hq, conflicting_id, "erp.OUTBOX@HQ", status="error").reason
    assert hq.client.trace(duplicate_id)[0].published == [published_messages[0].id]


@pytest.mark.parametrize("app", ["on_asyncio", "on_trio"])
def test_async_and_sync_handlers_run_concurrently(hq, workers, app):
    (sync_job_id,) = workers.publish_jobs("wait gate", message_class="urgent")
    first_id, second_id, raised_id, queued_id = workers.publish_jobs("", "", "raise", "")
    worker = workers.start_worker("--concurrency", 4, app=app)
    workers.wait_for_event("began", sync_job_id, first_id, second_id, raised_id)
    assert queued_id not in workers.get_event_ids("began")
    workers.create_flag("gate")
    assert {(message.correlation_id, message.body) for message in hq.consume_messages("till", 3)} == {
        (message_id, b"yes") for message_id in (first_id, second_id, queued_id)
    }
    wait_for_copy(hq, raised_id, "erp", status="error", reason="ValueError: async")
    wait_for_copy(hq, sync_job_id, "erp", status="processed")
    hq.client.register("Thing", b"4711", source="erp")
    assert hq.consume_messages("till", 1)[0].body == b"4711"
    workers.stop_worker(worker)


def test_messages_with_same_key_run_serially_in_order_across_workers(hq, workers):
    bodies = [
        qmgr.Outgoing(b"until 2" if number % 7 == 0 else b"", {"key": f"k{number % 10}"}) for number in range(300)
    ]
    for _ in range(2):
        workers.start_worker("--concurrency", 4)
    wait_until(lambda: len(workers.read_log("worker started")) == 2)
    sent_ids = hq.client.publish_many("job", bodies, source="till")
    hq.wait_for_depth("erp", 0)
    assert list_queue_messages(hq, "erp") == []
    events = [(event["event"], event["id"]) for event in workers.read_events()]
    for key in range(10):
        key_ids = sent_ids[key::10]
        expected = [
            (event_name, message_id)
            for message_id in key_ids
            for event_name in ["began"] * (1 + (sent_ids.index(message_id) % 7 == 0)) + ["ended"]
        ]
        assert [event for event in events if event[1] in key_ids] == expected


def test_backoff_doubles_up_to_five_minutes():
    for attempt, max_backoff in [(1, 1), (2, 2), (5, 16), (10, 300), (10**9, 300)]:
        assert 0.8 * max_backoff <= compute_backoff(attempt) <= max_backoff


@pytest.mark.parametrize("delay", [-1, float("nan"), float("inf"), "no product yet"])
def test_retry_rejects_invalid_delay(delay):
    assert qmgr.Retry(timedelta(minutes=1)).delay == 60
    with pytest.raises(qmgr.BadRequest):
        qmgr.Retry(delay)


def test_app_rejects_duplicate_handler_and_bare_decorator():
    app = qmgr.App("erp")
    app.incoming("order")(print)
    app.outgoing("order")(print)
    with pytest.raises(qmgr.BadRequest, match="already has an incoming handler"):
        app.incoming("order")(print)
    with pytest.raises(qmgr.BadRequest, match="needs a message class or object type"):
        app.incoming(print)
    with pytest.raises(qmgr.BadRequest, match="order"):
        app.disable("ordr")


@pytest.mark.parametrize(
    ("source", "target", "expected_error"),
    [
        ("", "nowhere", "There is no module nowhere"),
        ("import nowhere", "mine", "mine.py, line 1: ModuleNotFoundError"),
        ("import qmgr; erp = qmgr.App('erp')", "mine", "Did you mean mine:erp?"),
        ("import qmgr; app = qmgr.App('epr')", "mine.py", "erp"),
    ],
)
def test_work_command_explains_invalid_target(hq, tmp_path, monkeypatch, source, target, expected_error):
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    cli_result = hq.run_cli("work", target, status=None)
    assert cli_result.returncode
    assert expected_error in cli_result.stderr
    assert "Traceback" not in cli_result.stderr
