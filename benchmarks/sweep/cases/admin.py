"""Sweep cases for admin requests, sent through the client so that CLI startup does not hide their cost."""

import random

from benchmarks.sweep.fixtures import build_local_network, expect_empty, put_messages, verify_stored
from benchmarks.sweep.profiles import DEFAULT_PROFILE, PROFILES
from benchmarks.sweep.trial import Case, Trial, expect_equal
from qmgr.api.audit import ListAudit
from qmgr.api.operating import ChangeMessages, ListMessages
from qmgr.api.status import Status


def measure_bulk_actions(trial: Trial) -> None:
    """Time fail, retry, move, cancel and delete on all messages of a queue."""
    client, specs = (
        trial.start_node(build_local_network(["ORDERS", "LATER"])).get_client("HQ"),
        DEFAULT_PROFILE.create_messages(trial.size),
    )

    def time_change(step: str, request: ChangeMessages) -> None:
        with trial.time_step(step):
            count = client.call(request).count
        expect_equal(f"count of {step}", count, trial.size)

    for _ in trial.iter_runs():
        put_messages(client, specs)
        with trial.time_step("fail"):
            while messages := client.get("ORDERS", 1000):
                client.fail(messages, "no such product")
        time_change("retry", ChangeMessages("retry", "ORDERS", status=Status.ERROR))
        time_change("move", ChangeMessages("move", "ORDERS", to="LATER"))
        verify_stored(client, DEFAULT_PROFILE, specs, "LATER")
        put_messages(client, specs)
        time_change("cancel", ChangeMessages("cancel", "ORDERS"))
        time_change("delete", ChangeMessages("delete", "ORDERS", status=Status.CANCELLED))
        expect_empty(client)


def measure_actions_by_id(trial: Trial) -> None:
    """Time the trace and deletion of a random tenth of the messages, a full listing, and a purge."""
    client, profile = trial.start_node(build_local_network()).get_client("HQ"), PROFILES["dedupe-keys"]
    for _ in trial.iter_runs():
        puts = {
            message.options["dedupe_key"]: client.put_nowait(*message[:2], **message.options)
            for message in profile.create_messages(trial.size)
        }
        client.flush()
        keys = random.sample(list(puts), -(-trial.size // 10))
        ids = [puts[key].result() for key in keys]
        with trial.time_step("trace"):
            traced_ids = [client.trace(key)[0].id for key in keys]
        expect_equal("ids", traced_ids, ids)
        with trial.time_step("list all"):
            pages = [client.call(ListMessages("ORDERS"))]
            while pages[-1].next:
                pages.append(client.call(ListMessages("ORDERS", after=pages[-1].next)))
        expect_equal(
            "listing",
            [message.id for page in pages for message in page.messages],
            [pending.result() for pending in puts.values()],
        )
        with trial.time_step("delete"):
            count = client.call(ChangeMessages("delete", ids=ids)).count
        with trial.time_step("purge"):
            purged_count = client.call(ChangeMessages("delete", "ORDERS")).count
        expect_equal("counts", (count, purged_count), (len(ids), trial.size - len(ids)))


def measure_audit_log(trial: Trial) -> None:
    """Time one recorded action for each message, a listing of all their records, and lookups by message id."""
    client = trial.start_node(build_local_network()).get_client("HQ")
    for _ in trial.iter_runs():
        ids = client.put_many("ORDERS", [b"order"] * trial.size)
        with trial.time_step("record"):
            for message_id in ids:
                client.call(ChangeMessages("delete", ids=[message_id]))
        with trial.time_step("list"):
            records = client.call(ListAudit(action="delete", limit=min(trial.size, 1000))).records
        expect_equal("newest record", records[0].detail, f"ids={ids[-1]}")
        with trial.time_step("look up"):
            counts = {len(client.call(ListAudit(message=message_id)).records) for message_id in ids[:10]}
        expect_equal("records of a message", counts, {1})


CASES = [
    Case("operating/audit", measure_audit_log, 30),
    Case("operating/in-bulk", measure_bulk_actions, 1000),
    Case("operating/by-id", measure_actions_by_id, 2000),
]
