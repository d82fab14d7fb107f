"""Builds the status, problems and metrics of a highly available node from its rows."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from shlex import quote
from typing import Final

from qmgr.api.ha import HaStatus, InstanceInfo, Role
from qmgr.api.metrics import MetricFamily, build_metric_family, build_scalar_metric
from qmgr.api.reports import Problem
from qmgr.config.units import format_duration
from qmgr.ha.database import NodeDatabase
from qmgr.ha.rows import Activity, DatabaseUnavailable, InstanceRow, NodeRow

#: A standby that lags by more than this many seconds is a problem, since it would delay a failover.
MAX_LAG: Final = 10.0
PROBLEM_SUBJECT: Final = "high availability"


def read_status(database: NodeDatabase, role: Role) -> HaStatus:
    """Return the status as the instance of `database` sees it. `role` is that instance's own."""
    try:
        return build_status(database, role, database.read_node(), database.list_instances())
    except DatabaseUnavailable as error:
        return HaStatus(database.node, database.instance, role, str(error), [], None)


def build_status(database: NodeDatabase, role: Role, node: NodeRow | None, rows: list[InstanceRow]) -> HaStatus:
    """Return the status that the rows show."""
    instances = [_describe_instance(node, row) for row in rows] if node else []
    return HaStatus(database.node, database.instance, role, None, instances, node.log_bytes if node else None)


def _describe_instance(node: NodeRow, row: InstanceRow) -> InstanceInfo:
    report, last_seen = row.report, datetime.now(UTC) - timedelta(seconds=row.age_seconds)
    info = InstanceInfo(report.name, "standby", row.lag_seconds, False, report.reason, report.version, last_seen)
    if report.name == node.holder and not node.is_lease_free:
        is_serving = report.activity is Activity.ACTIVE and report.position and report.position.run == node.head.run
        info.role, info.lag = "active", 0.0
        info.reason = "" if is_serving else "It is starting."
    elif not row.is_alive or report.activity is Activity.ACTIVE:
        info.role, info.lag = "missing", None
        cause = "It was stopped" if report.activity is Activity.STOPPED else "It last reached PostgreSQL"
        info.reason = f"{cause} {format_duration(row.age_seconds)} ago."
    else:
        info.ready = report.activity is Activity.FOLLOWING
    return info


def iter_problems(status: HaStatus) -> Iterator[Problem]:
    """Yield what endangers the next failover."""
    if status.database_error:
        yield Problem(PROBLEM_SUBJECT, f"PostgreSQL is unavailable: {status.database_error}.")
    for info in status.instances:
        if info.role == "missing":
            remedy = f"Start it, or if it is retired, run: qmgr ha forget {quote(info.name)}"
            yield Problem(PROBLEM_SUBJECT, f"The instance {info.name} is missing. {info.reason} {remedy}")
        elif info.role == "standby" and not info.ready:
            yield Problem(PROBLEM_SUBJECT, f"The standby {info.name} cannot take over yet. {info.reason}")
        elif info.lag and info.lag > MAX_LAG:
            text = f"The standby {info.name} lags by {format_duration(info.lag)}. Check its disk and its CPU."
            yield Problem(PROBLEM_SUBJECT, text)
    if len(status.instances) == 1:
        yield Problem(PROBLEM_SUBJECT, f"{status.node} has no standby. Run a second instance, with another name.")


def iter_metrics(status: HaStatus) -> Iterator[MetricFamily]:
    """Yield the metrics that an instance serves in either role."""
    is_known = status.database_error is None
    yield build_scalar_metric(
        "qmgr_ha_active", "1 on the active instance, 0 on a standby.", int(status.role == "active")
    )
    yield build_scalar_metric("qmgr_ha_database_up", "Whether this instance reaches PostgreSQL.", int(is_known))
    ready_count = sum(info.ready for info in status.instances) if is_known else None
    yield build_scalar_metric("qmgr_ha_ready_standbys", "Standbys that can take over.", ready_count)
    missing_count = sum(info.role == "missing" for info in status.instances) if is_known else None
    yield build_scalar_metric("qmgr_ha_missing_instances", "Instances that have stopped reporting.", missing_count)
    yield build_metric_family(
        "qmgr_ha_lag_seconds",
        "The age of the oldest commit that a standby lacks.",
        [({"standby": info.name}, info.lag) for info in status.instances if info.role == "standby"],
    )
    yield build_scalar_metric("qmgr_ha_log_bytes", "The size of the log that follows the snapshot.", status.log_bytes)
