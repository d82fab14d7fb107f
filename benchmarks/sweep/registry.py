"""The list of all sweep cases, in execution order."""

from benchmarks.sweep.cases import (
    admin,
    async_client,
    channels,
    cli,
    client,
    console,
    daemon,
    files,
    handlers,
    http,
    kafka,
    maintenance,
    mqsc,
    search,
    sql,
)

# Kafka is last, because its broker runs until the end.
_INTERFACES = (
    client,
    async_client,
    channels,
    admin,
    cli,
    http,
    handlers,
    mqsc,
    maintenance,
    daemon,
    console,
    search,
    files,
    sql,
    kafka,
)

CASES = [case for interface in _INTERFACES for case in interface.CASES]
