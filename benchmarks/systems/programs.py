"""Locates the peers' servers, and installs them under .cache/peers with each ecosystem's package manager."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.servers import run_subprocess
from benchmarks.workspaces import CACHE_DIRECTORY

_NATS_MODULE = "github.com/nats-io/nats-server/v2@v2.15.3"
_RABBITMQ_PACKAGE = "rabbitmq-server=4.2"
_ARTEMIS_ARCHIVE = "org.apache.activemq:apache-artemis:2.40.0:tar.gz:bin"


@dataclass(frozen=True)
class Program:
    """A peer's server executable and its installer."""

    name: str
    executable: str
    required_tools: tuple[str, ...]
    """The tools that `installer` runs."""
    installer: Callable[[Path], None]

    @property
    def home(self) -> Path:
        return CACHE_DIRECTORY / "peers" / self.name

    def find_path(self) -> Path | None:
        """Return the executable's path under `home` or on PATH, or None if it is not installed."""
        path = shutil.which(self.executable, path=self.home / "bin") or shutil.which(self.executable)
        return Path(path) if path else None

    def get_path(self) -> Path:
        """Return the executable's path. Raises `BenchmarkError` if it is not installed."""
        if path := self.find_path():
            return path
        raise BenchmarkError(
            f"{self.executable} is not installed. Put it on PATH, or run: python -m benchmarks install {self.name}"
        )

    def install(self) -> None:
        """Install the program in `home`. Raises `BenchmarkError` if a required tool is missing or fails."""
        if missing_tools := [tool for tool in self.required_tools if not shutil.which(tool)]:
            raise BenchmarkError(f"Installing {self.name} needs {' and '.join(missing_tools)} on PATH.")
        self.home.parent.mkdir(parents=True, exist_ok=True)
        self.installer(self.home)


def _install_nats(home: Path) -> None:
    run_subprocess(["go", "install", _NATS_MODULE], {"GOBIN": os.fspath(home / "bin")})


def _install_rabbitmq(home: Path) -> None:
    run_subprocess(["micromamba", "create", "--yes", "--prefix", home, "--channel", "conda-forge", _RABBITMQ_PACKAGE])


def _install_artemis(home: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_subprocess(
            ["mvn", "-B", "dependency:copy", f"-Dartifact={_ARTEMIS_ARCHIVE}", f"-DoutputDirectory={directory}"]
        )
        home.mkdir(exist_ok=True)
        run_subprocess(["tar", "-xzf", *Path(directory).glob("*.tar.gz"), "--strip-components=1", "-C", home])


NATS = Program("nats", "nats-server", ("go",), _install_nats)
RABBITMQ = Program("rabbitmq", "rabbitmq-server", ("micromamba",), _install_rabbitmq)
ARTEMIS = Program("artemis", "artemis", ("mvn", "java", "tar"), _install_artemis)
PROGRAMS = {program.name: program for program in (NATS, RABBITMQ, ARTEMIS)}
