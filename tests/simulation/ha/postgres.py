"""A simulated PostgreSQL server, the links to it, and the sessions on them."""

from functools import partial
from itertools import count

from qmgr.ha.rows import DatabaseUnavailable
from tests.simulation.ha.statements import Statements, Tables
from tests.simulation.ha.threads import Condition, Lock, Process

CONNECT_TIMEOUT = 2.0


class Server:
    """The primary. `on_lease_taken` receives the instance and token of each new lease."""

    def __init__(self, scheduler, on_lease_taken=lambda instance, token: None):
        self._scheduler = scheduler
        self._on_lease_taken = on_lease_taken
        self._numbers = count(1)
        self.timeline = "timeline0"
        self.tables = Tables(self.timeline, scheduler.now)
        self.started_at = self.promoted_at = scheduler.now
        self.is_running = True
        self.session_pids = set()

    def open_session(self):
        """Return the pid of a new session."""
        self.session_pids.add(pid := next(self._numbers))
        return pid

    def run_statement(self, pid, instance, lease_seconds, name, *arguments):
        """Return the result of the method `name` of `Statements`."""
        previous_token = self.tables.lease_token
        result = getattr(Statements(self, pid, instance, lease_seconds, self._scheduler.now), name)(*arguments)
        if self.tables.lease_token not in (None, previous_token):
            self._on_lease_taken(instance, self.tables.lease_token)
        return result

    def stop(self):
        self.is_running = False
        self.session_pids.clear()

    def start(self):
        """Start the server, unless it is running."""
        if not self.is_running:
            self.is_running, self.started_at = True, self._scheduler.now

    def promote_replica(self, tables: Tables):
        """Replace the server with a replica that has `tables`, and that has been running since the beginning."""
        self.session_pids.clear()
        self.tables, self.timeline = tables, f"timeline{next(self._numbers)}"
        self.is_running, self.started_at, self.promoted_at = True, 0.0, self._scheduler.now
        self._scheduler.log_event("PostgreSQL is on", self.timeline, "at commit", tables.head.number)


class Link:
    """The network between one machine and the server. What is sent in a blocked direction arrives after `unblock`."""

    def __init__(self, scheduler, latency):
        self._scheduler = scheduler
        self._latency = latency
        #: By blocked direction, "request" or "reply": the deliveries that wait.
        self._held_deliveries = {}

    @property
    def is_blocked(self):
        return bool(self._held_deliveries)

    def block(self, direction):
        self._held_deliveries.setdefault(direction, [])

    def unblock(self):
        held_deliveries, self._held_deliveries = self._held_deliveries, {}
        for direction, deliveries in held_deliveries.items():
            for deliver in deliveries:
                # TCP retransmits with a backoff, so a new connection may overtake an old one.
                self._scheduler.call_later(self._scheduler.random.expovariate(5), self.send, direction, deliver)

    def send(self, direction, deliver):
        """Call `deliver()` when a packet that is sent now arrives."""
        self._scheduler.call_later(
            self._scheduler.random.uniform(0.1, 1) * self._latency, self._deliver_packet, direction, deliver
        )

    def _deliver_packet(self, direction, deliver):
        if direction in self._held_deliveries:
            self._held_deliveries[direction].append(deliver)
        else:
            deliver()


class SimulatedDatabase:
    """A substitute for `NodeDatabase`, which blocks a thread of `process`.

    As with a real session, a statement that has failed may have committed, and one that has timed out may still commit.
    """

    def __init__(self, server: Server, link: Link, process: Process, node, instance, lease_seconds):
        self.node = node
        self.instance = instance
        self.lease_seconds = lease_seconds
        self._server = server
        self._link = link
        self._lock = Lock(process)
        self._reply_arrived = Condition(process)
        self._pid = None
        self._is_statement_in_flight = False

    def __getattr__(self, name):
        getattr(Statements, name)
        return partial(self._execute, name)

    def close(self):
        """Disconnect. The server ends the session after any statement that it has yet to receive."""
        pid, self._pid = self._pid, None
        if pid and not self._is_statement_in_flight:
            self._link.send("request", partial(self._server.session_pids.discard, pid))
        self._is_statement_in_flight = False

    def abandon(self):
        """Forget the session, of which the server is not told."""
        self._pid = None

    def _execute(self, name, *arguments):
        with self._lock:
            try:
                self._pid = self._pid or self._exchange(self._accept_connection, CONNECT_TIMEOUT)
                self._is_statement_in_flight = True
                return self._exchange(partial(self._run_statement, self._pid, name, arguments), self.lease_seconds)
            except DatabaseUnavailable:
                self.close()
                raise

    def _exchange(self, handle_request, timeout):
        """Call `handle_request` on the server, and return its result or raise its error."""
        replies = []

        def receive_reply(reply):
            replies.append(reply)
            self._reply_arrived.notify_all()

        self._link.send("request", lambda: self._link.send("reply", partial(receive_reply, handle_request())))
        if not self._reply_arrived.wait_until(lambda: replies, timeout):
            raise DatabaseUnavailable(f"no response for {timeout:g}s")
        if isinstance(replies[0], DatabaseUnavailable):
            raise replies[0]
        return replies[0]

    def _accept_connection(self):
        return self._server.open_session() if self._server.is_running else DatabaseUnavailable("connection refused")

    def _run_statement(self, pid, name, arguments):
        server, result = self._server, DatabaseUnavailable("the server closed the connection")
        if pid in server.session_pids:
            result = server.run_statement(pid, self.instance, self.lease_seconds, name, *arguments)
        if pid == self._pid:
            self._is_statement_in_flight = False
        else:
            server.session_pids.discard(pid)
        return result
