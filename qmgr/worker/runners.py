"""Runs handlers with a fixed concurrency: in threads, or as tasks of one event loop if any handler is async."""

import inspect
import threading
from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial
from typing import Any

from qmgr.api.messaging import Verdict
from qmgr.client.asynchronous import AsyncClient
from qmgr.client.future import Future
from qmgr.client.message import Message
from qmgr.client.sync import Client
from qmgr.config import names
from qmgr.errors import QmgrError
from qmgr.worker.app import App, Handler
from qmgr.worker.outcome import RELEASED, Outcome, outcome_from_exception, outcome_from_result
from qmgr.worker.prefetcher import Prefetcher

ThreadRunner = Callable[[Callable[[], Any]], Awaitable[Any]]


class Runners:
    """`concurrency` loops that each take a job from the prefetcher and call its handler, until the worker stops."""

    def __init__(self, app: App, prefetcher: Prefetcher, client: Client, concurrency: int) -> None:
        """`client` must use the connection that holds the leases."""
        self._app = app
        self._prefetcher = prefetcher
        self._client = client
        self._concurrency = concurrency

    def run_in_threads(self) -> None:
        """Run each runner in a thread.

        The calling thread is one of them, so with a concurrency of 1, handlers can use thread-bound objects that the
        app created on import.
        """
        threads = [threading.Thread(target=self._process_jobs, daemon=True) for _ in range(self._concurrency - 1)]
        for thread in threads:
            thread.start()
        self._process_jobs()
        for thread in threads:
            thread.join()

    def run_under_asyncio(self, async_client: AsyncClient) -> None:
        """Run the runners as asyncio tasks, with `async_client` open. Synchronous handlers run in a thread pool."""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        async def run_tasks() -> None:
            with ThreadPoolExecutor(self._concurrency) as threads:
                run_in_thread = partial(asyncio.get_running_loop().run_in_executor, threads)
                async with async_client:
                    await asyncio.gather(*(self._process_jobs_async(run_in_thread) for _ in range(self._concurrency)))

        asyncio.run(run_tasks())

    def run_under_trio(self, async_client: AsyncClient) -> None:
        """Run the runners as trio tasks, with `async_client` open. Synchronous handlers run in a thread pool."""
        import trio

        async def run_tasks() -> None:
            run_in_thread = partial(trio.to_thread.run_sync, limiter=trio.CapacityLimiter(self._concurrency))
            async with async_client, trio.open_nursery() as nursery:
                for _ in range(self._concurrency):
                    nursery.start_soon(self._process_jobs_async, run_in_thread)

        trio.run(run_tasks)

    def _process_jobs(self) -> None:
        job_or_future = self._prefetcher.get_next_job()
        while job_or_future:
            if isinstance(job_or_future, Future):
                job_or_future.wait_blocking()
                job_or_future = self._prefetcher.get_next_job()
            else:
                job_or_future = self._prefetcher.get_next_job(job_or_future, self._call_handler(job_or_future.message))

    async def _process_jobs_async(self, run_in_thread: ThreadRunner) -> None:
        job_or_future = self._prefetcher.get_next_job()
        while job_or_future:
            if isinstance(job_or_future, Future):
                await job_or_future.wait_async()
                job_or_future = self._prefetcher.get_next_job()
            else:
                job_or_future = self._prefetcher.get_next_job(
                    job_or_future, await self._call_handler_async(job_or_future.message, run_in_thread)
                )

    def _call_handler(self, message: Message) -> Outcome:
        handler = self._find_handler(message)
        if isinstance(handler, Outcome):
            return handler
        if message.received.delivery.envelope.large_size and not self._fetch_body(message):
            return RELEASED
        try:
            return outcome_from_result(message, handler.function(message), self._app.system, handler.is_outgoing)
        # Not even `sys.exit` in a handler may terminate a runner.
        except BaseException as error:
            return outcome_from_exception(message, error)

    async def _call_handler_async(self, message: Message, run_in_thread: ThreadRunner) -> Outcome:
        handler = self._find_handler(message)
        if isinstance(handler, Outcome):
            return handler
        if not handler.is_async:
            outcome: Outcome = await run_in_thread(partial(self._call_handler, message))
            return outcome
        if message.received.delivery.envelope.large_size and not await run_in_thread(
            partial(self._fetch_body, message)
        ):
            return RELEASED
        try:
            result: object = handler.function(message)
            if inspect.isawaitable(result):
                result = await result
            elif isinstance(result, AsyncIterable):
                result = [item async for item in result]
            return outcome_from_result(message, result, self._app.system, handler.is_outgoing)
        except BaseException as error:
            return outcome_from_exception(message, error)

    def _find_handler(self, message: Message) -> Handler | Outcome:
        """Return the handler for `message`, or the `no_handler` outcome if none is enabled."""
        app, name = self._app, message.message_class
        if name is None:
            return Outcome(Verdict.NO_HANDLER, "it was put, not published, so it has no class to choose a handler by")
        handlers = app.incoming_handlers if message.queue == app.system else app.outgoing_handlers
        # A publisher may name the class with its company, or in another Unicode form.
        handler = handlers.get(name) or handlers.get(names.normalize_nfc(name).rpartition("/")[2])
        if handler is None:
            return Outcome(Verdict.NO_HANDLER, f"{app.system} has no handler for {name}")
        return handler if handler.is_enabled else Outcome(Verdict.NO_HANDLER, f"the handler for {name} is disabled")

    def _fetch_body(self, message: Message) -> bool:
        """Fetch a large body into `message`. Return False if it is corrupt, or if the node will redeliver it."""
        chunks: list[bytes | memoryview] = []
        try:
            self._client.read_body(message, chunks.append)
        except QmgrError:
            return False
        message.body = b"".join(chunks)
        return True
