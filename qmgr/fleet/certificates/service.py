"""Composes the certificate components of a daemon, and handles their requests."""

from collections.abc import Callable, Iterator, Mapping
from shlex import quote

from qmgr.api.certificates import (
    Invitation,
    InviteNode,
    ListCertificates,
    ManagedCertificates,
    RevokeNode,
    SignedCertificate,
)
from qmgr.api.metrics import MetricFamily, build_metric_family, build_scalar_metric
from qmgr.api.reports import Problem
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.session import Call
from qmgr.config.names import check_node_name
from qmgr.errors import BadRequest
from qmgr.fleet import wire
from qmgr.fleet.certificates.enrolment import Enrolment
from qmgr.fleet.certificates.renewal import CertificateRenewal
from qmgr.fleet.certificates.revocations import RevocationLedger
from qmgr.fleet.certificates.signer import CertificateSigner
from qmgr.fleet.certificates.supervision import RenewalSupervisor
from qmgr.fleet.config_publisher import is_manager, require_manager
from qmgr.fleet.messenger import FleetMessenger
from qmgr.server.runtime import Runtime


class FleetCertificates:
    """The part of the fleet service that renews, enrols and revokes.

    `get_reports` returns each node's last report, and `on_changed` is called when this node's may have changed.
    """

    def __init__(
        self,
        runtime: Runtime,
        messenger: FleetMessenger,
        get_reports: Callable[[], Mapping[str, wire.Report]],
        on_changed: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._broker = runtime.broker
        self._signer = CertificateSigner(runtime)
        self._ledger = ledger = RevocationLedger(runtime)
        self.renewal = CertificateRenewal(runtime, self._signer, ledger, on_changed)
        self.supervisor = RenewalSupervisor(runtime, messenger, self._signer, ledger, get_reports)
        self._enrolment = Enrolment(runtime, self._signer, self.supervisor)
        messenger.register_handler(wire.CERTIFICATES, wire.CertificateUpdate, self.renewal.handle_update)
        runtime.peers.set_join_handler(self._enrolment.serve_connection)

    def apply_config(self) -> None:
        """Follow the active config and TLS files."""
        self._signer.load_issuer()
        self._ledger.adopt_epoch(self._signer.issuer_epoch)
        self.renewal.apply_config()
        if is_manager(self._broker):
            self.supervisor.schedule_replies()
            own_report = self.renewal.build_report()
            if own_report and self.supervisor.is_outdated(self._broker.name, own_report):
                self.renewal.mark_outdated(own_report.serial)

    def get_handlers(self) -> HandlerTable:
        """Return the handlers of the requests in `qmgr.api.certificates`."""
        return {InviteNode: self._handle_invite, RevokeNode: self._handle_revoke, ListCertificates: self._handle_list}

    def get_problems(self) -> Iterator[Problem]:
        """Yield the problems of this node's renewal and, on the manager, of the other nodes'."""
        yield from self.renewal.get_problems()
        yield from self.supervisor.get_problems()

    def get_metrics(self) -> Iterator[MetricFamily]:
        """Yield whether a renewal is failing, for this node and, on the manager, for each other node."""
        is_failing = self.renewal.is_failing()
        yield build_scalar_metric(
            "qmgr_certificate_renewal_failing",
            "Whether the renewal of the node's certificate is failing.",
            None if is_failing is None else int(is_failing),
        )
        if is_manager(self._broker):
            yield build_metric_family(
                "qmgr_peer_certificate_renewal_failing",
                "Whether the renewal of its certificate is refused or overdue.",
                (({"peer": name}, int(flag)) for name, flag in self.supervisor.get_failing_flags().items()),
            )

    def _handle_invite(self, context: HandlerContext, request: InviteNode, call: Call) -> Invitation:
        require_manager(context.network, context.name)
        return self._enrolment.create_invitation(request)

    def _handle_revoke(self, context: HandlerContext, request: RevokeNode, call: Call) -> list[SignedCertificate]:
        require_manager(context.network, context.name)
        name = check_node_name(request.node)
        if name == context.name:
            # Every node would refuse it, so it could no longer send them the CA's list or any other change.
            raise BadRequest(
                f"{name} is the managing node, so it cannot revoke itself. "
                f"Run where the CA is: qmgr tls revoke {quote(name)}"
            )
        if not self._signer.get_records(name):
            context.network.require_node(name)
        cutoff = self._signer.create_cutoff(name)
        self._enrolment.delete_invitation(name)
        self.supervisor.revoke_certificates({name: cutoff})
        return self._signer.list_certificates(name)

    def _handle_list(self, context: HandlerContext, request: ListCertificates, call: Call) -> ManagedCertificates:
        require_manager(context.network, context.name)
        return ManagedCertificates(self._signer.list_certificates(), dict(self._runtime.certificate_store.cutoffs))
