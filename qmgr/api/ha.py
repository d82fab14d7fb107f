"""The requests about the instances of a highly available node. An instance serves them in either role."""

from datetime import datetime
from typing import Literal

import msgspec

from qmgr.api.request import Request
from qmgr_channels.envelope import Name

Role = Literal["active", "standby", "missing"]


class InstanceInfo(msgspec.Struct):
    """One instance of the node."""

    name: str
    role: Role
    #: The age in seconds of the oldest commit that it lacks. None if it is missing or has no store.
    lag: float | None
    #: Whether it is a standby that follows the log, and so can take over.
    ready: bool
    #: Why it is missing or not ready, or what it waits for.
    reason: str
    version: str
    last_seen: datetime


class HaStatus(msgspec.Struct):
    """The instances of a node, as the instance `instance` sees them."""

    node: str
    instance: str
    role: Role
    #: Why PostgreSQL cannot be used, or None. `instances` is then empty, since their roles are unknown.
    database_error: str | None
    instances: list[InstanceInfo]
    #: The size of the log that follows the snapshot.
    log_bytes: int | None


class GetHaStatus(Request[HaStatus]):
    """Returns the role and lag of each instance."""

    access = "read"


class SwitchOver(Request[HaStatus]):
    """Makes the standby `to`, or else the one with the least lag, active. It replies once that instance is."""

    resend = False
    to: Name | None = None


class InitializeNode(Request[HaStatus]):
    """Creates the first, empty store of a new node. It replies once the instance is active."""

    resend = False


class ForgetInstance(Request[HaStatus]):
    """Removes the missing instance `name`, so that it is no longer reported or waited for."""

    resend = False
    name: Name
