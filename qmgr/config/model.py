"""The network file as typed values, with defaults applied. Times are in seconds and sizes in bytes."""

from pathlib import Path
from typing import ClassVar, Final, Literal

import msgspec

from qmgr.api.address import DEAD, Address, get_outbox_name
from qmgr.api.bridges import FAMILY_LABELS, Family
from qmgr.api.limits import DEFAULT_PRIORITY
from qmgr.config import names
from qmgr.errors import UnknownNode
from qmgr_channels.envelope import MAX_BODY
from qmgr_channels.spec import ChannelSettings, ChannelType

#: Apple's systems refuse a server certificate that is valid for over 825 days, and each is backdated by a day.
MAX_CERTIFICATE_LIFETIME: Final = 823 * 86400.0
DEFAULT_CERTIFICATE_LIFETIME: Final = 820 * 86400.0


class Queue(msgspec.Struct, frozen=True, kw_only=True):
    max_depth: int | None = None
    #: False when the queue is put-inhibited.
    put: bool = True
    #: Lost leases after which a suspected poison message gets the status `error`.
    max_attempts: int = 5
    description: str = ""


class ChannelEntry(msgspec.Struct, frozen=True, kw_only=True):
    """One end of a channel as the network file defines it. Omitted fields are derived."""

    name: str
    type: ChannelType | None = None
    peer: str | None = None
    addresses: tuple[str, ...] = ()
    xmitq: str | None = None
    description: str = ""
    settings: ChannelSettings = ChannelSettings()
    #: The settings that the entry sets explicitly. The others are the defaults.
    explicit_settings: frozenset[str] = frozenset()


class Secret(msgspec.Struct, frozen=True):
    """The source of a setting's value. It is read on the node that uses it."""

    file: str | None = None
    env: str | None = None


class HighAvailability(msgspec.Struct, frozen=True, kw_only=True):
    postgres: Secret
    lease: float = 8.0
    #: The names of the instances that the file lists. Others may run too.
    instances: tuple[str, ...] = ()


class Node(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    #: Where peers dial the node, in the order in which they try.
    addresses: tuple[str, ...] = ()
    listen: str | None = None
    http: str | None = None
    #: Where AMQP clients and the Python client connect.
    client_listen: str | None = None
    data: Path
    tls_dir: Path
    #: Host names and IP addresses for its certificate, besides those of its addresses.
    tls_hosts: tuple[str, ...] = ()
    certificate_lifetime: float = DEFAULT_CERTIFICATE_LIFETIME
    via: str | None = None
    #: The HTTP proxy that the node dials through, as "http://host:port".
    proxy: str | None = None
    proxy_credentials: Secret | None = None
    #: The peers that it dials without the proxy.
    no_proxy: tuple[str, ...] = ()
    max_bytes: int | None = None
    max_active_channels: int = 1000
    max_message_size: int = MAX_BODY
    history: float = 7 * 86400.0
    history_bytes: int = 1 << 30
    #: How long a pushed file may leave the node without contact to its manager before it is rolled back.
    rollback_after: float = 30.0
    #: A Unix group that may connect to the local socket.
    group: str | None = None
    ha: HighAvailability | None = None
    #: Every local queue: those declared, each system's inbox and outbox, and DEAD.
    queues: dict[str, Queue] = {}
    #: Each alias, with the local queue that it finally resolves to.
    aliases: dict[str, Address] = {}
    #: Names reserved for transmission queues. A channel has its queue whether or not it is declared.
    declared_xmitqs: tuple[str, ...] = ()
    channels: dict[str, ChannelEntry] = {}


class System(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    node: str
    #: Empty for the default company.
    company: str = ""
    groups: tuple[str, ...] = ()


class MessageClass(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    company: str = ""
    priority: int = DEFAULT_PRIORITY
    #: In seconds, for the messages that are published without an expiry.
    expiry: float | None = None
    #: Whether a newer message cancels the unsent ones that have its source, ordering key and destination.
    supersede: bool = False


class Route(msgspec.Struct, frozen=True):
    #: A key of `Network.classes`: "order", or "acme/order".
    message_class: str
    #: A system or a group, as is `destination`.
    source: str
    destination: str


class Bridge(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A source, which publishes as `system`, or a destination, which drains its inbox."""

    family: ClassVar[Family]
    direction: ClassVar[Literal["source", "destination"]]
    name: str
    #: A system, or a group: then each member has a bridge of its own.
    system: str

    @property
    def kind(self) -> str:
        """The bridge's kind, as `status` and the log show it, such as "Kafka source"."""
        return f"{FAMILY_LABELS[self.family]} {self.direction}"


class KafkaBridge(Bridge, frozen=True, kw_only=True):
    family = "kafka"
    brokers: tuple[str, ...]
    topic: str
    client_id: str | None = None
    #: A function, as "module:name".
    translator: str | None = None
    #: For librdkafka, by its own names.
    settings: dict[str, str | Secret] = {}


class KafkaSource(KafkaBridge, frozen=True, kw_only=True):
    direction = "source"
    message_class: str
    consumers: int = 1
    auto_offset_reset: Literal["earliest", "latest"] = "earliest"


class KafkaDestination(KafkaBridge, frozen=True, kw_only=True):
    direction = "destination"


class Network(msgspec.Struct, frozen=True, kw_only=True):
    path: Path
    text: str
    #: A short hash of the text, whatever its line endings.
    digest: str
    insecure: bool
    managed_by: str | None
    nodes: dict[str, Node]
    systems: dict[str, System]
    #: The names of each group's systems.
    groups: dict[str, tuple[str, ...]]
    classes: dict[str, MessageClass]
    routes: tuple[Route, ...]
    channel_defaults: ChannelSettings
    bridges: tuple[Bridge, ...]
    #: Where the text came from if not from `path`, as in "push 3 from HQ".
    pushed: str | None = None

    def require_node(self, name: str, *, include_path: bool = False) -> None:
        """Raise `UnknownNode` unless the network has the node `name`."""
        if name not in self.nodes:
            raise UnknownNode(
                names.format_unknown_name("node", name, self.nodes, f" in {self.path}" if include_path else "")
            )

    def get_members(self, endpoint: str, company: str) -> list[System]:
        """Return the systems of `company` that `endpoint`, a system or a group, refers to."""
        systems = (self.systems[name] for name in self.groups.get(endpoint, (endpoint,)))
        return [system for system in systems if system.company == company]

    def get_bridge_systems(self, bridge: Bridge) -> list[System]:
        """Return the systems for each of which `bridge` runs."""
        return [self.systems[name] for name in self.groups.get(bridge.system, (bridge.system,))]

    def get_implicit_queues(self, node: str) -> list[str]:
        """Return the local queues that a node has without declaring them."""
        systems = [system.name for system in self.systems.values() if system.node == node]
        return [DEAD, *systems, *map(get_outbox_name, systems)]


def get_class_key(company: str, name: str) -> str:
    """Return the key in `Network.classes` of the class that a system of `company` calls `name`."""
    return f"{company}/{name}" if company and "/" not in name else name
