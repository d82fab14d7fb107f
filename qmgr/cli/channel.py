"""`qmgr channel`: lists and operates channels."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import Final

import click
from msgspec.structs import asdict

from qmgr.api import operating
from qmgr.api.reports import ChannelDetail, ChannelInfo
from qmgr.cli import completion, context, parameters
from qmgr.cli.output import (
    format_count,
    format_seconds,
    format_time_since,
    format_time_until,
    format_timestamp,
    json_option,
    print_json,
    print_line,
)
from qmgr.cli.progress import Progress
from qmgr.cli.tables import print_fields, print_table
from qmgr.config.units import format_duration, format_size
from qmgr_channels.spec import ChannelSettings
from qmgr_channels.states import State

_TRANSIENT_STATES: Final = {State.INITIALIZING, State.STARTING, State.BINDING, State.REQUESTING, State.STOPPING}
_pattern_argument: Final = click.argument(
    "pattern", type=parameters.parse_name, shell_complete=completion.complete_channels
)
_wait_option: Final = click.option(
    "--wait",
    type=parameters.parse_seconds,
    default="2s",
    metavar="TIME",
    help="Time to wait for a stable state. Default: 2s.",
)


@click.group()
def channel() -> None:
    """List and operate channels. A PATTERN is a name, or a glob such as 'HQ.TO.*'."""


@channel.command("list")
@click.argument("pattern", type=parameters.parse_name, default="*", shell_complete=completion.complete_channels)
@click.option(
    "--state",
    "states",
    type=click.Choice([state.value for state in State]),
    metavar="STATE",
    multiple=True,
    help="Only channels in this state. Repeatable.",
)
@json_option
def list_channels(pattern: str, states: Sequence[str], as_json: bool) -> None:
    """Show each channel's state, backlog and reason."""
    channels = context.call_node(operating.ListChannels(pattern))
    _print_channels([info for info in channels if not states or info.state in states], as_json)


@channel.command("show")
@_pattern_argument
@json_option
def show_channels(pattern: str, as_json: bool) -> None:
    """Show channels in full, with their last transitions."""
    channels = context.call_node(operating.ShowChannels(pattern))
    if as_json or not channels:
        _print_channels(channels, as_json)
        return
    for index, info in enumerate(channels):
        if index:
            print_line()
        _print_channel_detail(info)


@channel.command("start")
@_pattern_argument
@_wait_option
@json_option
def start_channels(pattern: str, wait: float, as_json: bool) -> None:
    """Start channels, including those that an operator stopped."""
    _print_channels(_wait_for_stable_state(context.call_node(operating.StartChannels(pattern)), pattern, wait), as_json)


@channel.command("stop")
@_pattern_argument
@click.option("--force", is_flag=True, help="Do not finish the current batch. No message is lost.")
@_wait_option
@json_option
def stop_channels(pattern: str, force: bool, wait: float, as_json: bool) -> None:
    """Stop channels. They stay stopped, even across a restart, until they are started."""
    _print_channels(
        _wait_for_stable_state(context.call_node(operating.StopChannels(pattern, force)), pattern, wait), as_json
    )


@channel.command("reset")
@_pattern_argument
@_wait_option
@json_option
def reset_channels(pattern: str, wait: float, as_json: bool) -> None:
    """Retry now, and clear any reported gap."""
    _print_channels(_wait_for_stable_state(context.call_node(operating.ResetChannels(pattern)), pattern, wait), as_json)


@channel.command("ping")
@_pattern_argument
@json_option
@click.pass_context
def ping_channels(ctx: click.Context, pattern: str, as_json: bool) -> None:
    """Time a round trip to each channel's peer. Exits with 1 if one fails."""
    with Progress("Pinging"):
        results = context.call_node(operating.PingChannels(pattern))
    if as_json:
        print_json(results)
    else:
        rows = [
            (result.name, "failed", None, result.error)
            if result.round_trip is None
            else (result.name, "ok", f"{result.round_trip * 1000:,.1f}ms", None)
            for result in results
        ]
        print_table(["CHANNEL", "STATUS", "ROUND TRIP", "REASON"], rows)
    if any(result.round_trip is None for result in results):
        ctx.exit(1)


@channel.command("replay")
@_pattern_argument
@click.option(
    "--since",
    "start",
    type=parameters.parse_timestamp,
    required=True,
    metavar="TIME",
    help='"2h", or "2026-03-01 14:00".',
)
@json_option
def replay_channels(pattern: str, start: datetime, as_json: bool) -> None:
    """Resend history, from the sending end. The destination drops duplicates."""
    result = context.call_node(operating.ReplayChannels(pattern, start))
    if as_json:
        print_json(result)
    elif result.count:
        print_line(
            f"Replaying {format_count(result.count)} sent since {format_timestamp(start)}. "
            "The destination drops duplicates."
        )
    else:
        print_line(f"History has no message that was sent since {format_timestamp(start)}.")


def _wait_for_stable_state(channels: list[ChannelInfo], pattern: str, wait: float) -> list[ChannelInfo]:
    deadline = time.monotonic() + wait
    while any(info.state in _TRANSIENT_STATES for info in channels) and time.monotonic() < deadline:
        time.sleep(0.05)
        channels = context.call_node(operating.ListChannels(pattern))
    return channels


def _print_channels(channels: Sequence[ChannelInfo], as_json: bool) -> None:
    if as_json:
        print_json(channels)
    elif not channels:
        print_line("There are no such channels.")
    else:
        rows = [
            (
                info.name,
                info.type,
                info.state,
                format_time_since(info.since),
                info.pending if info.type.is_sending else None,
                format_seconds(info.oldest_age),
                format_time_until(info.next_retry) if info.next_retry else None,
                _format_reason(info),
            )
            for info in channels
        ]
        print_table(["CHANNEL", "TYPE", "STATE", "FOR", "PENDING", "OLDEST", "RETRY IN", "REASON"], rows)


def _format_reason(info: ChannelInfo) -> str:
    # The reason of a paused channel only repeats those of its blocked subqueues.
    is_explained_by_subqueues = info.state is State.RUNNING or (info.state is State.PAUSED and bool(info.held))
    reasons = [] if is_explained_by_subqueues else [info.reason]
    reasons += [subqueue.reason for subqueue in info.held]
    reasons += [f"the peer may lack {format_count(gap.count)} for {gap.destination}" for gap in info.gaps]
    return "; ".join(dict.fromkeys(reasons))


def _print_channel_detail(info: ChannelDetail) -> None:
    print_line(info.name, bold=True)
    oldest_age_text = f", the oldest for {format_seconds(info.oldest_age)}" if info.pending else ""
    print_fields(
        [
            ("type", f"{info.type}, {'to' if info.type.is_sending else 'from'} {info.peer}"),
            ("state", f"{info.state} for {format_time_since(info.since)}"),
            ("reason", info.reason),
            (
                "next retry",
                f"in {format_time_until(info.next_retry)}, after attempt {info.attempts:,}"
                if info.next_retry
                else None,
            ),
            ("dials", info.address),
            ("addresses", ", ".join(info.addresses) if len(info.addresses) > 1 else None),
            ("last connected", format_timestamp(info.last_connected) or "not since the node started"),
            ("xmitq", info.xmitq),
            ("pending", format_count(info.pending) + oldest_age_text if info.type.is_sending else None),
            ("moved", f"{format_count(info.messages)}, {format_size(info.bytes)}"),
            *(
                ("held", f"{subqueue.destination}, priority {subqueue.priority}: {subqueue.reason}")
                for subqueue in info.held
            ),
            *(
                (
                    "gap",
                    f"{format_count(gap.count)} for {gap.destination}, "
                    f"{format_timestamp(gap.since)} to {format_timestamp(gap.until)}",
                )
                for gap in info.gaps
            ),
            *_format_settings(info.settings),
        ]
    )
    if info.transitions:
        print_line()
        print_table(
            ["AT", "STATE", "REASON"],
            [(format_timestamp(transition.at), transition.state, transition.reason) for transition in info.transitions],
            "  ",
        )


def _format_settings(settings: ChannelSettings) -> list[tuple[str, str | int | None]]:
    values = asdict(settings) | {"max_rate": settings.max_rate and f"{format_size(settings.max_rate)}/s"}
    return [(name, format_duration(value) if isinstance(value, float) else value) for name, value in values.items()]
