"""One address of a peer, and the IP addresses of its host name that an attempt has tried."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from qmgr_channels.reasons import ChannelReason, ChannelReasonCode, combine_failures, create_reason

#: The most IP addresses of one name that an attempt tries.
MAX_IP_ADDRESS_COUNT: Final = 16


class DialTarget:
    """The progress of one attempt at `address`.

    An IP address can accept connections and still not lead to the peer, which only the bind reveals. So the driver
    records where each connection leads, and the connection's owner dials again while `record_failure` returns None.
    """

    def __init__(self, address: str, preferred_ip_address: str | None = None) -> None:
        self.address = address
        #: Set by the driver: the IP address of the latest connection, if `address` has a host name.
        self.ip_address: str | None = None
        #: Set by the driver: the URL of the proxy that the latest connection passes through.
        self.proxy_url: str | None = None
        self._preferred_ip_address = preferred_ip_address
        self._candidates: list[str] | None = None
        self._failures: dict[str, ChannelReason] = {}

    def set_ip_addresses(self, ip_addresses: Sequence[str]) -> None:
        """Record the resolution of the host name. The preferred IP address is tried first."""
        ordered_ip_addresses = sorted(ip_addresses, key=lambda candidate: candidate != self._preferred_ip_address)
        self._candidates = ordered_ip_addresses[:MAX_IP_ADDRESS_COUNT]

    def get_untried_ip_addresses(self) -> list[str] | None:
        """Return the IP addresses that have not failed in this attempt, or None before `set_ip_addresses`."""
        if self._candidates is None:
            return None
        return [candidate for candidate in self._candidates if self._format_label(candidate) not in self._failures]

    def record_connect_failure(self, ip_address: str, cause: str) -> None:
        """Record that `ip_address` accepted no connection. `cause` is a predicate, as in "refused the connection"."""
        label = self._format_label(ip_address)
        self._failures[label] = create_reason(ChannelReasonCode.TRANSPORT_FAILED, error=f"{label} {cause}")

    def record_failure(self, failure: ChannelReason) -> ChannelReason | None:
        """Record that the latest connection was not bound.

        Returns None if another IP address remains, and otherwise why the address failed.
        """
        if self.proxy_url:
            label = f"{self.address} through the proxy {self.proxy_url}"
            return failure if self.proxy_url in str(failure) else _add_label(label, failure)
        if self.ip_address:
            self._failures[self._format_label(self.ip_address)] = failure
            self.ip_address = None
            if self.get_untried_ip_addresses():
                return None
        else:
            # The connection timed out while these were being dialled.
            for ip_address in self.get_untried_ip_addresses() or ():
                self._failures[self._format_label(ip_address)] = failure
        if len(self._failures) == 1:
            return _add_label(*next(iter(self._failures.items())))
        return combine_failures(self._failures) if self._failures else failure

    def _format_label(self, ip_address: str) -> str:
        return f"{self.address} ({ip_address})"


def _add_label(label: str, failure: ChannelReason) -> ChannelReason:
    return replace(failure, address_failures=((label, failure),))
