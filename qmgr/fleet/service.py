"""Composes the fleet's components in a daemon, and handles the fleet's requests."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec

from qmgr.api.edits import ListPendingEdits, PendingEdits
from qmgr.api.fleet import Fleet, ListNodes, OnNode, PushFile, TraceFleet, decode_remote_reply
from qmgr.api.metrics import MetricFamily
from qmgr.api.operating import GetStatus
from qmgr.api.reports import Problem
from qmgr.api.request import Request
from qmgr.api.search import SearchFleet
from qmgr.api.tokens import CreateToken
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.redaction import hide_reasons
from qmgr.broker.session import DEFERRED, Call, Session
from qmgr.config import Network
from qmgr.config.comparison import compare_files
from qmgr.errors import Forbidden, QmgrError
from qmgr.fleet import wire
from qmgr.fleet.authentication import ManagerAuthentication
from qmgr.fleet.certificates.service import FleetCertificates
from qmgr.fleet.command_executor import CommandExecutor, decode_remote_request
from qmgr.fleet.commands import CommandDispatcher
from qmgr.fleet.config_publisher import ConfigPublisher, require_manager
from qmgr.fleet.config_rollout import ConfigRollout
from qmgr.fleet.config_selector import ConfigSelector
from qmgr.fleet.messenger import FleetMessenger
from qmgr.fleet.node_registry import NodeRegistry
from qmgr.fleet.overview import Overview
from qmgr.fleet.reporter import Reporter
from qmgr.fleet.searching import DistributedSearch
from qmgr.fleet.tracing import DistributedTrace
from qmgr.server.runtime import Runtime
from qmgr.server.service import CommitStep, OriginGuard, Service
from qmgr_channels.timers import Timer


class FleetService(Service):
    """Runs on every node, because a reload can make any node the manager or a managed node."""

    def __init__(self, runtime: Runtime) -> None:
        """Create the fleet's components. If the store has a pushed config, the node starts with it."""
        self._runtime = runtime
        self._broker = broker = runtime.broker
        self._selector = ConfigSelector(runtime, on_changed=lambda: self._reporter.schedule_check())
        authentication = ManagerAuthentication(runtime)
        self._messenger = FleetMessenger(runtime, authentication.create_headers)
        rollout = ConfigRollout(runtime, self._messenger, self._selector, authentication)
        self._certificates = FleetCertificates(
            runtime,
            self._messenger,
            get_reports=lambda: {name: received.report for name, received in self._registry.reports.items()},
            on_changed=lambda: self._reporter.schedule_check(),
        )
        self._reporter: Reporter = Reporter(
            broker,
            self._messenger,
            lambda: self._selector.build_report(rollout.probe),
            self._certificates.renewal.build_report,
            authentication.is_awaiting_signature,
        )
        CommandExecutor(broker, self._messenger, authentication)
        self._messenger.register_message_handler(
            wire.ROUTING,
            wire.RoutingMode,
            authentication.guard_handler(lambda origin, mode: broker.set_keeps_direct_links(mode.keeps_direct_links)),
        )
        self._publisher = ConfigPublisher(broker, self._messenger)
        self._registry: NodeRegistry = NodeRegistry(
            broker, self._messenger, self._publisher, self._certificates.supervisor
        )
        self._overview = Overview(broker, self._registry, self._publisher)
        self._dispatcher = CommandDispatcher(broker, self._messenger)

    def reconfigure(self, network: Network) -> CommitStep:
        return self._apply_config

    def select_network(self, network: Network) -> Network:
        return self._selector.select_network(network)

    def get_handlers(self) -> HandlerTable:
        return {
            GetStatus: lambda context, request, call: self._overview.get_status(),
            ListNodes: self._handle_list_nodes,
            PushFile: self._handle_push,
            ListPendingEdits: self._list_pending_edits,
            OnNode: self._handle_on_node,
            TraceFleet: self._handle_trace,
            SearchFleet: self._handle_search,
            **self._certificates.get_handlers(),
        }

    def get_origin_guards(self) -> Mapping[str, OriginGuard]:
        return self._messenger.origin_guards

    def get_problems(self) -> Iterator[Problem]:
        yield from self._selector.get_problems()
        yield from self._certificates.get_problems()
        yield from self._overview.get_problems()

    def get_metrics(self) -> list[MetricFamily]:
        return [*self._overview.get_metrics(), *self._certificates.get_metrics()]

    def _apply_config(self) -> None:
        self._messenger.schedule_sweep()
        self._reporter.schedule_check()
        self._publisher.push_changed_routes()
        self._registry.apply_config()
        self._certificates.apply_config()

    def _handle_list_nodes(self, context: HandlerContext, request: ListNodes, call: Call) -> Fleet:
        require_manager(context.network, context.name)
        return self._overview.build_fleet(request.behind)

    def _handle_push(self, context: HandlerContext, request: PushFile, call: Call) -> Fleet:
        require_manager(self._runtime.read_network(), context.name)
        with self._publisher.suppress_automatic_push():
            self._runtime.reload_config()
        self._publisher.push_config(call.session.principal)
        return self._overview.build_fleet()

    def _handle_on_node(self, context: HandlerContext, request: OnNode, call: Call) -> object:
        remote_request = decode_remote_request(self._broker, request.name, request.request)
        session = call.session
        session.require_body_access(remote_request)
        if session.token and isinstance(remote_request, CreateToken):
            raise Forbidden(f"The token {session.token.name} cannot create tokens. Use the node's local socket.")
        if request.node == context.name:

            def send_reply(result: object) -> None:
                call.send_reply(result if isinstance(result, QmgrError) else msgspec.msgpack.encode(result))

            Timer(
                context.timers,
                lambda: self._broker.handle_request(
                    remote_request, Call(Session(session.principal, session.interface, token=session.token), send_reply)
                ),
            ).schedule_after(0)
            return DEFERRED
        require_manager(context.network, context.name)
        forward_request = partial(self._forward_request, request, remote_request, call)
        if remote_request.access == "operate" and remote_request.is_audited:
            return context.audit.run_request(remote_request, call, forward_request, on=request.node)
        return forward_request()

    def _forward_request(self, request: OnNode, remote_request: Request[Any], call: Call) -> object:
        session = call.session

        def send_reply(result: bytes | QmgrError) -> None:
            call.send_reply(_hide_remote_reasons(remote_request, result) if session.hides_bodies else result)

        pending_command = self._dispatcher.send_request(
            request.node, remote_request, session.principal, request.timeout, send_reply, session.interface
        )
        call.set_cancel_callback(
            lambda: self._dispatcher.complete_command(pending_command, QmgrError("The client cancelled the request."))
        )
        return DEFERRED

    def _list_pending_edits(self, context: HandlerContext, request: ListPendingEdits, call: Call) -> PendingEdits:
        saved_network, latest_push = self._runtime.read_network(), self._publisher.latest_push
        unapplied_edits = compare_files(context.network.text, saved_network.text)
        if context.network.managed_by != context.name:
            return PendingEdits(saved_network.digest, unapplied_edits, unpushed=[], push=None)
        unpushed_edits = compare_files(self._publisher.get_fleet_text(), saved_network.text)
        push_number = latest_push.push.number if latest_push else None
        return PendingEdits(saved_network.digest, unapplied_edits, unpushed_edits, push_number)

    def _handle_search(self, context: HandlerContext, request: SearchFleet, call: Call) -> object:
        DistributedSearch(self._broker, self._dispatcher, request, call)
        return DEFERRED

    def _handle_trace(self, context: HandlerContext, request: TraceFleet, call: Call) -> object:
        DistributedTrace(self._broker, self._dispatcher, request, call)
        return DEFERRED


def _hide_remote_reasons(request: Request[Any], result: bytes | QmgrError) -> bytes | QmgrError:
    """Apply `hide_reasons` to the encoded reply to `request`. The node that ran it does not know the token."""
    if isinstance(result, QmgrError):
        return result
    try:
        reply = decode_remote_reply(request, result)
    except QmgrError as error:
        return error
    hide_reasons(reply)
    return msgspec.msgpack.encode(reply)
