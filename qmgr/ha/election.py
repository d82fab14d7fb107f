"""Decides, without I/O, whether a standby may take a free lease.

The log normally has every confirmed commit, so any standby that has applied it may take over at once. It may lack some
after the database has failed over or was restored, and after the node has run without `ha`. The instances then hold a
*survey*: each waits a bounded time for the reports of the others, and the one with the most commits takes over.
"""

from typing import Final, NamedTuple

from qmgr.ha.rows import Activity, InstanceReport, InstanceRow, NodeRow
from qmgr.store.replica import StoreHistory

#: The maximum seconds for which a survey waits for an instance.
SURVEY_TIMEOUT: Final = 10.0
#: If no instance has been active for this many seconds, one of them may have run without `ha`.
MAX_IDLE_SECONDS: Final = 15.0
#: An instance whose last report preceded the last renewal by more than this many seconds has no later commits.
MAX_REPORT_AGE: Final = 60.0


class Decision(NamedTuple):
    """The result of `decide_takeover`."""

    #: Why the instance must wait, or None if it may take the lease.
    wait_reason: str | None
    #: See `Lease.loss_cause`.
    loss_cause: str | None = None


def decide_takeover(
    node: NodeRow,
    own_report: InstanceReport,
    history: StoreHistory,
    instances: list[InstanceRow],
    waited_seconds: float,
) -> Decision:
    """Decide for the instance of `own_report`, whose store has `history`, which contains the whole log.

    The lease has been free for `waited_seconds`.
    """
    others = [instance for instance in instances if instance.report.name != own_report.name]
    if node.successor not in (None, own_report.name):
        return Decision(f"A switchover to {node.successor} is in progress.")
    for instance in others:
        report = instance.report
        if instance.is_alive and report.activity is Activity.AHEAD and _get_rank(report) > _get_rank(own_report):
            return Decision(f"{report.name} has commits that PostgreSQL lacks, and is restoring them.")
    has_timeline_changed = node.timeline != node.verified_timeline
    if not (has_timeline_changed or own_report.activity is Activity.AHEAD or node.idle_seconds > MAX_IDLE_SECONDS):
        return Decision(None, node.loss_cause)
    recent_instances = [instance for instance in instances if instance.age_seconds < node.idle_seconds + MAX_REPORT_AGE]
    absent_names = [
        instance.report.name
        for instance in recent_instances
        if instance in others and not _has_answered_survey(instance, node)
    ]
    if absent_names and waited_seconds < SURVEY_TIMEOUT:
        return Decision(
            f"Waiting up to {SURVEY_TIMEOUT:g}s for {', '.join(absent_names)}, which may have more commits."
        )
    names = {instance.report.name for instance in others if _has_other_commits(instance, history)}
    if has_timeline_changed:
        names |= {*absent_names, *(row.report.name for row in recent_instances if row.report.is_reloading)}
    if not names:
        return Decision(None, node.loss_cause)
    event = "PostgreSQL failed over or was restored, and may have lost" if has_timeline_changed else "The log lacks"
    return Decision(None, f"{event} commits that only the store of {', '.join(sorted(names))} had.")


def may_start_log(own_report: InstanceReport, instances: list[InstanceRow]) -> bool:
    """Return whether the store of `own_report` may start the log in a database that has none.

    A standby's store needs an instance that was active to have reported there. Otherwise a standby with a new or wrong
    connection string would become a second active instance.
    """
    reports = [own_report, *(instance.report for instance in instances)]
    return any(report.position and not report.has_standby_store for report in reports)


def _has_other_commits(instance: InstanceRow, history: StoreHistory) -> bool:
    """Return whether `instance` has commits that neither the log nor `history` contains."""
    report = instance.report
    is_ahead = instance.is_alive and report.activity is Activity.AHEAD
    return is_ahead and report.position is not None and not history.contains(report.position)


def _get_rank(report: InstanceReport) -> tuple[int, str]:
    return report.position.number if report.position else 0, report.name


def _has_answered_survey(instance: InstanceRow, node: NodeRow) -> bool:
    """Return whether `instance` has compared its store with the log as it is now."""
    report = instance.report
    is_current = report.timeline == node.timeline and instance.age_seconds < node.idle_seconds
    return instance.is_alive and is_current and report.activity is not Activity.ACTIVE
