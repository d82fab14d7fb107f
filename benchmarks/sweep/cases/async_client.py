"""Sweep cases for the async client, on asyncio and trio."""

import asyncio

import trio

import qmgr
from benchmarks.sweep.fixtures import RECEIVE_TIMEOUT_SECONDS, build_local_network, verify_complete, verify_stored
from benchmarks.sweep.profiles import DEFAULT_PROFILE, MessageChecker, MessageProfile, create_profile_cases
from benchmarks.sweep.trial import Case, Trial

PUTS_PER_TASK = 20


async def _measure_stream(trial: Trial, profile: MessageProfile) -> None:
    cluster = trial.start_node(build_local_network())
    async with qmgr.connect_async(cluster.config_file, node="HQ") as client:
        for _ in trial.iter_runs():
            specs = profile.create_messages(trial.size)
            checker = MessageChecker(profile, specs)
            with trial.time_step("put_nowait"):
                for queue, body, options in specs:
                    client.put_nowait(queue, body, **options)
                await client.flush()
            with trial.time_step("consume"):
                async for message in client.consume("ORDERS", idle=RECEIVE_TIMEOUT_SECONDS):
                    checker.check_message(message.body, message.headers, message.key)
                    message.ack()
                    if not checker.missing_count:
                        break
                await client.flush()
            verify_complete(cluster.get_client("HQ"), checker)


def measure_asyncio_stream(trial: Trial, profile: MessageProfile) -> None:
    """Time pipelined puts and consumption on asyncio."""
    asyncio.run(_measure_stream(trial, profile))


def measure_trio_stream(trial: Trial, profile: MessageProfile) -> None:
    """Time pipelined puts and consumption on trio."""
    trio.run(_measure_stream, trial, profile)


def measure_many_tasks(trial: Trial) -> None:
    """Time puts from `trial.size` tasks that share one client and await every confirmation."""
    cluster, profile = (
        trial.start_node(build_local_network()),
        MessageProfile(DEFAULT_PROFILE.size, partition_count=trial.size),
    )
    specs = profile.create_messages(trial.size * PUTS_PER_TASK)

    async def put_partition(client: qmgr.AsyncClient, index: int) -> None:
        for queue, body, _ in specs[index :: trial.size]:
            await client.put(queue, body)

    async def put_concurrently() -> None:
        async with qmgr.connect_async(cluster.config_file, node="HQ") as client:
            with trial.time_step(f"{PUTS_PER_TASK} puts"):
                await asyncio.gather(*(put_partition(client, index) for index in range(trial.size)))

    for _ in trial.iter_runs():
        asyncio.run(put_concurrently())
        verify_stored(cluster.get_client("HQ"), profile, specs)


CASES = [
    *create_profile_cases(
        "async/asyncio", measure_asyncio_stream, {"64B": 15_000, "64KiB": 300, "headers": 4000, "priorities": 5000}
    ),
    *create_profile_cases(
        "async/trio", measure_trio_stream, {"1KiB": 8000, "16MiB": 2, "keys": 4000, "dedupe-keys": 3000}
    ),
    Case("async/many-tasks", measure_many_tasks, 100, "tasks"),
]
