"""What a process needs to reach its node's rows in the database."""

from pathlib import Path
from typing import Self

import msgspec

from qmgr.config import Network, names
from qmgr.config.ha import get_instance_name
from qmgr.config.secrets import resolve_secret
from qmgr.errors import ConfigError
from qmgr.ha.database import NodeDatabase


class InstanceSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The `ha` settings of one instance, with the secret resolved. They do not change while it runs."""

    connection_string: str
    node: str
    instance: str
    lease_seconds: float
    listed_instances: tuple[str, ...]
    data: str

    def __repr__(self) -> str:
        return f"<InstanceSettings {self.instance} of {self.node}>"

    @classmethod
    def from_network(cls, network: Network, name: str) -> Self:
        """Return the settings of this process's instance of the node `name`. Raises `ConfigError`."""
        node = network.nodes[name]
        assert node.ha
        try:
            connection_string = resolve_secret("ha.postgres", node.ha.postgres, network.path.parent)
        except ConfigError as error:
            raise ConfigError(f"{name} cannot start: {error}.") from None
        return cls(
            connection_string=connection_string,
            node=name,
            instance=names.check_name(get_instance_name()),
            lease_seconds=node.ha.lease,
            listed_instances=node.ha.instances,
            data=str(node.data),
        )

    @property
    def data_directory(self) -> Path:
        """The instance's data directory."""
        return Path(self.data)

    def create_database(self) -> NodeDatabase:
        """Return a new session with the database. The caller closes it."""
        return NodeDatabase(self.connection_string, self.node, self.instance, self.lease_seconds)
