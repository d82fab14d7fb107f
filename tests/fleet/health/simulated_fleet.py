"""A managed fleet of in-process brokers, with real channels and reports, on the simulator's clock and network."""

import shutil
from random import Random
from types import SimpleNamespace

from qmgr import config
from qmgr.api.operating import StartChannels, StopChannels
from qmgr.broker.session import Call, Session
from qmgr.client.operations import Operations
from qmgr.errors import QmgrError
from qmgr.fleet import wire
from qmgr.fleet.config_publisher import ConfigPublisher
from qmgr.fleet.messenger import FleetMessenger
from qmgr.fleet.node_registry import NodeRegistry
from qmgr.fleet.overview import Overview
from qmgr.fleet.reporter import Reporter
from tests.simulation.machine import Machine
from tests.simulation.network import SimulatedNetwork
from tests.simulation.scheduler import Scheduler
from tests.simulation.simulation import create_temporary_directory

#: SHOP1 and SHOP3 dial both of their channels. SHOP2 and REGION have an address, so each sending end dials.
NETWORK_FILE = """insecure = true
managed_by = "HQ"
[defaults.channel]
retry_max = "10s"
disconnect_after = "2m"
[nodes.HQ]
address = "<HQ>"
[nodes.SHOP1]
[nodes.SHOP2]
address = "<SHOP2>"
[nodes.REGION]
address = "<REGION>"
[nodes.SHOP3]
via = "REGION"
""" + "".join(
    f"[nodes.{name}.queues]\nINBOX = {{}}\nSMALL = {{ max_depth = 2 }}\n"
    for name in ("HQ", "SHOP1", "SHOP2", "REGION", "SHOP3")
)


class _Suspension:
    """Awaiting it passes `register` a function that resumes the task with a result."""

    def __init__(self, register):
        self.register = register

    def __await__(self):
        return (yield self)


class _Client(Operations):
    max_message_size = 1 << 20

    def __init__(self, machine, session):
        self._machine, self._broker, self._session = machine, machine.broker, session

    async def send_request(self, prepared):
        def send_request(resume):
            call = Call(self._session, lambda reply: self._broker.call_after_commit(lambda: resume(reply)))
            self._machine.submit_input(self._broker.handle_request, prepared.request, call)

        reply = await _Suspension(send_request)
        if isinstance(reply, QmgrError):
            raise reply
        return reply


class FleetMachine(Machine):
    """A machine whose broker also sends or receives reports. It runs the messenger's tasks in place of trio."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        #: The states of the node's bridges.
        self.parts = []
        self._tasks = []

    def start_task(self, coroutine, on_result=None):
        broker = self.broker
        self._tasks.append(coroutine)

        def run_step(value):
            if self.broker is broker:
                try:
                    suspension = coroutine.send(value)
                except StopIteration as stop:
                    if on_result:
                        on_result(stop.value)
                    return
                suspension.register(lambda result: self._scheduler.call_later(0, self._resume_task, run_step, result))

        self.submit_input(run_step, None)

    def kill(self, *, silently=False):
        super().kill(silently=silently)
        while self._tasks:
            self._tasks.pop().close()

    def _resume_task(self, run_step, result):
        if self.broker:
            self.submit_input(run_step, result)

    def _attach_broker(self, broker):
        async def call_when_ready(function):
            return function()

        self.broker = broker
        broker.context.host.get_states = lambda: self.parts
        messenger = FleetMessenger(
            SimpleNamespace(
                broker=broker,
                driver=SimpleNamespace(
                    create_client=lambda session: _Client(self, session), call_when_ready=call_when_ready
                ),
                nursery=SimpleNamespace(start_soon=lambda function, *arguments: self.start_task(function(*arguments))),
            )
        )
        self.submit_input(broker.apply_config, self.config)
        publisher = ConfigPublisher(broker, messenger)
        # The network is insecure, so there is no certificate to renew.
        renewal_supervisor = SimpleNamespace(handle_report=lambda origin, report: None)
        registry = NodeRegistry(broker, messenger, publisher, renewal_supervisor)
        self.overview = Overview(broker, registry, publisher)
        self.reporter = Reporter(
            broker, messenger, lambda: wire.ConfigReport(self.config.digest, wire.Lineage()), lambda: None
        )
        broker.register_origin_guards(messenger.origin_guards)
        for start in registry.apply_config, messenger.schedule_sweep, self.reporter.schedule_check:
            self.submit_input(start)


class SimulatedFleet:
    """A context manager that starts every node of `text`. A test acts through it as operators and programs do."""

    def __init__(self, seed=0, text=NETWORK_FILE):
        self.scheduler = Scheduler(seed)
        self.random = Random(seed)
        self.network = SimulatedNetwork(self.scheduler, latency=0.01, rate=1e7)
        self.root = create_temporary_directory()
        self.checker = SimpleNamespace(check_duplicates=lambda machine: None)
        text = text.replace('"<', '"').replace('>"', '.invalid:1414"')
        self.config = config.parse_network(text, self.root / "qmgr.toml")
        self.machines = {name: FleetMachine(self, name, name) for name in self.config.nodes}

    def __enter__(self):
        for name, machine in self.machines.items():
            for address in self.config.nodes[name].addresses:
                self.network.listeners[address] = [machine]
            machine.boot()
        self.run_for(15)
        return self

    def __exit__(self, *error):
        for machine in self.machines.values():
            machine.kill()
        shutil.rmtree(self.root)

    def run_for(self, seconds):
        self.scheduler.run_for(seconds)
        self.scheduler.trace.clear()

    def call(self, node, method, *arguments, **options):
        """Return the result of the client's `method` on `node`."""
        machine, results = self.machines[node], []
        client = _Client(machine, Session("an operator"))
        machine.start_task(getattr(client, method)(*arguments, **options), results.append)
        while not results:
            self.scheduler.run_for(0.01)
        return results[0]

    def stop_channel(self, node, channel, *, force=False):
        self.call(node, "call", StopChannels(channel, force))

    def start_channel(self, node, channel):
        self.call(node, "call", StartChannels(channel))

    def get_rows(self):
        return {row.name: row for row in self.machines["HQ"].overview.build_fleet().nodes}

    def get_health(self, name):
        return self.get_rows()[name].health
