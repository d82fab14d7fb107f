"""Measures the longest loop iteration and the memory of each long operation: python -m benchmarks.interfaces.stalls

The stores hold one entry per message, with a dedupe key and an expiry. Each operation runs in a new process,
on a copy of them. Times are CPU time. Memory is that of the whole process, which holds every node and the client.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import click

from benchmarks.interfaces.stalls.operations import OPERATIONS
from benchmarks.interfaces.stalls.runner import build_snapshots, run_operation
from benchmarks.workspaces import CACHE_DIRECTORY, open_workspace


@click.command(help=__doc__)
@click.option("--count", default=1_000_000, show_default=True, help="Messages to store.")
@click.option("--keep", is_flag=True, help="Keep the snapshots in .cache/stalls, and use those of an earlier run.")
@click.argument("names", nargs=-1, type=click.Choice(list(OPERATIONS)))
def main(count: int, keep: bool, names: tuple[str, ...]) -> None:
    click.echo(f"{'operation':<18}{'longest iteration':>20}{'peak memory':>13}{'total CPU':>12}")
    with (
        open_workspace(CACHE_DIRECTORY / "interfaces") as workspace,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor,
    ):
        directory = CACHE_DIRECTORY / "stalls" / str(count) if keep else workspace.directory
        if not (directory / "after").exists():
            click.echo(executor.submit(build_snapshots, directory, count).result())
        for name in names or OPERATIONS:
            click.echo(executor.submit(run_operation, directory, count, name).result())


if __name__ == "__main__":
    main()
