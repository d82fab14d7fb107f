"""`qmgr node invite` and `qmgr join`: enrol a machine with a one-time code."""

import os
import sys
from pathlib import Path
from shlex import quote

import click

import qmgr
from qmgr import config
from qmgr.api.certificates import MAX_INVITATION_ADDRESSES, MAX_INVITATION_LIFETIME, Invitation, InviteNode
from qmgr.api.operating import Reload
from qmgr.cli import completion, context, parameters
from qmgr.cli.output import format_timestamp, json_option, print_json, print_line
from qmgr.config import pushed
from qmgr.config.loading import SEARCH_PATHS
from qmgr.config.model import Secret
from qmgr.config.names import format_names, normalize_nfc
from qmgr.config.proxy import Proxy, get_proxy, read_proxy_url
from qmgr.errors import Conflict, NodeNotRunning, QmgrError

_MAX_CODE_LENGTH = 1 << 14


@click.command("invite")
@click.argument("name", type=parameters.parse_name, shell_complete=completion.complete_nodes)
@click.option("--expires", type=parameters.parse_seconds, default="1d", metavar="TIME", help="Up to 30d. Default: 1d.")
@click.option(
    "--address",
    "addresses",
    metavar="HOST:PORT",
    multiple=True,
    help="Where the machine dials the managing node or a hop. Default: where the node's channels dial.",
)
@json_option
def invite_node(name: str, expires: float, addresses: tuple[str, ...], as_json: bool) -> None:
    """Print a one-time code with which a machine becomes the node NAME. Using it revokes NAME's other certificates."""
    if not 0 < expires <= MAX_INVITATION_LIFETIME:
        raise click.UsageError(f"--expires must be more than 0, and at most {MAX_INVITATION_LIFETIME / 86400:g}d.")
    if len(addresses) > MAX_INVITATION_ADDRESSES:
        raise click.UsageError(f"A code has at most {MAX_INVITATION_ADDRESSES} addresses.")
    invitation = context.call_node(InviteNode(name, expires, list(addresses)))
    if as_json:
        print_json(invitation)
    else:
        print_invitation(invitation)


def print_invitation(invitation: Invitation) -> None:
    """Print the code to standard output, and its explanation to standard error."""
    print_line(
        f"The code enrols one machine as {invitation.node} through {', '.join(invitation.addresses)}, until "
        f"{format_timestamp(invitation.expires_at)}. Keep it secret. On that machine, run `qmgr join` with:",
        err=True,
    )
    print_line(invitation.code)


@click.command("join")
@click.argument("code_parts", metavar="[CODE]", nargs=-1)
@click.option("--proxy", "proxy_url", metavar="URL", help="An HTTP proxy. Default: that of an existing network file.")
@click.option(
    "--proxy-credentials",
    type=click.Path(exists=True, dir_okay=False),
    metavar="FILE",
    help="A file with the proxy's user:password.",
)
@json_option
@click.pass_context
def join_fleet(
    ctx: click.Context, code_parts: tuple[str, ...], proxy_url: str | None, proxy_credentials: str | None, as_json: bool
) -> None:
    """Make a key, and fetch its certificate and the network file, with the CODE of `qmgr node invite`.

    Without CODE, it is read from standard input. An existing network file and store are kept.
    """
    from qmgr.fleet.certificates.join_protocol import InvitationCode
    from qmgr.fleet.certificates.joining import join_network
    from qmgr.tls.identity import format_utc_time

    if proxy_credentials and not proxy_url:
        raise click.UsageError("--proxy-credentials needs --proxy.")
    code = InvitationCode.decode_text(" ".join(code_parts) if code_parts not in ((), ("-",)) else _read_code())
    root_options = ctx.find_root().params
    path = _find_network_path(root_options["config"])
    selected_node = root_options["node"] or os.environ.get("QMGR_NODE")
    if selected_node and normalize_nfc(selected_node) != code.node:
        raise Conflict(f"The code is for {code.node}, and -n or QMGR_NODE selects {selected_node}. It was not used.")
    proxy = _check_existing_file(path, code.node, bool(selected_node)) if os.path.lexists(path) else None
    if proxy_url:
        proxy = Proxy(read_proxy_url(proxy_url), Secret(file=proxy_credentials) if proxy_credentials else None)
    result = join_network(code, path, proxy)
    is_reloaded = not result.is_file_new and _reload_node(path, code.node)
    tls_dir = result.network.nodes[code.node].tls_dir
    if as_json:
        print_json(
            {
                "name": code.node,
                "path": str(path),
                "tls_dir": str(tls_dir),
                "expires_at": result.expires_at,
                "reloaded": is_reloaded,
            }
        )
        return
    print_line(
        f"Joined as {code.node}. Its certificate in {tls_dir} is valid until {format_utc_time(result.expires_at)}."
    )
    prefix = f"qmgr -c {quote(root_options['config'])}" if root_options["config"] else "qmgr"
    if is_reloaded:
        print_line(f"{code.node} is running, and has loaded it.")
    else:
        print_line(f"{'Wrote' if result.is_file_new else 'Kept'} {path}. Start the node with: {prefix} run")


def _read_code() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(_MAX_CODE_LENGTH).decode(errors="ignore")
    print_line("Paste the code, and end it with an empty line:", err=True)
    return "".join(iter(lambda: sys.stdin.readline(_MAX_CODE_LENGTH).strip(), ""))


def _find_network_path(config_option: str | None) -> Path:
    is_specified = config_option or os.environ.get("QMGR_CONFIG")
    if is_specified or any(map(os.path.exists, SEARCH_PATHS)):
        return config.find_config_file(config_option)
    return SEARCH_PATHS[0].absolute()


def _check_existing_file(path: Path, name: str, is_selected: bool) -> Proxy | None:
    """Raise `QmgrError` unless the file at `path` is for the node `name`. Returns the node's proxy."""
    network = config.load_network(path)
    network.require_node(name, include_path=True)
    local_nodes = context.list_local_nodes(network)
    if local_nodes and name not in local_nodes and not is_selected:
        raise Conflict(
            f"The code is for {name}, and this machine runs {format_names(local_nodes)}. It was not used. "
            f"To run {name} here too, repeat this as: qmgr -n {quote(name)} join"
        )
    network = pushed.load_active_network(network, name)
    node = network.nodes[name]
    return get_proxy(node, node.via or network.managed_by, path.parent)


def _reload_node(path: Path, name: str) -> bool:
    try:
        with qmgr.connect(path, name) as client:
            client.call(Reload())
    except NodeNotRunning:
        return False
    except QmgrError as error:
        error.add_note(f"{name} has its new certificate, and has not loaded it. Correct that, then run: qmgr reload")
        raise
    return True
