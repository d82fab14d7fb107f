"""`qmgr ha`: the instances of a highly available node."""

import socket
from typing import Final

import click
import msgspec

from qmgr.api.ha import ForgetInstance, GetHaStatus, HaStatus, InitializeNode, SwitchOver
from qmgr.api.local_socket import CONTROL_SOCKET
from qmgr.api.request import ReplyFrame, Request
from qmgr.cli import audit_notes, context, parameters
from qmgr.cli.output import format_seconds, json_option, print_json, print_line
from qmgr.cli.tables import print_table
from qmgr.config.ha import get_instance_name
from qmgr.errors import BadRequest, Forbidden, NodeNotRunning, OutcomeUnknown, QmgrError, get_error_classes
from qmgr.platform.sockets import open_unix_address
from qmgr_channels import framing

_REPLY_TIMEOUT: Final = 90.0


def _call_instance(request: Request[HaStatus]) -> HaStatus:
    """Send `request` to the control socket of this machine's instance, and return its reply."""
    network = context.load_network()
    node, instance = network.nodes[context.get_node_name(network)], get_instance_name()
    if node.ha is None:
        raise BadRequest(f"{node.name} is not highly available: {network.path} has no table `ha` for it.")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_REPLY_TIMEOUT)
        try:
            with open_unix_address(node.data / CONTROL_SOCKET) as address:
                connection.connect(address)
        except PermissionError:
            raise Forbidden(f"This user may not use the socket in {node.data}. See the node's `group`.") from None
        except OSError:
            hint = f" Select another with --instance: {', '.join(node.ha.instances)}." if node.ha.instances else ""
            raise NodeNotRunning(f"The instance {instance} of {node.name} is not running here.{hint}") from None
        try:
            connection.sendall(framing.encode_frame((1, type(request).__name__, request)))
            with connection.makefile("rb") as reader:
                frames = list(framing.FrameReader(1 << 30).feed(reader.read()))
        except TimeoutError:
            raise OutcomeUnknown(
                f"The instance {instance} has not replied within {_REPLY_TIMEOUT:g}s. "
                "On another instance, run: qmgr ha status"
            ) from None
        except ConnectionError:
            frames = []
    if not frames:
        raise OutcomeUnknown(f"The instance {instance} stopped before it replied. Run: qmgr ha status")
    reply = msgspec.msgpack.decode(frames[0], type=ReplyFrame)
    if reply.error is not None:
        raise get_error_classes().get(reply.error, QmgrError)(msgspec.msgpack.decode(reply.result, type=str))
    return msgspec.msgpack.decode(reply.result, type=HaStatus)


def _print_status(status: HaStatus, as_json: bool) -> None:
    if as_json:
        print_json(status.instances)
    else:
        rows = [
            (info.name, info.role, format_seconds(info.lag), info.version, info.reason) for info in status.instances
        ]
        print_table(["NAME", "ROLE", "LAG", "VERSION", "REASON"], rows)


@click.group()
def ha() -> None:
    """Show and change which instance of a highly available node is active. Any running instance answers."""


@ha.command("status")
@json_option
def show_status(as_json: bool) -> None:
    """Show each instance's role and lag. The exit status is 3 if none is active."""
    status = _call_instance(GetHaStatus())
    if status.database_error:
        raise NodeNotRunning(
            f"The instance {status.instance} cannot use PostgreSQL: {status.database_error}. "
            "It confirms nothing, and resumes by itself once PostgreSQL is back."
        )
    _print_status(status, as_json)
    if not any(info.role == "active" for info in status.instances):
        print_line(f"No instance of {status.node} is active.", err=True)
        raise click.exceptions.Exit(NodeNotRunning.exit_status)


@ha.command("switchover")
@click.argument("to", metavar="[INSTANCE]", type=parameters.parse_name, required=False)
@json_option
def switch_over(to: str | None, as_json: bool) -> None:
    """Make a standby active, by default the one with the least lag. No message is lost."""
    # It is recorded first, because an active instance may be a standby afterwards.
    audit_notes.record_command(context.load_network(), "request switchover", f"to={to}" if to else "")
    _print_status(_call_instance(SwitchOver(to)), as_json)


@ha.command("init")
@json_option
def initialize_node(as_json: bool) -> None:
    """Create the empty store of a new node, whose instances are waiting for one."""
    _print_status(_call_instance(InitializeNode()), as_json)
    audit_notes.record_command(context.load_network(), "initialize node")


@ha.command("forget")
@click.argument("name", metavar="INSTANCE", type=parameters.parse_name)
@json_option
def forget_instance(name: str, as_json: bool) -> None:
    """Stop reporting a retired instance as missing."""
    _print_status(_call_instance(ForgetInstance(name)), as_json)
    audit_notes.record_command(context.load_network(), "forget instance", f"name={name}")
