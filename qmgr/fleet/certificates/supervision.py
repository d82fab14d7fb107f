"""Replies on the managing node to the certificate section of each node's report."""

import time
from collections.abc import Callable, Iterator, Mapping

from qmgr.api.reports import Problem
from qmgr.config.names import format_names
from qmgr.errors import QmgrError, StoreFailed
from qmgr.fleet import wire
from qmgr.fleet.certificates.renewal import PROBLEM_SUBJECT
from qmgr.fleet.certificates.revocations import RevocationLedger
from qmgr.fleet.certificates.schedule import get_reply_timeout
from qmgr.fleet.certificates.signer import CertificateSigner
from qmgr.fleet.config_publisher import is_manager
from qmgr.fleet.messenger import FleetMessenger
from qmgr.server.runtime import Runtime
from qmgr.tls.identity import normalize_host
from qmgr.tls.serials import get_enrolment_time
from qmgr_channels.timers import Timer

#: The nodes that one loop iteration replies to after a reload or a revocation.
_NODES_PER_STEP = 20


class RenewalSupervisor:
    """Signs renewals, asks for early ones and sends revocations. `get_reports` returns each node's last report."""

    def __init__(
        self,
        runtime: Runtime,
        messenger: FleetMessenger,
        signer: CertificateSigner,
        ledger: RevocationLedger,
        get_reports: Callable[[], Mapping[str, wire.Report]],
    ) -> None:
        self._broker = runtime.broker
        self._messenger = messenger
        self._signer = signer
        self._ledger = ledger
        self._get_reports = get_reports
        self._refused_nodes: set[str] = set()
        self._unchecked_nodes: list[str] = []
        self._timer = Timer(self._broker.timers, self._check_next_nodes)

    def schedule_replies(self) -> None:
        """Reply again to each node's last report, since the config, the issuer or the revocations have changed."""
        self._unchecked_nodes = list(self._get_reports())
        self._timer.schedule_after(0)

    def revoke_certificates(self, cutoffs: Mapping[str, int]) -> None:
        """Enforce `cutoffs` here, and send them to every node."""
        if self._ledger.add_own_cutoffs(cutoffs):
            self.schedule_replies()

    def handle_report(self, node: str, report: wire.CertificateReport | None) -> None:
        """Send `node` what its `report` calls for. A node that sends none cannot read a reply, and gets none."""
        self._refused_nodes.discard(node)
        if report is None:
            return
        for notice in report.notices:
            if self._ledger.recover_notice(notice):
                self.schedule_replies()
        update = wire.CertificateUpdate()
        if report.request:
            update.public_key = report.request.public_key
            try:
                update.chain = self._signer.serve_request(node, report.request)
            except StoreFailed:
                raise
            except QmgrError as error:
                update.error = str(error)[: wire.MAX_ERROR_LENGTH]
                self._refused_nodes.add(node)
                self._broker.log.log_rate_limited("renewal refused", node, peer=node, reason=update.error)
        elif self.is_outdated(node, report):
            update.outdated_serial = report.serial
        if self._signer.issuer_serial and (report.revocations_digest != self._ledger.digest or report.notices):
            update.notice = self._signer.sign_notice(self._ledger.encode_cutoffs())
        if update != wire.CertificateUpdate():
            self._messenger.send_message(wire.CERTIFICATES, [node], update)

    def is_outdated(self, node: str, report: wire.CertificateReport) -> bool:
        """Return whether the certificate is due by this node's clock, lacks a host, or predates a new issuer."""
        if not self._signer.issuer_serial:
            return False
        from qmgr.tls.nodes import list_hosts

        try:
            hosts = set(map(normalize_host, list_hosts(self._broker.network.nodes[node])))
        except UnicodeError:
            hosts = set()  # No certificate can name that host, as the refusal of the next renewal will say.
        return (
            report.renew_at <= time.time()
            or not hosts.issubset(report.server_names)
            or self._is_older_than_issuer(report)
        )

    def _is_older_than_issuer(self, report: wire.CertificateReport) -> bool:
        if report.issuer_serial != "0":
            return report.issuer_serial != f"{self._signer.issuer_serial:x}"
        # A stolen issuer may have revoked the CA's certificate on a peer, which still accepts one of a later epoch.
        try:
            enrolled_at = get_enrolment_time(int(report.serial, 16), 0)
        except ValueError:
            return False
        return enrolled_at < self._signer.issuer_epoch

    def get_failing_flags(self) -> dict[str, bool]:
        """Return, for each node that renews its certificate, whether that is refused or overdue."""
        now, nodes = time.time(), self._broker.network.nodes
        return {
            name: name in self._refused_nodes
            or now > report.certificate.renew_at + get_reply_timeout(nodes[name].certificate_lifetime)
            for name, report in self._get_reports().items()
            if report.certificate and name in nodes
        }

    def get_problems(self) -> Iterator[Problem]:
        """Yield the nodes whose renewal is failing, and those whose release cannot renew."""
        if not is_manager(self._broker):
            return
        if self._signer.load_error:
            yield Problem("issuer", self._signer.load_error)
        if self._signer.issuer_serial and self._signer.issuer_epoch < self._ledger.epoch:
            yield Problem(
                "issuer",
                "The issuer has been replaced as stolen, so nodes ignore its revocations. Put the newer issuer.pem in "
                "the TLS directory, or run `qmgr tls issuer --stolen` where the CA is, and then reload.",
            )
        if self._ledger.reinstated_nodes:
            yield Problem(
                "revocations",
                f"The revocation of {format_names(sorted(self._ledger.reinstated_nodes), 5)} ended with the stolen "
                f"issuer, because {self._broker.name} has no record of making it. If it was genuine, run: qmgr tls "
                f"revoke NODE. Otherwise a restart of {self._broker.name} clears this.",
            )
        if failing_nodes := sorted(name for name, is_failing in self.get_failing_flags().items() if is_failing):
            yield Problem(
                PROBLEM_SUBJECT,
                f"It is refused or overdue for {format_names(failing_nodes, 5)}. An offline node renews when it "
                "connects, until its certificate expires. For a connected one, see: qmgr status --on NODE",
            )
        old_nodes = sorted(
            name
            for name, report in self._get_reports().items()
            if report.version.startswith("0.1.") and not report.certificate
        )
        if old_nodes and self._signer.issuer_serial:
            yield Problem(
                PROBLEM_SUBJECT,
                f"Release 0.1.0 runs on {format_names(old_nodes, 5)}. Until it is upgraded, such a node does not renew "
                "its certificate, and refuses only the certificates that `qmgr tls revoke` has revoked with the CA.",
            )

    def _check_next_nodes(self) -> None:
        reports = self._get_reports() if is_manager(self._broker) else {}
        names, self._unchecked_nodes = self._unchecked_nodes[:_NODES_PER_STEP], self._unchecked_nodes[_NODES_PER_STEP:]
        if self._unchecked_nodes:
            self._timer.schedule_after(0.001)
        for name in names:
            if name in reports and name in self._broker.network.nodes:
                self.handle_report(name, reports[name].certificate)
