"""`qmgr work`: loads an app and runs its handlers."""

import importlib
import sys
import traceback
from pathlib import Path

import click

from qmgr.api.limits import DEFAULT_LEASE, MAX_DURATION
from qmgr.broker.log import log_to_stderr
from qmgr.cli import context
from qmgr.config import units
from qmgr.errors import BadRequest
from qmgr.worker.app import App
from qmgr.worker.worker import Worker, create_local_factory, get_app_node, log_unknown_classes

MIN_LEASE = 1.0


@click.command("work")
@click.argument("target", metavar="MODULE[:APP]")
@click.option(
    "--concurrency", type=click.IntRange(1, 10_000), default=1, show_default=True, help="Handlers that run at once."
)
@click.option(
    "--lease",
    metavar="DURATION",
    default=units.format_duration(DEFAULT_LEASE),
    show_default=True,
    help="How long the node waits for an unresponsive worker. It is renewed while a handler runs.",
)
@click.option("--disable", metavar="NAME", multiple=True, help="Disable the handler of this class or object type.")
def run_worker(target: str, concurrency: int, lease: str, disable: tuple[str, ...]) -> None:
    """Run a system's handlers, on the system's node or over the network.

    MODULE is a dotted name, looked for in the current directory first, or a .py file. APP is the name of its
    qmgr.App, by default `app`. SIGTERM or Ctrl-C finishes the running handlers and releases other messages.

    On another machine, set -c or QMGR_CONFIG to the node's URL, and QMGR_TOKEN to a token of the system.
    """
    lease_seconds = units.parse_duration(lease)
    if not MIN_LEASE <= lease_seconds <= MAX_DURATION:
        raise BadRequest(f"The lease must be at least {MIN_LEASE:g}s and at most a hundred years, not {lease}.")
    connection_factory = context.find_remote_factory()
    network = None if connection_factory else context.load_active_network()
    log_to_stderr()
    app = _load_app(target)
    for name in disable:
        app.disable(name)
    if network:
        system_node = get_app_node(app, network)
        if (node := context.get_explicit_node(network)) not in (None, system_node):
            raise BadRequest(f"The system {app.system} is on {system_node}, not on {node}. Run its handlers there.")
        log_unknown_classes(app, network)
        connection_factory = create_local_factory(app, network)
    assert connection_factory
    Worker(app, connection_factory, concurrency, lease_seconds).run()


def _load_app(target: str) -> App:
    name, _, attribute = target.partition(":")
    directory, attribute = Path(), attribute or "app"
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise BadRequest(f"There is no file {name}.")
        directory, name = Path(name).parent, Path(name).stem
    sys.path.insert(0, str(directory.absolute()))
    if not all(name.split(".")):
        raise BadRequest(f"{target!r} does not name a module. Write it as in shop, retail.shop:app or shop.py.")
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise BadRequest(f"There is no module {name} in {directory.absolute()} or on Python's path.") from None
        # The error is in the user's module, so report its line.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        location = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise BadRequest(f"Importing {name} failed{location}: {type(error).__name__}: {error}") from None
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [f"{name}:{key}" for key, value in vars(module).items() if isinstance(value, App)]
        hint = f"Did you mean {' or '.join(apps)}?" if apps else f'Add: {attribute} = qmgr.App("SYSTEM")'
        raise BadRequest(f"The module {name} has no qmgr.App named {attribute}. {hint}")
    return app
