"""Temporary directories that hold one system's stores and own its server processes."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.servers import Server

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
CACHE_DIRECTORY = REPOSITORY_ROOT / ".cache"

Wrapper = Callable[[Path], Sequence[str]]
"""Takes a server's log file and returns a prefix for the server's command, such as strace."""


@dataclass(frozen=True)
class Workspace:
    """A temporary directory, with the exit stack that releases the resources started in it."""

    directory: Path
    stack: ExitStack
    wrapper: Wrapper | None = None

    def start_server(self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Server:
        """Start `command` with its output in `<name>.log`. The server is killed when the workspace closes."""
        log_file = self.directory / f"{name}.log"
        server = Server([*(self.wrapper(log_file) if self.wrapper else ()), *command], log_file, env)
        self.stack.callback(server.kill)
        return server


@contextmanager
def open_workspace(parent: Path, wrapper: Wrapper | None = None) -> Iterator[Workspace]:
    """Yield a workspace in a new directory under `parent`. On exit, kill its servers and delete the directory."""
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix="", dir=parent)).resolve()
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        yield Workspace(directory, stack, wrapper)
