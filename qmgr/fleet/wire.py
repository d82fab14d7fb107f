"""The wire format of fleet messages. Unknown fields are ignored, so add only fields that have defaults."""

from datetime import datetime
from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.api.address import RESERVED_PREFIX
from qmgr.api.fleet import FileState
from qmgr.api.reports import Problem
from qmgr.api.request import Seconds
from qmgr_channels.envelope import Name, Natural

PUSHES: Final = RESERVED_PREFIX + "CONFIG"
ECHOES: Final = RESERVED_PREFIX + "ECHOES"
COMMANDS: Final = RESERVED_PREFIX + "COMMANDS"
REPLIES: Final = RESERVED_PREFIX + "ANSWERS"
REPORTS: Final = RESERVED_PREFIX + "REPORTS"
#: Release 0.1.0 has no such queue, so it is used only in reply to a `CertificateReport`.
CERTIFICATES: Final = RESERVED_PREFIX + "CERTIFICATES"
#: Release 0.1.0 has no such queue either.
ROUTING: Final = RESERVED_PREFIX + "ROUTING"
FROM_MANAGER: Final = frozenset({PUSHES, ECHOES, COMMANDS, CERTIFICATES, ROUTING})
#: The manager signs its messages to these queues. A `CertificateUpdate` has signatures of its own.
SIGNED: Final = FROM_MANAGER - {CERTIFICATES}
#: On these queues, one message and its signature are valid for every node.
BROADCAST: Final = frozenset({PUSHES, ROUTING})
#: On these queues, a message supersedes the earlier ones from the same origin.
LATEST_ONLY: Final = frozenset({PUSHES, ECHOES, REPORTS, CERTIFICATES, ROUTING})
QUEUES: Final = FROM_MANAGER | {REPLIES, REPORTS}

MAX_LINEAGE_RUNS: Final = 200
MAX_FACTS: Final = 2000
MAX_FACT_AGE: Final = 1e9
MAX_FACT_TEXT: Final = 300
MAX_RETURNED_NOTICES: Final = 8
MAX_ERROR_LENGTH: Final = 1000
Pem = Annotated[bytes, Meta(max_length=1 << 16)]
KeyBytes = Annotated[bytes, Meta(max_length=256)]
#: By node, the enrolment time up to which its certificates are revoked. See `qmgr.tls.serials`.
Cutoffs = dict[Name, Annotated[int, Meta(ge=0, le=1 << 62)]]
BoundedCount = Annotated[int, Meta(ge=0, le=1 << 40)]


class Lineage(msgspec.Struct, frozen=True):
    """A set of pushes: the highest push number for each run of the manager's daemon, oldest run first.

    It orders pushes without a clock. A restored or reinstalled manager is in a new run, so its pushes are new to every
    node, while a push that it resends from its backup is in the lineage of every later push.
    """

    runs: dict[int, int] = {}

    def includes_push(self, push: "Push") -> bool:
        """Return whether `push` is in the set."""
        return push.number <= self.runs.get(push.run, 0)

    def with_push(self, push: "Push") -> "Lineage":
        """Return the union of this set, `push` and its predecessors, limited to the last `MAX_LINEAGE_RUNS` runs."""
        runs = dict(self.runs)
        for run, number in (*push.earlier.runs.items(), (push.run, push.number)):
            runs[run] = max(number, runs.pop(run, 0))
        return Lineage(dict(list(runs.items())[-MAX_LINEAGE_RUNS:]))


class Push(msgspec.Struct, frozen=True):
    """The manager's config `text` and revocation list. `earlier` has the pushes that this one supersedes."""

    run: int
    number: int
    earlier: Lineage
    text: str
    who: str
    revocations: bytes = b""
    #: As `AuditRecord.who`: whose action caused the push. `who` may name only the cause. Empty from a 0.1.0 node.
    author: str = ""


class Echo(msgspec.Struct):
    """The manager's reply to a report that has a probe."""

    probe: int


class RoutingMode(msgspec.Struct):
    """The manager's correction of a node's `Report.keeps_direct_links`."""

    keeps_direct_links: bool


class ConfigReport(msgspec.Struct, frozen=True):
    """A node's active config, and the pushes that it has received."""

    digest: str
    seen: Lineage
    #: The outcome of the latest push that was not already in `seen`.
    state: FileState | None = None
    reason: str = ""
    #: The number of the active push.
    push: BoundedCount | None = None
    #: Nonzero while the node awaits an `Echo` with this value.
    probe: int = 0
    #: Why the node could not verify the last push. The manager then signs and sends its latest push again.
    signature_error: Annotated[str, Meta(max_length=MAX_ERROR_LENGTH)] = ""


class BacklogReport(msgspec.Struct, frozen=True):
    """The messages that are queued on a node for one destination node."""

    count: BoundedCount
    oldest_age: Seconds


class FactReport(msgspec.Struct, frozen=True):
    """A `HealthFact` about the link to a neighbour, or about a bridge. The manager writes its text and its advice."""

    code: Name
    #: The neighbour or, for a bridge, the reporting node.
    peer: Name
    node: Name
    subject: Annotated[str, Meta(max_length=MAX_FACT_TEXT)]
    age: Annotated[float, Meta(ge=0, le=MAX_FACT_AGE)]
    reason: Annotated[str, Meta(max_length=MAX_FACT_TEXT)]


class RevocationNotice(msgspec.Struct, frozen=True):
    """The manager's encoded `Cutoffs`, with its issuer's certificate and signature."""

    cutoffs: bytes
    issuer: Pem
    signature: KeyBytes


class RenewalRequest(msgspec.Struct, frozen=True):
    """Asks for a certificate for `public_key`, which is signed with the key of the node's current `chain`."""

    public_key: KeyBytes
    chain: Pem
    signature: KeyBytes
    #: It changes the report, so that each attempt is sent.
    attempt: int = 0


class CertificateReport(msgspec.Struct, frozen=True, kw_only=True):
    """The certificate that a node uses. Serials are hexadecimal, and `issuer_serial` is "0" if the CA signed it."""

    serial: Name
    issuer_serial: Name
    server_names: list[str]
    #: In Unix seconds.
    renew_at: float
    revocations_digest: Name
    request: RenewalRequest | None = None
    #: Earlier notices with revocations that the manager's latest one lacks.
    notices: Annotated[list[RevocationNotice], Meta(max_length=MAX_RETURNED_NOTICES)] = []


class CertificateUpdate(msgspec.Struct):
    """The manager's reply to a `CertificateReport`."""

    #: That of the request to which `chain` or `error` replies.
    public_key: KeyBytes = b""
    chain: Pem = b""
    error: Annotated[str, Meta(max_length=MAX_ERROR_LENGTH)] = ""
    #: Asks the node to renew the certificate with this serial now.
    outdated_serial: str = ""
    notice: RevocationNotice | None = None


class Report(msgspec.Struct, kw_only=True):
    """A managed node's status. The bounds on its fields keep one invalid report from corrupting the fleet's totals."""

    run: int
    version: Name
    file: ConfigReport
    #: By destination node.
    waiting: dict[Name, BacklogReport]
    gaps: dict[Name, BoundedCount]
    #: The peers to which the node is connected, except its next hop to the manager.
    connected: list[Name]
    failed: BoundedCount
    dead: BoundedCount
    free_bytes: Natural
    certificate_expires: Annotated[datetime, Meta(tz=True)] | None
    problems: Annotated[list[Problem], Meta(max_length=100)]
    #: The age of the oldest message in the node's local queues.
    local_oldest_age: Seconds = 0.0
    #: It omits the link to the next hop to the manager, which that hop reports. None from release 0.1.0.
    facts: Annotated[list[FactReport], Meta(max_length=MAX_FACTS)] | None = None
    #: None from release 0.1.0, and from a node whose certificate is not from qmgr's CA.
    certificate: CertificateReport | None = None
    #: See `qmgr.store.routing_mode`. None from release 0.1.0.
    keeps_direct_links: bool | None = None
    #: Asks for any signed message, after which the node rejects unsigned ones.
    is_awaiting_signature: bool = False


class ClockReading(msgspec.Struct, frozen=True):
    """A reading of one node's clocks. The wall clock detects time during which the machine was suspended."""

    run: int
    monotonic: float
    wall: float


class Command(msgspec.Struct):
    """An encoded request that the manager sends to a node for execution."""

    number: int
    who: str
    #: The request's type name. If it is empty, the command only queries the node's clocks.
    name: str
    request: bytes
    timeout: float
    #: In the receiving node's clocks. It is required for a request that changes state, and by a node behind a hop.
    deadline: ClockReading | None = None
    #: `AuditRecord.interface`.
    interface: Name = "unknown"


class CommandReply(msgspec.Struct):
    """The result of the command `number`, with the node's clock reading."""

    number: int
    at: ClockReading
    result: bytes = b""
    #: An error's code and text.
    error: tuple[str, str] | None = None
    #: Set with `error` if a request that only reads should be signed and sent again, with a deadline.
    needs_deadline: bool = False
