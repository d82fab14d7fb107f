"""The option `--on NODE`, which runs an operator's command on another node through the managing node."""

import re
import shlex
from collections.abc import Callable
from typing import Any, Final, TypeVar

import click

from qmgr.api.fleet import COMMAND_TIMEOUT, MAX_TIMEOUT, OnNode, decode_remote_reply
from qmgr.api.request import Request
from qmgr.cli import completion, parameters
from qmgr.client.sync import Client

R = TypeVar("R")
REMOTE_COMMANDS: Final = (
    "status",
    "channel",
    "queue",
    "message",
    "incident",
    "trace",
    "reload",
    "kafka",
    "files",
    "sql",
    "exchange",
    "binding",
    "connection",
    "consumer",
    "token",
    "audit",
)
#: The start of an advised command that takes `--on`. Group 1 is set if the advice already names its machine.
_ADVICE_PATTERN: Final = re.compile(rf"(At \S+, run: )?\bqmgr (?=(?:{'|'.join(REMOTE_COMMANDS)})\b)")
_NODE_KEY: Final = "qmgr.on"
_TIMEOUT_KEY: Final = "qmgr.timeout"


def _parse_timeout(text: str) -> float:
    if not 0 < (seconds := parameters.parse_seconds(text)) <= MAX_TIMEOUT:
        raise ValueError(f"The timeout must be greater than 0s and at most 1d, not {text!r:.60}.")
    return seconds


def _store_option(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None:
        ctx.meta[f"qmgr.{option.name}"] = value


_SETTINGS: Final[dict[str, Any]] = {"expose_value": False, "callback": _store_option}
on_option: Final[Callable[[Any], Any]] = click.option(
    "--on",
    metavar="NODE",
    type=parameters.parse_name,
    shell_complete=completion.complete_nodes,
    help="Run the command on that node, from the managing node.",
    **_SETTINGS,
)
_timeout_option: Final[Callable[[Any], Any]] = click.option(
    "--timeout", metavar="TIME", type=_parse_timeout, help="How long to wait for another node's response.", **_SETTINGS
)


def add_remote_options(ctx: click.Context, name: str, command: click.Command) -> click.Command:
    """Add `--on` and `--timeout` to `command` if it can run remotely. Otherwise reject a given `--on`."""
    if name in REMOTE_COMMANDS:
        _add_options(command)
    elif _NODE_KEY in ctx.meta and not ctx.resilient_parsing:
        ctx.fail(f"--on does not work with {name}, only with {', '.join(REMOTE_COMMANDS)}.")
    return command


def _add_options(command: click.Command) -> None:
    if all(option.name != "on" for option in command.params):
        _timeout_option(on_option(command))
    for child in getattr(command, "commands", {}).values():
        _add_options(child)


def get_remote_node() -> str | None:
    """Return the node given by `--on`, or None."""
    node: str | None = click.get_current_context().meta.get(_NODE_KEY)
    return node


def add_on_option_to_advice(text: str) -> str:
    """Return `text` with the current `--on`, if there is one, in each command that it advises for its own node."""
    node = get_remote_node()
    if node is None:
        return text
    return _ADVICE_PATTERN.sub(lambda match: match[0] if match[1] else f"qmgr --on {shlex.quote(node)} ", text)


def get_timeout(default: float) -> float:
    """Return the seconds given by `--timeout`, or `default`."""
    return float(click.get_current_context().meta.get(_TIMEOUT_KEY, default))


def send_request(client: Client, request: Request[R]) -> R:
    """Send `request` to the node given by `--on`, or else to the local node, and return the reply."""
    if (node := get_remote_node()) is None:
        return client.call(request)
    return decode_remote_reply(request, client.call(OnNode.from_request(node, request, get_timeout(COMMAND_TIMEOUT))))
