"""Runs the broker's loop iterations under trio, and lets tasks in the daemon call it as a client would."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import trio

from qmgr.api.messaging import Delivery, Get, GetAnswer, Settle
from qmgr.api.request import Request
from qmgr.broker.core import Broker
from qmgr.broker.session import Call, Session
from qmgr.client.message import build_releases
from qmgr.client.operations import Operations
from qmgr.client.prepared import PreparedRequest
from qmgr.errors import QmgrError, StoreFailed
from qmgr.server.input_queue import InputQueue
from qmgr.server.poller import Poller

R = TypeVar("R")


class Driver:
    """The event loop. A task uses the broker through `call_handler`, `submit_input` or `call_when_ready`.

    A task that uses it directly must call `wake` after a change, and blocks the loop if a checkpoint is pending.
    """

    def __init__(self, broker: Broker, poller: Poller) -> None:
        self.broker = broker
        self.poller = poller
        self.input_queue = InputQueue(lambda: broker.can_accept_input)

    def wake(self) -> None:
        """Schedule a loop iteration."""
        self.poller.wake()

    def submit_input(self, action: Callable[[], object]) -> None:
        """Call `action` as soon as the broker accepts input, after all earlier input, and schedule a loop iteration."""
        self.poller.wake()
        self.input_queue.submit(action)

    async def call_when_ready(self, function: Callable[[], R]) -> R:
        """Return the result of `function`, which is called as by `submit_input`, or raise its `QmgrError`."""
        called_event = trio.Event()
        results: list[R | QmgrError] = []

        def call_function() -> None:
            try:
                results.append(function())
            except StoreFailed:
                raise
            except QmgrError as error:
                results.append(error)
            called_event.set()

        self.submit_input(call_function)
        if not results:
            try:
                await called_event.wait()
            except trio.Cancelled:
                self.input_queue.cancel(call_function)
                raise
        if isinstance(results[0], QmgrError):
            raise results[0]
        return results[0]

    async def run(self) -> None:
        """Run loop iterations until cancelled."""
        broker, get_time = self.broker, self.broker.timers.now
        load = broker.channels.initiator.context.load
        while True:
            # One scope for many iterations costs less than a timeout around every wait for input.
            with trio.CancelScope() as timer_scope:
                timer_deadline = math.inf
                while True:
                    broker.commits.complete_commits()
                    self.input_queue.run_deferred()
                    self.poller.dispatch_events()
                    deadline = broker.run_iteration()
                    if deadline == -math.inf or self.input_queue.has_runnable_action:
                        self.poller.wake()
                    elif deadline < timer_deadline:
                        timer_deadline = deadline
                        timer_scope.deadline = trio.current_time() + deadline - get_time()
                    wait_start = get_time()
                    try:
                        await self.poller.wait_for_events()
                    finally:
                        now = get_time()
                        load.record_idle_time(now if broker.store.db.pending_commits else wait_start, now)

    async def wait_for_commit(self) -> None:
        """Wait until every change so far is durable."""
        commit_event = trio.Event()
        self.broker.call_after_commit(commit_event.set)
        self.wake()
        await commit_event.wait()

    async def call_handler(self, request: Request[R], session: Session) -> R:
        """Return the reply to `request` once it is durable, or raise its error.

        Cancelling a get ends its wait and releases its messages. Any other request still takes effect, unless it was
        waiting for the broker to accept input.
        """
        commit_event = trio.Event()
        results: list[object] = []

        def handle_result(result: object) -> None:
            results.append(result)
            self.broker.call_after_commit(commit_event.set)

        def cancel_call() -> None:
            call.cancel()
            if isinstance(request, (Get, GetAnswer)) and results and isinstance(results[0], list):
                release_request = Settle(build_releases(cast(list[Delivery], results[0])))
                self.broker.handle_request(release_request, Call(session, lambda result: None))

        call = Call(session, handle_result)
        handle_request = partial(self.broker.handle_request, request, call)
        self.submit_input(handle_request)
        try:
            await commit_event.wait()
        except trio.Cancelled:
            if not self.input_queue.cancel(handle_request):
                self.submit_input(cancel_call)
            raise
        if isinstance(results[0], QmgrError):
            raise results[0]
        return cast(R, results[0])

    def create_client(self, session: Session) -> Operations:
        """Return a client that calls the broker directly, as `session`."""
        return LocalClient(self, session)


class LocalClient(Operations):
    """The Python client's operations, run in the daemon's own process with no socket."""

    def __init__(self, driver: Driver, session: Session) -> None:
        self._driver = driver
        self._session = session

    @property
    def max_message_size(self) -> int:
        return self._driver.broker.queues.config.max_message_size

    async def send_request(self, prepared: PreparedRequest) -> Any:
        try:
            for upload in prepared.iter_uploads():
                # The put reports an upload's failure.
                with suppress(QmgrError):
                    await self._driver.call_handler(upload, self._session)
        except BaseException:
            for put in prepared.puts:
                discard_upload = partial(self._session.uploads.discard_for_put, self._driver.broker.store, put.request)
                self._driver.submit_input(discard_upload)
            raise
        return await self._driver.call_handler(prepared.request, self._session)
