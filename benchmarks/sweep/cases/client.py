"""Sweep cases for the blocking Python client."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import qmgr
from benchmarks.servers import wait_until
from benchmarks.sweep.fixtures import (
    RECEIVE_TIMEOUT_SECONDS,
    build_local_network,
    drain_queue,
    expect_empty,
    generate_names,
    publish_orders,
    put_messages,
    verify_complete,
    verify_stored,
)
from benchmarks.sweep.profiles import DEFAULT_PROFILE, PROFILES, MessageChecker, MessageProfile, create_profile_cases
from benchmarks.sweep.trial import Case, Trial, expect_equal
from qmgr.api.operating import ListQueues

PUTS_PER_CLIENT = 20


def measure_stream(trial: Trial, profile: MessageProfile) -> None:
    """Time `put_nowait` and `consume`."""
    client = trial.start_node(build_local_network(profile.queues)).get_client("HQ")
    for _ in trial.iter_runs():
        specs = profile.create_messages(trial.size)
        checker = MessageChecker(profile, specs)
        with trial.time_step("put_nowait"):
            put_messages(client, specs)
        with trial.time_step("consume"):
            for queue in profile.queues:
                for message in islice(
                    client.consume(queue, idle=RECEIVE_TIMEOUT_SECONDS), profile.count_for_queue(trial.size, queue)
                ):
                    checker.check_message(message.body, message.headers, message.key)
                    message.ack()
            client.flush()
        verify_complete(client, checker)


def measure_batches(trial: Trial, profile: MessageProfile) -> None:
    """Time `put_many`, and batched gets and acks."""
    client = trial.start_node(build_local_network()).get_client("HQ")
    for _ in trial.iter_runs():
        specs = profile.create_messages(trial.size)
        checker = MessageChecker(profile, specs)
        outgoing_messages = [qmgr.Outgoing(body, options) for _, body, options in specs]  # type: ignore[arg-type]
        with trial.time_step("put_many"):
            client.put_many("ORDERS", outgoing_messages)
        with trial.time_step("get, ack"):
            drain_queue(client, "ORDERS", checker, trial.size)
        verify_complete(client, checker)


def measure_single_puts(trial: Trial, profile: MessageProfile) -> None:
    """Time blocking puts, gets and acks of one message each."""
    client = trial.start_node(build_local_network()).get_client("HQ")
    for _ in trial.iter_runs():
        specs = profile.create_messages(trial.size)
        checker = MessageChecker(profile, specs)
        with trial.time_step("put"):
            for queue, body, options in specs:
                client.put(queue, body, **options)
        with trial.time_step("get, ack"):
            while messages := client.get("ORDERS"):
                checker.check_message(messages[0].body, messages[0].headers, messages[0].key)
                client.ack(messages)
        verify_complete(client, checker)


def measure_publish(trial: Trial, profile: MessageProfile) -> None:
    """Time `publish_nowait` through a route."""
    client = trial.start_node(build_local_network()).get_client("HQ")
    specs = profile.create_messages(trial.size)
    for _ in trial.iter_runs():
        with trial.time_step("publish_nowait"):
            publish_orders(client, specs)
        verify_stored(client, profile, specs, "erp")


def measure_duplicates(trial: Trial) -> None:
    """Time puts whose dedupe keys are already stored."""
    client, profile = trial.start_node(build_local_network()).get_client("HQ"), PROFILES["dedupe-keys"]
    specs = profile.create_messages(trial.size)
    put_messages(client, specs)
    for _ in trial.iter_runs():
        with trial.time_step("put again"):
            put_messages(client, specs)
    verify_stored(client, profile, specs)


def measure_retries(trial: Trial) -> None:
    """Time the retry of leased messages and their redelivery."""
    client = trial.start_node(build_local_network()).get_client("HQ")
    specs = DEFAULT_PROFILE.create_messages(trial.size)
    for _ in trial.iter_runs():
        put_messages(client, specs)
        leased_messages: list[qmgr.Message] = []
        while messages := client.get("ORDERS", 1000):
            leased_messages += messages
        with trial.time_step("retry"):
            client.retry(leased_messages, reason="not yet")
        checker = MessageChecker(DEFAULT_PROFILE, specs)
        with trial.time_step("get again"):
            drain_queue(client, "ORDERS", checker, trial.size)
        verify_complete(client, checker)


def measure_blocked_key(trial: Trial) -> None:
    """Time single puts and gets while a backlog is blocked by a delayed retry on its key."""
    client, backlog = (
        trial.start_node(build_local_network()).get_client("HQ"),
        PROFILES["one-key"].create_messages(trial.size),
    )
    put_messages(client, backlog)
    client.retry(client.get("ORDERS"), delay=3600)
    for _ in trial.iter_runs():
        specs, bodies = DEFAULT_PROFILE.create_messages(-(-trial.size // 100)), list[bytes]()
        with trial.time_step("a hundredth as many pass"):
            for queue, body, _options in specs:
                client.put(queue, body)
                client.ack(messages := client.get(queue, 10))
                bodies += [message.body for message in messages]
        MessageChecker(DEFAULT_PROFILE, specs).check_bodies(bodies)


def measure_requests(trial: Trial) -> None:
    """Time sequential request-reply round trips."""
    client = trial.start_node(build_local_network()).get_client("HQ")

    def send_replies() -> None:
        for request in islice(client.consume("erp", idle=RECEIVE_TIMEOUT_SECONDS), trial.size):
            client.reply(request, "invoice", request.body)
            request.ack()
        client.flush()

    specs = DEFAULT_PROFILE.create_messages(trial.size)
    for _ in trial.iter_runs():
        with ThreadPoolExecutor() as pool, trial.time_step("request, reply"):
            replier = pool.submit(send_replies)
            replies = [client.request("order", spec.body, source="till").body for spec in specs]
            replier.result()
        MessageChecker(DEFAULT_PROFILE, specs).check_bodies(replies)


def measure_id_map(trial: Trial) -> None:
    """Time writes and lookups in the id map."""
    client = trial.start_node(build_local_network()).get_client("HQ")
    for _ in trial.iter_runs():
        pairs = {secrets.token_hex(8): local for local in generate_names("product-", trial.size)}
        with trial.time_step("map_id"):
            for external, local in pairs.items():
                client.map_id("erp", "product", external, local)
        with trial.time_step("local_id"):
            found_ids = {external: client.local_id("erp", "product", external) for external in pairs}
        expect_equal("ids", found_ids, pairs)


def measure_many_clients(trial: Trial) -> None:
    """Time `trial.size` clients, each with its own connection and thread, that alternate a put with a get."""
    cluster = trial.start_node(build_local_network())
    bodies = [spec.body for spec in DEFAULT_PROFILE.create_messages(trial.size * PUTS_PER_CLIENT)]

    def run_client(index: int) -> list[bytes]:
        received_bodies = []
        with qmgr.connect(cluster.config_file, node="HQ") as client:
            for body in bodies[index :: trial.size]:
                client.put("ORDERS", body)
                messages = client.get("ORDERS", wait=RECEIVE_TIMEOUT_SECONDS)
                client.ack(messages)
                received_bodies += [message.body for message in messages]
        return received_bodies

    for _ in trial.iter_runs():
        with ThreadPoolExecutor(trial.size) as pool, trial.time_step(f"{PUTS_PER_CLIENT} of put, get, ack"):
            received_bodies = [
                body for client_bodies in pool.map(run_client, range(trial.size)) for body in client_bodies
            ]
        expect_equal("bodies", sorted(received_bodies), sorted(bodies))
        expect_empty(cluster.get_client("HQ"))


def measure_idle_consumers(trial: Trial) -> None:
    """Time one client's puts while `trial.size` consumers each wait on a separate empty queue."""
    queues = generate_names("IDLE.", trial.size)
    cluster = trial.start_node(build_local_network(["ORDERS", *queues]))
    client, specs = cluster.get_client("HQ"), DEFAULT_PROFILE.create_messages(trial.size * 5)

    def wait_for_message(queue: str) -> int:
        with qmgr.connect(cluster.config_file, node="HQ") as waiter:
            return len(waiter.get(queue, wait=3 * RECEIVE_TIMEOUT_SECONDS))

    with ThreadPoolExecutor(trial.size) as pool:
        received_counts = pool.map(wait_for_message, queues)
        wait_until(partial(_are_all_waiting, client), "the consumers to wait", interval=0.1)
        for _ in trial.iter_runs():
            with trial.time_step("5 puts each"):
                for queue, body, _options in specs:
                    client.put(queue, body)
            verify_stored(client, DEFAULT_PROFILE, specs)
        for queue in queues:
            client.put_nowait(queue, b"wake")
        client.flush()
        expect_equal("number of woken consumers", sum(received_counts), trial.size)


def _are_all_waiting(client: qmgr.Client) -> bool:
    return all(queue.consumers for queue in client.call(ListQueues("IDLE.*")))


CASES = [
    *create_profile_cases(
        "client/stream",
        measure_stream,
        {
            "64B": 15_000,
            "1KiB": 8000,
            "64KiB": 300,
            "16MiB": 2,
            "headers": 4000,
            "keys": 4000,
            "one-key": 4000,
            "a-key-each": 4000,
            "dedupe-keys": 3000,
            "priorities": 5000,
            "expiries": 500,
            "queues": 5000,
        },
    ),
    *create_profile_cases(
        "client/batch", measure_batches, {"64B": 15_000, "64KiB": 300, "keys": 4000, "dedupe-keys": 3000}
    ),
    *create_profile_cases("client/singly", measure_single_puts, {"1KiB": 100, "64KiB": 50, "dedupe-keys": 100}),
    *create_profile_cases("client/publish", measure_publish, {"1KiB": 8000, "priorities": 2000}),
    Case("client/duplicates", measure_duplicates, 3000),
    Case("client/retries", measure_retries, 1000),
    Case("client/stuck-key", measure_blocked_key, 5000),
    Case("client/requests", measure_requests, 50, "requests"),
    Case("client/id-map", measure_id_map, 200, "ids"),
    Case("client/many-clients", measure_many_clients, 10, "clients"),
    Case("client/idle-consumers", measure_idle_consumers, 30, "clients"),
]
