"""Resets objects in the child process after a fork."""

import os
from typing import Final, Protocol
from weakref import WeakKeyDictionary


class ForkAware(Protocol):
    """An object with state, such as sockets and locks, that a child process must not share with its parent."""

    def reset_after_fork(self) -> None:
        """Replace that state. It is called in the child, before `fork` returns."""


#: A weak set that keeps insertion order.
_REGISTERED_INSTANCES: Final[WeakKeyDictionary[ForkAware, None]] = WeakKeyDictionary()


def register_for_fork(instance: ForkAware) -> None:
    """Reset `instance` after every fork, after the objects that were registered earlier. The reference is weak."""
    _REGISTERED_INSTANCES[instance] = None


def _reset_registered_instances() -> None:
    for instance in list(_REGISTERED_INSTANCES):
        instance.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_registered_instances)
