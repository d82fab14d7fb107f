"""`qmgr token`: creates, lists and revokes tokens."""

from datetime import UTC, datetime

import click
from msgspec.structs import replace

from qmgr.api.tokens import InstallToken, ListTokens, RevokeToken, Scope, TokenInfo, generate_secret, hash_secret
from qmgr.cli import completion, context, parameters
from qmgr.cli.output import format_time_until, format_timestamp, json_option, print_json, print_line
from qmgr.cli.tables import print_table


@click.group()
def token() -> None:
    """Manage the tokens of the node's HTTP, AMQP and Python clients."""


@token.command("create")
@click.argument("name", type=parameters.parse_name)
@click.option(
    "--system",
    type=parameters.parse_name,
    metavar="SYSTEM",
    shell_complete=completion.complete_systems,
    help="The token acts as this system.",
)
@click.option(
    "--put", type=parameters.parse_name, multiple=True, metavar="QUEUE", help="With --system: allow puts to this queue."
)
@click.option(
    "--get",
    type=parameters.parse_name,
    multiple=True,
    metavar="QUEUE",
    help="With --system: allow gets from this queue.",
)
@click.option(
    "--declare",
    multiple=True,
    metavar="PATTERN",
    help="With --system: allow declaring and using the AMQP queues, exchanges and topics that match this glob.",
)
@click.option("--read", is_flag=True, help="Allow reading everything, including bodies.")
@click.option("--operate", is_flag=True, help="Allow everything except creating tokens.")
@click.option("--no-bodies", is_flag=True, help="As --read, but bodies can be neither seen nor searched.")
@click.option(
    "--expires", type=parameters.parse_seconds, metavar="TIME", help="Its lifetime, such as 90d. Default: no limit."
)
@json_option
def create_token(
    name: str,
    system: str | None,
    put: tuple[str, ...],
    get: tuple[str, ...],
    declare: tuple[str, ...],
    read: bool,
    operate: bool,
    no_bodies: bool,
    expires: float | None,
    as_json: bool,
) -> None:
    """Create a token, and print it. It cannot be shown again."""
    scope_flags = {Scope.SYSTEM: system is not None, Scope.READ: read or no_bodies, Scope.OPERATE: operate}
    scopes = [scope for scope, is_set in scope_flags.items() if is_set]
    if len(scopes) != 1:
        raise click.UsageError("Specify exactly one of --system, --read and --operate. --no-bodies implies --read.")
    secret = generate_secret()
    request = InstallToken(
        name, scopes[0], system, put, get, declare, expires, no_bodies, secret_hash=hash_secret(secret.encode())
    )
    new_token = replace(context.call_node(request), token=secret)
    if as_json:
        print_json(new_token)
    else:
        print_line(new_token.token)


@token.command("revoke")
@click.argument("name", type=parameters.parse_name)
def revoke_token(name: str) -> None:
    """Revoke a token immediately."""
    context.call_node(RevokeToken(name))
    print_line(f"Revoked the token {name}.")


@token.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """Show the tokens' names, scopes, queues and expiry times."""
    tokens = context.call_node(ListTokens())
    if as_json:
        print_json(tokens)
    elif tokens:
        rows = [
            (
                info.name,
                f"{info.scope}, no bodies" if info.no_bodies else str(info.scope),
                info.system or "",
                ", ".join(info.put),
                ", ".join(info.get),
                ", ".join(info.declare),
                format_timestamp(info.created),
                _format_expiry(info),
            )
            for info in tokens
        ]
        print_table(["NAME", "SCOPE", "SYSTEM", "PUT", "GET", "DECLARE", "CREATED", "EXPIRES"], rows)
    else:
        print_line("There are no tokens. Create one with: qmgr token create NAME --system SYSTEM")


def _format_expiry(info: TokenInfo) -> str:
    if info.expires is None:
        return ""
    state = "expired" if info.expires <= datetime.now(UTC) else f"in {format_time_until(info.expires)}"
    return f"{format_timestamp(info.expires)} ({state})"
