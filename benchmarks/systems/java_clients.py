"""Runs the Java programs in benchmarks/java, which load one node over AMQP."""

import select
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.servers import HOST, run_subprocess
from benchmarks.workspaces import CACHE_DIRECTORY, REPOSITORY_ROOT, Workspace

_RUN_TIMEOUT_SECONDS = 300
# The parallel collector has the highest throughput, which leaves the most CPU time to the server.
_JVM_OPTIONS = ("-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", "-XX:-UsePerfData")


@dataclass(frozen=True)
class LoadProgram:
    """A Java source file, and the name under which `scripts/amqp-clients` fetches its libraries."""

    source_name: str
    client_name: str

    @property
    def library_directory(self) -> Path:
        return CACHE_DIRECTORY / "amqp" / self.client_name

    def check_installed(self) -> None:
        """Raise `BenchmarkError` if Java or the libraries are missing."""
        if not shutil.which("java") or not self.library_directory.exists():
            raise BenchmarkError(f"It needs java, and the client {self.client_name}: run python -m benchmarks install")

    def install(self) -> None:
        """Fetch the libraries if they are missing. Raises `BenchmarkError` if that fails."""
        run_subprocess([sys.executable, REPOSITORY_ROOT / "scripts" / "amqp-clients", "fetch", self.client_name])


PERF_TEST = LoadProgram("PerfTestLoad.java", "perf-test")
JMS_LOAD = LoadProgram("JmsLoad.java", "jms")
LOAD_PROGRAMS = (PERF_TEST, JMS_LOAD)


class JavaClients:
    """The load programs of the queue `queue` at `port`. Each starts at its first run, and ends with `workspace`."""

    def __init__(self, workspace: Workspace, port: int, user: str, password: str, queue: str) -> None:
        self._workspace = workspace
        self._arguments = [HOST, str(port), user, password, queue]
        self._processes: dict[LoadProgram, subprocess.Popen[bytes]] = {}

    def run_load(self, program: LoadProgram, *parameters: int) -> float:
        """Do one run of `program`, whose source describes `parameters`, and return its duration in seconds.

        Raises `BenchmarkError` if a message is lost, duplicated or rejected.
        """
        process = self._processes.get(program) or self._start_program(program)
        assert process.stdin and process.stdout
        process.stdin.write(f"{' '.join(map(str, parameters))}\n".encode())
        log_lines = []
        while select.select([process.stdout], [], [], _RUN_TIMEOUT_SECONDS)[0] and (line := process.stdout.readline()):
            if line.startswith(b"seconds "):
                return float(line.split()[1])
            if not line.startswith(b"\t"):
                log_lines.append(line.decode(errors="replace"))
        raise BenchmarkError(f"{program.source_name} failed or timed out:\n{''.join(log_lines)[-2000:]}")

    def _start_program(self, program: LoadProgram) -> "subprocess.Popen[bytes]":
        program.check_installed()
        source = REPOSITORY_ROOT / "benchmarks" / "java" / program.source_name
        command = ["java", *_JVM_OPTIONS, "-cp", f"{program.library_directory}/*", str(source), *self._arguments]
        process = self._processes[program] = self._workspace.stack.enter_context(
            subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        )
        self._workspace.stack.callback(process.kill)
        return process
