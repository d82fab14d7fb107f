"""`qmgr demo`: runs the demonstration."""

import click

from qmgr.demo.failover import run_failover_demo
from qmgr.demo.scenario import run_demo


@click.command("demo")
@click.option(
    "--messages", type=click.IntRange(10, 1_000_000), default=20_000, metavar="N", help="Orders. Default: 20,000."
)
@click.option(
    "--ha", is_flag=True, help="Fail over to a standby, on a temporary PostgreSQL from the installed programs."
)
def start_demo(messages: int, ha: bool) -> None:
    """Run two nodes in a temporary directory, kill one under load, and verify that nothing is lost."""
    (run_failover_demo if ha else run_demo)(messages)
