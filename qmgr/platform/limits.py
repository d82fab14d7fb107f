"""The resource limits of this process, as `ulimit` shows them."""

import resource


def get_address_space_limit() -> int | None:
    """Return `ulimit -v` in bytes, or None if there is no limit."""
    return _get_soft_limit(resource.RLIMIT_AS)


def get_file_size_limit() -> int | None:
    """Return `ulimit -f` in bytes, or None if there is no limit."""
    return _get_soft_limit(resource.RLIMIT_FSIZE)


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard limit."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _get_soft_limit(resource_id: int) -> int | None:
    limit = resource.getrlimit(resource_id)[0]
    return None if limit == resource.RLIM_INFINITY else limit
