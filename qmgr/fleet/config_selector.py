"""Selects a managed node's active config: its local file or a pushed config."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from qmgr.api.fleet import FileState
from qmgr.api.reports import Problem
from qmgr.config import Network, pushed
from qmgr.config.loading import compute_digest, read_text
from qmgr.errors import ConfigError
from qmgr.fleet.config_state import ConfigState, ConfigVersion
from qmgr.fleet.wire import MAX_ERROR_LENGTH, ConfigReport
from qmgr.server.runtime import Runtime
from qmgr.store.key_value import KeyValueTable


class ConfigSelector:
    """Persists the node's `ConfigState`, and derives the active config, the report and the problems from it."""

    def __init__(self, runtime: Runtime, on_changed: Callable[[], None]) -> None:
        """Make `runtime` start with the stored config, unless the local file has changed since it was pushed.

        `on_changed` is called after each `record_outcome`.
        """
        self._runtime = runtime
        self._broker = broker = runtime.broker
        self._state_table = KeyValueTable(broker.store.db, "pushed", ConfigState)
        self._load_error = ""
        self.stored_state = self._state_table.get("") or ConfigState()
        self._revocation_error: str | None = None
        self._signature_error = ""
        self._on_changed = on_changed
        if self.stored_state.state is FileState.TRIAL:
            # The candidate config may have caused the crash.
            self.stored_state.state = FileState.ROLLED_BACK
            self.stored_state.reason = f"{broker.name} restarted during the trial."
        try:
            network = self.select_network(broker.network)
            if network is not broker.network:
                runtime.set_initial_config(network)
        except ConfigError as error:
            self._load_error = str(error)
            broker.log.log_event("pushed file unusable", logging.ERROR, reason=self._load_error)
        self._write_pushed_copy()

    @property
    def is_overridden(self) -> bool:
        """Whether the active config differs from the stored version, as after an edit of the local file."""
        version = self.stored_state.active_version
        return version is not None and version.digest != self._broker.network.digest

    def get_active_version(self) -> ConfigVersion:
        """Return the active config as a version that a rollback can restore."""
        version, network = self.stored_state.active_version, self._broker.network
        if version and not self.is_overridden:
            return version
        return ConfigVersion(network.text, network.digest, f"the earlier {network.path.name}")

    def parse_version(self, version: ConfigVersion) -> Network:
        """Parse `version` with this node's local directories. Raises `ConfigError` if it is invalid for this node."""
        network = pushed.parse_for_node(self._broker.network, self._broker.name, version.text, version.origin)
        return replace(network, pushed=None) if self._is_local_file(version) else network

    def apply_config(self, network: Network) -> None:
        """Activate `network`. On a `QmgrError`, the previous config stays active."""
        self._runtime.apply_config(network)
        self._load_error = ""

    def supersede_local_file(self) -> None:
        """Record the local file's digest, so that only a further edit of it overrides the pushed config."""
        with suppress(ConfigError):
            self.stored_state.local = compute_digest(read_text(self._broker.network.path))

    def set_revocation_error(self, text: str | None) -> None:
        """Report `text` as a problem: why the last push's revocation list is not installed. None clears it."""
        self._revocation_error = text

    def set_signature_error(self, text: str) -> None:
        """Report `text` as the reason why the last push could not be verified. An empty `text` clears it."""
        self._signature_error = text[:MAX_ERROR_LENGTH]
        self._on_changed()

    def record_outcome(self, state: FileState, reason: str = "") -> None:
        """Set the outcome of the latest push, and persist `stored_state`."""
        self.stored_state.state, self.stored_state.reason = state, reason
        self._state_table.put("", self.stored_state)
        self._write_pushed_copy()
        level = logging.WARNING if reason else logging.INFO
        self._broker.log.log_event("push", level, state=state, in_force=self._broker.network.digest, reason=reason)
        self._on_changed()

    def build_report(self, probe: int) -> ConfigReport:
        """Return the config section of a status report. A nonzero `probe` requests an echo from the manager."""
        return replace(self._build_state_report(probe), signature_error=self._signature_error)

    def _build_state_report(self, probe: int) -> ConfigReport:
        stored_state, digest = self.stored_state, self._broker.network.digest
        if self.is_overridden:
            state = FileState.REFUSED if self._load_error else FileState.EDITED
            if stored_state.state is FileState.REFUSED:
                return ConfigReport(digest, stored_state.seen, stored_state.state, stored_state.reason)
            return ConfigReport(digest, stored_state.seen, state, self._load_error)
        return ConfigReport(
            digest, stored_state.seen, stored_state.state, stored_state.reason, self.get_active_version().number, probe
        )

    def _is_local_file(self, version: ConfigVersion) -> bool:
        return version.number is None and version.digest == self.stored_state.local

    def select_network(self, local_network: Network) -> Network:
        """Return the stored config, or `local_network` if there is none or the local file changed after the push."""
        version = self.stored_state.active_version
        if version is None or local_network.digest != self.stored_state.local or self._is_local_file(version):
            return local_network
        if self._broker.name not in local_network.nodes:
            return local_network
        return pushed.parse_for_node(local_network, self._broker.name, version.text, version.origin)

    def _write_pushed_copy(self) -> None:
        data_directory, version = self._broker.queues.config.data, self.stored_state.active_version
        try:
            if version and not self._is_local_file(version):
                pushed.write_copy(data_directory, version.text, version.origin, self.stored_state.local)
            else:
                (data_directory / pushed.COPY_FILE).unlink(missing_ok=True)
        except OSError as error:
            self._broker.log.log_rate_limited("pushed file not copied", "", reason=str(error))

    def get_problems(self) -> Iterator[Problem]:
        """Yield the problems with the last push, for `status`."""
        network, report = self._broker.network, self.build_report(0)
        remedy = f"On {network.managed_by}: qmgr config push"
        if network.managed_by in (None, self._broker.name):
            return
        if self._revocation_error:
            yield Problem("revocation list", self._revocation_error)
        if report.signature_error:
            yield Problem("push signature", f"A push was ignored. {report.signature_error} {remedy}")
        if report.state is FileState.EDITED:
            text = f"{network.path} was changed after the last push, and overrides it. Revert the edit, or push again."
            yield Problem("network file", f"{text} {remedy}")
        elif report.state in (FileState.REFUSED, FileState.ROLLED_BACK):
            yield Problem("network file", f"The last push is not active. {report.reason} {remedy}")
