"""Applies a pushed config on a managed node, and rolls it back if it disconnects the node from its manager.

Only a config that changes the route to the manager gets a trial. The node then sends a probe in a report, and keeps
the config when the echo arrives. A timeout may also mean that the connection is down or the manager has moved, so a
node that receives no echo with either config alternates between them.
"""

import logging
import tomllib
from typing import Final

import trio
from msgspec.structs import replace

from qmgr.api.fleet import FileState
from qmgr.broker.audit import Actor
from qmgr.client.message import Message
from qmgr.config import Network
from qmgr.config.loading import compute_digest
from qmgr.config.units import format_duration
from qmgr.errors import ConfigError, Forbidden, QmgrError
from qmgr.fleet import wire
from qmgr.fleet.authentication import ManagerAuthentication
from qmgr.fleet.config_selector import ConfigSelector
from qmgr.fleet.config_state import ConfigVersion
from qmgr.fleet.messenger import FleetMessenger
from qmgr.routing import Topology
from qmgr.server.runtime import Runtime
from qmgr_channels.reasons import ChannelReasonCode, create_reason
from qmgr_channels.timers import Timer

#: The delay after each failed trial, in multiples of `rollback_after`. One more failure discards the candidate.
RETRY_DELAY_FACTORS: Final = (10, 100)
#: While neither config reaches the manager, the time on the proven one doubles up to this multiple of `rollback_after`.
MAX_BACKOFF_FACTOR: Final = 16
_SIGNED_TABLES: Final = frozenset({"files", "sql"})
_SIGNED_NODE_SETTINGS: Final = frozenset({"ha", "client_listen", "proxy", "proxy_credentials"})


def _is_legacy_config(text: str) -> bool:
    """Return whether `text` lacks the settings that reach files, databases or hosts and that release 0.1.0 lacks."""
    try:
        document = tomllib.loads(text)
        nodes = [document.get("defaults", {}).get("node", {}), *document.get("nodes", {}).values()]
        return _SIGNED_TABLES.isdisjoint(document) and all(map(_SIGNED_NODE_SETTINGS.isdisjoint, nodes))
    except (tomllib.TOMLDecodeError, RecursionError, AttributeError, TypeError):
        return False


def _get_manager_route_settings(topology: Topology) -> object:
    """Return a comparable value of all the settings that affect the connection between this node and its manager."""
    network = topology.network
    manager = network.managed_by
    next_hop = None if manager is None else topology.get_next_hop(manager)
    if manager is None or next_hop is None:
        return None
    channels = [replace(spec, is_required=False) for spec in topology.channels.values() if spec.peer == next_hop]
    return topology.get_path_to(manager), channels, _get_listener_settings(network, topology.node)


def _get_listener_settings(network: Network, name: str) -> object:
    node = network.nodes[name]
    return network.insecure, node.addresses, node.listen, node.max_active_channels


class ConfigRollout:
    """Consumes pushes and echoes, and runs the trial of a candidate config."""

    def __init__(
        self,
        runtime: Runtime,
        messenger: FleetMessenger,
        selector: ConfigSelector,
        authentication: ManagerAuthentication,
    ) -> None:
        self._authentication = authentication
        self._broker = broker = runtime.broker
        self._runtime = runtime
        self._selector = selector
        self._stored_state = selector.stored_state
        self._timer = Timer(broker.timers, self._handle_timeout)
        #: The number of trials since the last echo from the manager.
        self._unconfirmed_trial_count = 0
        self._rollback_timeout = broker.queues.config.rollback_after
        #: The value that an echo must carry, or 0 if no echo is awaited.
        self.probe = 0
        if self._stored_state.candidate:
            self._unconfirmed_trial_count = 2
            self._start_probe(self._rollback_timeout)
        messenger.register_message_handler(wire.PUSHES, wire.Push, self._handle_push)
        messenger.register_message_handler(wire.ECHOES, wire.Echo, authentication.guard_handler(self._handle_echo))

    async def _handle_push(self, message: Message, push: wire.Push) -> None:
        if self._stored_state.seen.includes_push(push):
            self._broker.log.log_rate_limited(
                "push passed over", "", number=push.number, reason="this node has received a later push"
            )
            return
        if await self._runtime.driver.call_when_ready(lambda: self._verify_push(message, push)):
            await self._install_revocations(push.revocations)
            await self._runtime.driver.call_when_ready(lambda: self._accept_push(message.origin, push))

    def _verify_push(self, message: Message, push: wire.Push) -> bool:
        """Return whether `push` is from the manager. If not, it stays out of `seen`, so that it can be sent again."""
        authentication = self._authentication
        try:
            is_legacy = authentication.is_awaiting_signature() and _is_legacy_config(push.text)
            authentication.verify_message(message, is_legacy=is_legacy)
        except Forbidden as error:
            self._broker.log.log_rate_limited(
                "push ignored", "", logging.WARNING, number=push.number, reason=str(error)
            )
            self._selector.set_signature_error(str(error))
            return False
        self._selector.set_signature_error("")
        return True

    def _accept_push(self, origin: str, push: wire.Push) -> None:
        selector, stored_state = self._selector, self._stored_state
        self._broker.log.log_event("push received", number=push.number, who=f"{push.who} on {origin}")
        version = ConfigVersion(push.text, compute_digest(push.text), f"push {push.number} from {origin}", push.number)
        is_on_trial = stored_state.state is FileState.TRIAL and not selector.is_overridden
        proven_version = stored_state.proven if is_on_trial else selector.get_active_version()
        stored_state.seen = stored_state.seen.with_push(push)
        stored_state.candidate, stored_state.failure_count = None, 0
        self._unconfirmed_trial_count = 0
        self._cancel_probe()
        try:
            with self._broker.audit.record_action(
                "apply push", f"number={push.number}", Actor(push.author or push.who, "channel", origin)
            ):
                self._apply_push(version, origin, proven_version, is_on_trial)
        except QmgrError as error:
            # The revocation list takes effect even if the config is rejected.
            self._roll_back(proven_version)
            selector.record_outcome(FileState.REFUSED, str(error))

    def _apply_push(
        self, version: ConfigVersion, manager: str, proven_version: ConfigVersion | None, is_on_trial: bool
    ) -> None:
        broker, selector, stored_state = self._broker, self._selector, self._stored_state
        network = selector.parse_version(version)
        if network.managed_by != manager:
            raise ConfigError(f"{version.origin} changes managed_by, which only the node's own file can.")
        previous_settings = _get_manager_route_settings(broker.queues.topology)
        self._activate_config(network)
        selector.supersede_local_file()
        if is_on_trial or _get_manager_route_settings(broker.queues.topology) != previous_settings:
            stored_state.proven, stored_state.candidate = proven_version, version
            self._begin_trial()
        else:
            stored_state.proven = version
            selector.record_outcome(FileState.CURRENT)

    async def _install_revocations(self, data: bytes) -> None:
        if data and not self._broker.network.insecure:
            from qmgr.tls.revocation import install_revocations

            try:
                await trio.to_thread.run_sync(install_revocations, self._broker.queues.config.tls_dir, data)
            except QmgrError as error:
                self._broker.log.log_rate_limited("revocation list not installed", "", reason=str(error))
                self._selector.set_revocation_error(f"The revocation list of the last push is not installed. {error}")
                return
        self._selector.set_revocation_error(None)

    def _handle_echo(self, origin: str, echo: wire.Echo) -> None:
        stored_state = self._stored_state
        if echo.probe != self.probe or stored_state.candidate is None or self._selector.is_overridden:
            return
        self._cancel_probe()
        unconfirmed_trial_count, self._unconfirmed_trial_count = self._unconfirmed_trial_count, 0
        if stored_state.state is FileState.TRIAL:
            stored_state.proven, stored_state.candidate = stored_state.candidate, None
            self._selector.record_outcome(FileState.CURRENT)
        elif unconfirmed_trial_count == 1:
            self._record_failed_trial(
                f"It disconnected {self._broker.name} from {origin}, which the previous config reaches."
            )
        else:
            self._retry_candidate()

    def _record_failed_trial(self, reason: str) -> None:
        stored_state = self._stored_state
        if stored_state.failure_count < len(RETRY_DELAY_FACTORS):
            retry_delay = RETRY_DELAY_FACTORS[stored_state.failure_count] * self._rollback_timeout
            reason += f" In case the network had failed, it is retried after {format_duration(retry_delay)}."
            self._timer.schedule_after(retry_delay)
        else:
            stored_state.candidate = None
        stored_state.failure_count += 1
        self._selector.record_outcome(FileState.ROLLED_BACK, reason)

    def _handle_timeout(self) -> None:
        stored_state = self._stored_state
        if self._selector.is_overridden:
            # An edit of the local file overrides the push. Reverting the edit reactivates the proven config.
            self._cancel_probe()
            stored_state.candidate = None
            self._selector.record_outcome(FileState.ROLLED_BACK, "The node's own file was changed during the trial.")
        elif stored_state.state is FileState.TRIAL:
            timeout = format_duration(self._rollback_timeout)
            reason = f"With it, {self._broker.network.managed_by} did not reply within rollback_after={timeout}."
            self._roll_back(stored_state.proven)
            backoff_factor = min(2 ** min(self._unconfirmed_trial_count - 1, 8), MAX_BACKOFF_FACTOR)
            self._start_probe(self._rollback_timeout * backoff_factor)
            self._selector.record_outcome(FileState.ROLLED_BACK, reason)
        else:
            self._retry_candidate()

    def _retry_candidate(self) -> None:
        assert self._stored_state.candidate
        try:
            self._activate_config(self._selector.parse_version(self._stored_state.candidate))
        except QmgrError as error:
            self._cancel_probe()
            self._stored_state.candidate = None
            self._selector.record_outcome(FileState.REFUSED, str(error))
        else:
            self._begin_trial()

    def _begin_trial(self) -> None:
        self._rollback_timeout = self._broker.queues.config.rollback_after
        self._unconfirmed_trial_count += 1
        self._start_probe(self._rollback_timeout)
        self._selector.record_outcome(FileState.TRIAL)

    def _roll_back(self, proven_version: ConfigVersion | None) -> None:
        selector, network = self._selector, self._broker.network
        try:
            self._activate_config(
                selector.parse_version(proven_version)
                if proven_version and proven_version.digest != network.digest
                else network
            )
        except QmgrError as error:
            self._runtime.record_config_error(error)

    def _activate_config(self, network: Network) -> None:
        broker, previous_network = self._broker, self._broker.network
        self._selector.apply_config(network)
        if _get_listener_settings(network, broker.name) != _get_listener_settings(previous_network, broker.name):
            # A connection that was established under the previous config would not test the new one.
            for channel in list(broker.channels.initiator.channels.values()):
                channel.disconnect(create_reason(ChannelReasonCode.CONNECTION_SETTINGS_CHANGED), is_idle_close=True)

    def _start_probe(self, timeout: float) -> None:
        self.probe = self._broker.store.create_tag() | 1
        self._timer.schedule_after(timeout)

    def _cancel_probe(self) -> None:
        self.probe = 0
        self._timer.cancel()
