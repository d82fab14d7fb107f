"""The stored state of the configs that were pushed to a managed node."""

import msgspec

from qmgr.api.fleet import FileState
from qmgr.fleet.wire import Lineage


class ConfigVersion(msgspec.Struct, frozen=True):
    """One version of the network file."""

    text: str
    digest: str
    #: A description for messages, such as "push 3 from HQ".
    origin: str
    #: The push number, or None for the local file as it was before a push.
    number: int | None = None


class ConfigState(msgspec.Struct):
    """The pushes that a node has received, and the config versions that it can activate."""

    seen: Lineage = Lineage()
    #: The outcome of the latest push that was not already in `seen`.
    state: FileState | None = None
    reason: str = ""
    #: The digest of the local file when a push last took effect. An edit of that file overrides the push.
    local: str = ""
    #: The last config with which the node reached its manager.
    proven: ConfigVersion | None = None
    #: A push that changes the route to the manager, while it is on trial or awaits a retry.
    candidate: ConfigVersion | None = None
    #: The number of trials that failed although the manager was reachable immediately before and after.
    failure_count: int = msgspec.field(default=0, name="strikes")

    @property
    def active_version(self) -> ConfigVersion | None:
        """The version that is active, unless an edit of the local file overrides it."""
        return self.candidate if self.state is FileState.TRIAL else self.proven
