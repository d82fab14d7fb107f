"""Adds each change of the active network file, certificate and revocation list to the audit log.

It compares with what the store last recorded, so a change that was made while the node was stopped is recorded too.
"""

import msgspec

from qmgr.api import audit_spool
from qmgr.broker.audit import Actor
from qmgr.broker.core import Broker
from qmgr.config import Network, comparison
from qmgr.store.key_value import KeyValueTable
from qmgr.tls.credentials import Credentials
from qmgr.tls.identity import format_utc_time


class AuditedConfig(msgspec.Struct):
    """The configuration as the audit log last described it."""

    digest: str
    certificate: str
    revocation_count: int


class ConfigAudit:
    """Call `import_spooled_commands` and then `record_changes` whenever a configuration is activated."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._configs = KeyValueTable(broker.store.db, "audited config", AuditedConfig)
        self._fingerprints = KeyValueTable(broker.store.db, "audited file", comparison.Fingerprints)
        self._imported_files = KeyValueTable(broker.store.db, "audited spool", list[str])

    def record_changes(self, network: Network, credentials: Credentials | None) -> None:
        """Add the differences from the previous call, in this run or an earlier one, to the running action."""
        previous = self._configs.get("") or AuditedConfig("", "", 0)
        current = AuditedConfig(network.digest, _describe_certificate(credentials), _count_revocations(credentials))
        if current == previous:
            return
        changes = []
        if current.digest != previous.digest:
            changes.append(f"activated file {current.digest}")
            fingerprints = comparison.compute_fingerprints(network.text)
            if previous.digest:
                changes += comparison.list_differences(self._fingerprints.get("") or {}, fingerprints)
            self._fingerprints.put("", fingerprints)
        if current.certificate and current.certificate != previous.certificate:
            changes.append(f"loaded certificate {current.certificate}")
        if current.revocation_count != previous.revocation_count:
            changes.append(f"loaded revocations (count={current.revocation_count:,})")
        self._configs.put("", current)
        self._broker.audit.add_changes(changes)

    def import_spooled_commands(self) -> None:
        """Record the commands that ran while the node was stopped, and delete their files once that is durable."""
        directory = self._broker.store.db.directory
        commands = audit_spool.read_commands(directory)
        if not commands:
            return
        # A crash can leave files whose records are already committed.
        imported_files = set(self._imported_files.get("") or ())
        for file_name, command in commands.items():
            if file_name not in imported_files:
                self._broker.audit.record_event(command.action, command.detail, Actor(command.who, "local"), command.at)
        self._imported_files.put("", list(commands))
        self._broker.call_after_commit(lambda: audit_spool.delete_files(directory, commands))


def _describe_certificate(credentials: Credentials | None) -> str:
    if credentials is None:
        return ""
    return f"{credentials.identity.serial:x} (valid until {format_utc_time(credentials.expires_at)})"


def _count_revocations(credentials: Credentials | None) -> int:
    return sum(map(len, credentials.revocations.crls)) if credentials and credentials.revocations else 0
