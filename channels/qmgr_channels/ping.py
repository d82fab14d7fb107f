"""Tests connectivity to a channel's peer without changing the channel's state."""

from collections.abc import Callable

from qmgr_channels import wire
from qmgr_channels.channel import Channel
from qmgr_channels.connection import PeerConnection
from qmgr_channels.probe import AddressProbe
from qmgr_channels.reasons import ChannelReason, combine_failures
from qmgr_channels.timers import Timer


class Ping:
    """Starts on construction, and calls `on_result` once: with the round-trip time in seconds, or an error text.

    A bound channel is tested with an echo on its connection. Otherwise the ping dials every address at once.
    """

    def __init__(self, channel: Channel, on_result: Callable[[float | str], None]) -> None:
        self._context = channel.context
        self._spec = spec = channel.spec
        self._on_result = on_result
        self._started_at = self._context.timers.now()
        if channel.connection and channel.peer_bind:
            self._request_echo(channel, channel.connection)
        elif spec.addresses:
            self._failures: dict[str, ChannelReason] = {}
            self._probes = [
                AddressProbe(self._context, spec, address, self._on_probe_result) for address in spec.addresses
            ]
        else:
            on_result(f"{spec.peer} is not connected, and this end does not dial. Ping the channel from {spec.peer}")

    def _request_echo(self, channel: Channel, connection: PeerConnection) -> None:
        def finish_echo(error: str | None) -> None:
            timer.cancel()
            channel.echo_callbacks.pop(number, None)
            self._on_result(error or self._get_elapsed_time())

        number = self._context.random.getrandbits(62)
        channel.echo_callbacks[number] = finish_echo
        timeout = connection.timeout
        timer = Timer(self._context.timers, lambda: finish_echo(f"{self._spec.peer} did not reply within {timeout:g}s"))
        timer.schedule_after(timeout)
        connection.send(wire.Heartbeat(number))

    def _get_elapsed_time(self) -> float:
        return self._context.timers.now() - self._started_at

    def _on_probe_result(self, probe: AddressProbe, result: wire.Bind | ChannelReason) -> None:
        if isinstance(result, wire.Bind):
            for other_probe in self._probes:
                other_probe.cancel()
            self._on_result(self._context.timers.now() - probe.bind_sent_at)
            return
        self._failures[probe.address] = result
        if len(self._failures) == len(self._probes):
            self._on_result(
                str(combine_failures({address: self._failures[address] for address in self._spec.addresses}))
            )
