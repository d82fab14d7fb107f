"""Runs producers and consumers in separate processes, as applications do."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, Self, TypeVar

from benchmarks.errors import BenchmarkError
from benchmarks.servers import TIMEOUT_SECONDS

T = TypeVar("T")

# The fork server preloads the client libraries, so workers start quickly and inherit none of this process's threads.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")


class Worker(Generic[T]):
    """Runs `job` in a new process, which is killed on leaving the `with` block."""

    def __init__(self, name: str, job: Callable[[], T]) -> None:
        self._name = name
        self.pipe, child_pipe = PROCESS_CONTEXT.Pipe(duplex=False)
        self._process = PROCESS_CONTEXT.Process(target=_run_job, args=(job, child_pipe), daemon=True)
        self._process.start()
        child_pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def receive_result(self) -> None:
        """Wait for the job's return value and store it in `result`. Raises `BenchmarkError` if the job failed."""
        try:
            result: T | BenchmarkError = self.pipe.recv()
        except EOFError:
            raise BenchmarkError(f"The {self._name} exited without a result.") from None
        if isinstance(result, BenchmarkError):
            raise BenchmarkError(f"The {self._name} failed. {result}")
        self.result = result


def wait_for_workers(
    workers: Sequence[Worker[Any]], get_progress: Callable[[], str], timeout: float = TIMEOUT_SECONDS
) -> None:
    """Wait for every worker's result.

    Raises `BenchmarkError` at the first failure, or when `get_progress()` is unchanged for `timeout` seconds.
    """
    running_workers = list(workers)
    last_progress, last_change_time = get_progress(), time.monotonic()
    while running_workers:
        ready_pipes = wait([worker.pipe for worker in running_workers], timeout=min(1.0, timeout))
        for worker in [worker for worker in running_workers if worker.pipe in ready_pipes]:
            worker.receive_result()
            running_workers.remove(worker)
        if (progress := get_progress()) != last_progress:
            last_progress, last_change_time = progress, time.monotonic()
        elif running_workers and time.monotonic() - last_change_time > timeout:
            raise BenchmarkError(f"No progress for {timeout:g} s: {last_progress}.")


def _run_job(job: Callable[[], object], pipe: Connection) -> None:
    try:
        pipe.send(job())
    except BenchmarkError as error:
        pipe.send(error)
    except Exception as error:
        pipe.send(BenchmarkError(repr(error)))
