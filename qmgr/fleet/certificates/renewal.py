"""Renews this node's own certificate.

A managed node puts its request in its status reports, which release 0.1.0 reads without the request. The new key is
committed with the first of them, so a crash or a lost reply only makes the node repeat the same request.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote
from typing import Final

import trio
from msgspec.structs import replace

from qmgr.api.reports import Problem
from qmgr.config.units import format_duration
from qmgr.errors import ConfigError, Forbidden, QmgrError, StoreFailed
from qmgr.fleet import wire
from qmgr.fleet.certificates.revocations import RevocationLedger
from qmgr.fleet.certificates.schedule import RenewalSchedule
from qmgr.fleet.certificates.signer import CertificateSigner
from qmgr.fleet.config_publisher import is_manager
from qmgr.server.runtime import Runtime
from qmgr.tls import files
from qmgr.tls.credentials import Credentials
from qmgr.tls.identity import format_utc_time
from qmgr_channels.reasons import ChannelReasonCode, create_reason
from qmgr_channels.timers import Timer

PROBLEM_SUBJECT: Final = "certificate renewal"
#: Seconds before clients get a renewed certificate that some may refuse, from which that is reported.
CLIENT_WARNING_SECONDS: Final = 30 * 86400


class CertificateRenewal:
    """Requests and installs this node's certificates. `on_changed` is called when the report may have changed."""

    def __init__(
        self,
        runtime: Runtime,
        signer: CertificateSigner,
        ledger: RevocationLedger,
        on_changed: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._broker = runtime.broker
        self._store = runtime.certificate_store
        self._signer = signer
        self._ledger = ledger
        self._on_changed = on_changed
        self._timer = Timer(self._broker.timers, self._check_certificate)
        self._copy_lock = trio.Lock()
        self._request: wire.RenewalRequest | None = None
        #: The serial of the certificate that is being renewed, and when that began.
        self._renewing_serial = 0
        self._started_at = 0.0
        self._error = ""
        #: The serial of a certificate that the manager has asked this node to renew early.
        self._outdated_serial = ""
        #: A clock that is far ahead makes every new certificate due, so it is not consulted again before this time.
        self._clock_ignored_until = -math.inf

    def apply_config(self) -> None:
        """Check the certificate after a start or a reload, and bring the directory's copy of the renewal up to date."""
        self._timer.schedule_after(0)
        self._start_copy()

    def build_report(self) -> wire.CertificateReport | None:
        """Return the certificate section of a status report, or None if the certificate is renewed by hand."""
        credentials = self._get_credentials()
        if credentials is None:
            return None
        identity = credentials.identity
        return wire.CertificateReport(
            serial=f"{identity.serial:x}",
            issuer_serial=f"{identity.issuer_serial:x}",
            server_names=sorted(identity.server_names),
            renew_at=self._get_schedule(credentials).renew_at,
            revocations_digest=self._ledger.digest,
            request=self._request if self._renewing_serial == identity.serial else None,
            notices=self._ledger.surplus_notices,
        )

    def handle_update(self, origin: str, update: wire.CertificateUpdate) -> None:
        """Apply the manager's reply to a report. A hop can forge it, so each part is verified or is harmless."""
        if update.notice:
            self._ledger.receive_notice(update.notice)
        credentials, request = self._get_credentials(), self._request
        if credentials and request and request.public_key == update.public_key:
            try:
                if update.error:
                    raise Forbidden(f"{origin} refused: {update.error}")
                self._install_chain(credentials, update.chain)
            except (ConfigError, Forbidden) as error:
                self._record_error(error)
        elif update.outdated_serial and update.outdated_serial != self._outdated_serial:
            self._outdated_serial = update.outdated_serial
            self._timer.schedule_after(0)
        self._on_changed()

    def mark_outdated(self, serial: str) -> None:
        """Renew the certificate `serial` now, if it is the one in use."""
        self._outdated_serial = serial
        self._timer.schedule_after(0)

    def is_failing(self) -> bool | None:
        """Return whether a renewal is failing, or None if the certificate is renewed by hand."""
        credentials = self._get_credentials()
        return None if credentials is None else self._get_failure_reason(credentials) is not None

    def get_problems(self) -> Iterator[Problem]:
        """Yield why a renewal is failing, and what the clients of this node need before they get a renewal."""
        credentials, config = self._get_credentials(), self._broker.queues.config
        if credentials is None:
            return
        if reason := self._get_failure_reason(credentials):
            expiry = format_utc_time(credentials.expires_at)
            yield Problem(PROBLEM_SUBJECT, f"The certificate is valid until {expiry}, and was not renewed. {reason}")
        original = credentials.directory_contexts.identity
        remaining_time = original.expires_at - time.time()
        if (
            (config.http or config.client_listen)
            and 0 < remaining_time < min(CLIENT_WARNING_SECONDS, config.certificate_lifetime / 6)
            and not credentials.is_renewal_safe_for_clients()
        ):
            missing_names = sorted(original.server_names - credentials.identity.server_names)
            cause = (
                f"lacks {', '.join(missing_names)}. If clients use such a name, add it to tls_hosts"
                if missing_names
                else "some TLS libraries refuse under a CA of release 0.1.0. Add the issuer's certificate to the CA "
                f"file of such clients, or run: qmgr tls issue {quote(config.name)}"
            )
            yield Problem(
                "certificate for clients",
                f"From {format_utc_time(original.expires_at)}, clients get the renewed certificate, which {cause}",
            )

    def _get_credentials(self) -> Credentials | None:
        credentials = self._runtime.peers.credentials
        return (
            credentials
            if credentials and credentials.identity.has_qmgr_ca and self._broker.network.managed_by
            else None
        )

    def _get_schedule(self, credentials: Credentials) -> RenewalSchedule:
        return RenewalSchedule.from_identity(credentials.identity, self._broker.queues.config.certificate_lifetime)

    def _get_failure_reason(self, credentials: Credentials) -> str | None:
        if self._renewing_serial != credentials.identity.serial:
            return None
        name, manager = self._broker.name, self._broker.network.managed_by
        if name != manager and credentials.expires_at < time.time():
            return f"Check the clock. If it is right, run `qmgr node invite {quote(name)}` on {manager}, and join here."
        elapsed_time = self._broker.timers.now() - self._started_at
        if self._error or elapsed_time < self._get_schedule(credentials).reply_timeout:
            return self._error or None
        return (
            f"{manager} has not replied for {format_duration(round(elapsed_time))}. Check the channels to it, and "
            "that it runs release 0.2.0 or later."
        )

    def _check_certificate(self) -> None:
        credentials = self._get_credentials()
        if credentials is None:
            self._renewing_serial, self._request = 0, None
            return
        now = time.time()
        if not credentials.identity.is_valid_at(now) and credentials.directory_contexts.identity.is_valid_at(now):
            # A certificate of release 0.1.0 may outlast its first renewal.
            credentials.use_renewal(credentials.directory_contexts)
        identity, schedule = credentials.identity, self._get_schedule(credentials)
        remaining_time = schedule.renew_at - now
        self._timer.schedule_after(
            min(remaining_time, schedule.check_interval) if remaining_time > 0 else schedule.check_interval
        )
        is_due = (remaining_time <= 0 or not identity.is_valid_at(now)) and (
            is_manager(self._broker) or self._broker.timers.now() >= self._clock_ignored_until
        )
        if not is_due and self._outdated_serial != f"{identity.serial:x}":
            self._renewing_serial, self._request = 0, None
            return
        if self._renewing_serial != identity.serial:
            self._renewing_serial, self._started_at = identity.serial, self._broker.timers.now()
            self._request, self._error = None, ""
        try:
            self._request_renewal(credentials)
        except StoreFailed:
            raise
        except QmgrError as error:
            self._record_error(error)
        self._on_changed()

    def _request_renewal(self, credentials: Credentials) -> None:
        self._request = (
            replace(self._request, attempt=self._request.attempt + 1)
            if self._request
            else self._create_request(credentials)
        )
        if is_manager(self._broker):
            # The manager needs no unexpired certificate, so that it recovers by itself from a long outage.
            identity = credentials.identity
            if credentials.get_revocation_time(identity) is not None:
                raise Forbidden(f"It is revoked. Run: qmgr tls issue {quote(self._broker.name)}")
            chain = self._signer.sign_certificate(
                self._broker.name, self._request.public_key, identity.enrolled_at, "renew certificate"
            )
            self._install_chain(credentials, chain)

    def _create_request(self, credentials: Credentials) -> wire.RenewalRequest:
        from qmgr.tls import signatures, signing

        contexts = credentials.contexts
        sign_request = signatures.create_signer(contexts, "renewal request")
        try:
            new_key = signing.decode_key(self._store.get_pending_key(), contexts.renewal_password)
        except ValueError:
            new_key = signing.generate_key()
            self._store.save_pending_key(signing.encode_key(new_key, contexts.renewal_password))
        public_key = signing.encode_public_key(new_key)
        chain = "".join(contexts.identity.chain[:-1]).encode()
        return wire.RenewalRequest(public_key, chain, sign_request(public_key))

    def _install_chain(self, credentials: Credentials, chain: bytes) -> None:
        renewal_pem = self._store.get_pending_key() + chain
        contexts, broker = credentials.load_renewal(renewal_pem), self._broker
        identity = contexts.identity
        if not identity.is_valid_at(time.time()):
            raise ConfigError(
                f"The new certificate, of {format_utc_time(identity.issued_at)}, is not valid by this node's clock. "
                f"Check the clocks of {broker.name} and {broker.network.managed_by}."
            )
        if credentials.get_revocation_time(identity) is not None:
            raise ConfigError(f"The new certificate is revoked. Check the issuer of {broker.network.managed_by}.")
        self._store.save_renewal(renewal_pem)
        credentials.use_renewal(contexts)
        self._renewing_serial, self._request, self._error = 0, None, ""
        schedule = self._get_schedule(credentials)
        self._clock_ignored_until = broker.timers.now() + schedule.reply_timeout
        self._timer.schedule_after(schedule.check_interval)
        broker.log.log_event(
            "certificate renewed", serial=f"{identity.serial:x}", expires=format_utc_time(identity.expires_at)
        )
        self._start_copy()
        # A peer checks the certificate of an open connection again at each reload, and the previous one will expire.
        for channel in list(broker.channels.initiator.channels.values()):
            if channel.peer_bind:
                channel.disconnect(create_reason(ChannelReasonCode.CERTIFICATE_RENEWED), is_idle_close=True)

    def _record_error(self, error: QmgrError) -> None:
        self._error = str(error)
        self._broker.log.log_rate_limited("certificate not renewed", "", logging.WARNING, reason=self._error)

    def _start_copy(self) -> None:
        credentials = self._runtime.peers.credentials
        if credentials and credentials.renewal_pem:
            self._runtime.nursery.start_soon(self._copy_renewal)

    async def _copy_renewal(self) -> None:
        """Copy the renewal to the TLS directory, where it outlasts a lost or restored store."""
        async with self._copy_lock:
            credentials, tls_dir = self._runtime.peers.credentials, self._broker.queues.config.tls_dir
            if credentials and credentials.renewal_pem:
                try:
                    await trio.to_thread.run_sync(_write_renewal, tls_dir, credentials.renewal_pem)
                except ConfigError as error:
                    self._broker.log.log_event("renewed certificate kept only in the store", reason=str(error))


def _write_renewal(tls_dir: Path, renewal_pem: bytes) -> None:
    if files.read_file(tls_dir / files.RENEWAL) != renewal_pem:
        with files.lock_directory(tls_dir):
            files.replace_files(tls_dir, {files.RENEWAL: renewal_pem})
