"""Runs a network of real qmgr daemons on this machine."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tomlkit

import qmgr
from benchmarks.bodies import KIB, MIB
from benchmarks.servers import HOST, Server, run_subprocess
from benchmarks.workspaces import REPOSITORY_ROOT, Workspace
from qmgr.api.operating import ListQueues
from qmgr.errors import NodeNotRunning

_QMGR = sys.executable, "-m", "qmgr"


def format_address(port: int) -> str:
    """Return the loopback address `host:port` for `port`."""
    return f"{HOST}:{port}"


class Cluster:
    """Writes a network config file and runs its nodes. The workspace owns the processes and connections."""

    def __init__(self, workspace: Workspace, network: Mapping[str, Any], *, tls: bool = False) -> None:
        self._workspace, self._tls = workspace, tls
        self.config_file = workspace.directory / "qmgr.toml"
        self._servers: dict[str, Server] = {}
        self._clients: dict[str, qmgr.Client] = {}
        self.write_config(network)
        if tls:
            run_subprocess([*_QMGR, "-c", self.config_file, "tls", "init"])
            run_subprocess([*_QMGR, "-c", self.config_file, "tls", "issue", "--all"])

    def write_config(self, network: Mapping[str, Any]) -> None:
        """Write `network` to `config_file`, without reloading any node."""
        self.config_file.write_text(tomlkit.dumps({"insecure": not self._tls, **network}))

    def start(self, *nodes: str) -> None:
        """Start one daemon per node and wait until all accept connections."""
        for node in nodes:
            self._servers[node] = self._workspace.start_server(
                node, [*_QMGR, "-c", self.config_file, "-n", node, "run"]
            )
        self._wait_until_ready(nodes)

    def start_shared(self, nodes: Sequence[str], *, processes: int) -> None:
        """Start `nodes` distributed over `processes` processes and wait until all accept connections."""
        for index in range(processes):
            process_nodes = nodes[index::processes]
            command: list[str | Path] = [
                sys.executable,
                "-m",
                "benchmarks.many_nodes",
                self.config_file,
                *process_nodes,
            ]
            server = self._workspace.start_server(f"shared{index}", command, {"PYTHONPATH": str(REPOSITORY_ROOT)})
            self._servers |= dict.fromkeys(process_nodes, server)
        self._wait_until_ready(nodes)

    def stop(self, node: str) -> None:
        """Close the node's client and shut the node down cleanly."""
        self._clients.pop(node).close()
        self._servers.pop(node).stop()

    def require_running(self) -> None:
        """Raise `BenchmarkError`, with its exit status and the end of its log, if a started node has exited."""
        for server in self._servers.values():
            server.require_running()

    def get_client(self, node: str) -> qmgr.Client:
        """Return the connected client of a started node."""
        return self._clients[node]

    def get_depth(self, node: str, queue: str) -> int:
        """Return the total depth of the node's queues that match the pattern `queue`."""
        return sum(info.depth for info in self.get_client(node).call(ListQueues(pattern=queue)))

    def get_data_directory(self, node: str) -> Path:
        """Return the directory of the node's store."""
        return self._workspace.directory / "var" / node

    def get_pid(self, node: str) -> int:
        """Return the id of the process that runs `node`."""
        return self._servers[node].pid

    def get_anonymous_mib(self, node: str) -> float:
        """Return the node's resident anonymous memory in MiB, which excludes the store's mapped pages."""
        status = Path(f"/proc/{self.get_pid(node)}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) * KIB / MIB

    def _wait_until_ready(self, nodes: Sequence[str]) -> None:
        for node in nodes:
            self._servers[node].wait_until(partial(self._try_connect, node))

    def _try_connect(self, node: str) -> bool:
        try:
            self._clients[node] = self._workspace.stack.enter_context(qmgr.connect(self.config_file, node=node))
        except NodeNotRunning:
            return False
        return True
