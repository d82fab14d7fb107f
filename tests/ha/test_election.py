"""Properties of `decide_takeover`, for any reports that the instances of a node may have written."""

from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from qmgr.ha.election import MAX_IDLE_SECONDS, MAX_REPORT_AGE, SURVEY_TIMEOUT, Decision, decide_takeover
from qmgr.ha.rows import REPORT_TIMEOUT, Activity, InstanceReport, InstanceRow, NodeRow
from qmgr.store.commit_log import LogPosition
from qmgr.store.replica import StoreHistory

pytestmark = pytest.mark.slow

HEAD = LogPosition(10, 1)
NAMES = "abcd"
TIMELINE, OLD_TIMELINE = "new", "old"
EARLIER_LOSS = "An earlier takeover found a loss."
PROPERTY_SETTINGS = settings(max_examples=200, derandomize=True, database=None, deadline=None)


class Cluster(NamedTuple):
    """The rows of a node whose lease is free."""

    node: NodeRow
    instances: list[InstanceRow]

    @property
    def has_timeline_changed(self):
        return self.node.timeline != self.node.verified_timeline

    def decide(self, waited_seconds):
        """Return the decision of each instance that is running and has the whole log, by name."""
        return {
            row.report.name: decide_takeover(
                self.node, row.report, create_history(row.report.position), self.instances, waited_seconds
            )
            for row in self.instances
            if row.is_alive and row.report.timeline == TIMELINE and is_candidate(row.report)
        }

    def list_winners(self, waited_seconds):
        return {name: decision for name, decision in self.decide(waited_seconds).items() if not decision.wait_reason}

    def list_ahead_reports(self):
        return [row.report for row in self.instances if row.is_alive and row.report.activity is Activity.AHEAD]


def is_candidate(report):
    return report.activity is Activity.AHEAD or (report.activity is Activity.FOLLOWING and report.position == HEAD)


def create_history(position):
    """Return the history of a store at `position`. Each run other than that of `HEAD` branches off at `HEAD`."""
    return StoreHistory("HQ", 1, position, {HEAD.run: HEAD.number} | {position.run: position.number})


def create_row(name, activity, position, *, timeline=TIMELINE, age_seconds=0.1, is_reloading=False):
    report = InstanceReport(
        name=name, version="1", activity=activity, position=position, timeline=timeline, is_reloading=is_reloading
    )
    return InstanceRow(report, age_seconds, 0.0)


def list_possible_rows(*, has_answered):
    """Return rows for each activity and position, starting with candidates. Their names are empty."""
    states = [
        (Activity.FOLLOWING, HEAD, False),
        *((Activity.AHEAD, LogPosition(number, run), False) for number in (11, 12) for run in (1, 2)),
        (Activity.FOLLOWING, HEAD, True),
        (Activity.FOLLOWING, LogPosition(5, 1), False),
        (Activity.LOADING, None, True),
    ]
    rows = [create_row("", activity, position, is_reloading=flag) for activity, position, flag in states]
    if has_answered:
        return rows
    rows += [create_row("", activity, HEAD) for activity in (Activity.ACTIVE, Activity.STOPPED)]
    rows += [row._replace(report=replace(row.report, timeline=OLD_TIMELINE)) for row in rows]
    return [row._replace(age_seconds=age) for age in (0.1, 3.0, REPORT_TIMEOUT, 30.0, 1000.0) for row in rows]


def create_cluster(candidate, other_rows, verified_timeline, idle_seconds, successor, loss_cause, names):
    node = NodeRow(
        store_id=1,
        head=HEAD,
        holder="a",
        lease_token=1,
        is_lease_free=True,
        idle_seconds=idle_seconds,
        successor=successor,
        verified_timeline=verified_timeline,
        timeline=TIMELINE,
        snapshot_id=1,
        log_bytes=0,
        loss_cause=loss_cause,
    )
    named_rows = zip(names, [candidate, *other_rows], strict=False)
    return Cluster(node, [row._replace(report=replace(row.report, name=name)) for name, row in named_rows])


def build_clusters(*, has_answered=False, successors=(None,), loss_causes=(None,)):
    """Return a strategy for clusters that have at least one candidate."""
    answers = list_possible_rows(has_answered=True)
    rows = st.sampled_from(answers)
    return st.builds(
        create_cluster,
        st.sampled_from([row for row in answers if is_candidate(row.report)]),
        st.lists(rows if has_answered else rows | st.sampled_from(list_possible_rows(has_answered=False)), max_size=3),
        st.sampled_from((OLD_TIMELINE, TIMELINE)),
        st.sampled_from((1.0, 8.0, MAX_IDLE_SECONDS + 1, 500.0)),
        st.sampled_from(successors),
        st.sampled_from(loss_causes),
        st.permutations(NAMES),
    )


WAITED_SECONDS = st.sampled_from((0.0, SURVEY_TIMEOUT - 0.01, SURVEY_TIMEOUT, 100.0))


@PROPERTY_SETTINGS
@given(build_clusters(has_answered=True))
def test_some_instance_takes_over_at_once_if_all_have_answered(cluster):
    assert cluster.list_winners(0)


@PROPERTY_SETTINGS
@given(build_clusters())
def test_survey_ends_after_its_timeout(cluster):
    # An instance that is ahead, and has yet to see the new timeline, decides at its next step.
    is_pending = any(report.timeline != TIMELINE for report in cluster.list_ahead_reports())
    assert cluster.list_winners(SURVEY_TIMEOUT) or is_pending


@PROPERTY_SETTINGS
@given(build_clusters(), WAITED_SECONDS)
def test_only_one_of_the_longest_stores_takes_over_if_any_is_ahead(cluster, waited_seconds):
    numbers = {report.name: report.position.number for report in cluster.list_ahead_reports()}
    if numbers:
        assert [numbers.get(name) for name in cluster.list_winners(waited_seconds)] in ([], [max(numbers.values())])


@PROPERTY_SETTINGS
@given(build_clusters(), WAITED_SECONDS)
def test_takeover_on_a_new_timeline_names_each_store_that_may_have_other_commits(cluster, waited_seconds):
    cluster = cluster._replace(node=cluster.node._replace(verified_timeline=OLD_TIMELINE))
    reports = {row.report.name: row.report for row in cluster.instances}
    for name, decision in cluster.list_winners(waited_seconds).items():
        history = create_history(reports[name].position)
        for report, age_seconds, _ in cluster.instances:
            was_running = age_seconds < cluster.node.idle_seconds + MAX_REPORT_AGE
            is_silent = age_seconds >= REPORT_TIMEOUT or report.timeline != TIMELINE
            is_silent |= report.activity in (Activity.ACTIVE, Activity.STOPPED)
            if was_running and (is_silent or report.is_reloading or not history.contains(report.position)):
                named_stores = decision.loss_cause.partition("store of ")[2].removesuffix(" had.").split(", ")
                assert report.name in named_stores
                assert not is_silent or waited_seconds >= SURVEY_TIMEOUT


@PROPERTY_SETTINGS
@given(build_clusters(has_answered=True), WAITED_SECONDS)
def test_no_loss_is_reported_if_the_winner_has_the_commits_of_every_store(cluster, waited_seconds):
    reports = {row.report.name: row.report for row in cluster.instances}
    for name, decision in cluster.list_winners(waited_seconds).items():
        history = create_history(reports[name].position)
        if all(not report.is_reloading and history.contains(report.position) for report in reports.values()):
            assert decision.loss_cause is None


@PROPERTY_SETTINGS
@given(build_clusters())
def test_ordinary_failover_needs_no_survey(cluster):
    node = cluster.node._replace(verified_timeline=TIMELINE, idle_seconds=min(cluster.node.idle_seconds, 8.0))
    instances = [row for row in cluster.instances if row.report.activity is not Activity.AHEAD]
    assert set(Cluster(node, instances).decide(0).values()) <= {Decision(None, None)}


@PROPERTY_SETTINGS
@given(build_clusters(successors=NAMES), WAITED_SECONDS)
def test_only_the_successor_takes_over_during_a_switchover(cluster, waited_seconds):
    assert set(cluster.list_winners(waited_seconds)) <= {cluster.node.successor}


@PROPERTY_SETTINGS
@given(build_clusters(loss_causes=[EARLIER_LOSS]), WAITED_SECONDS)
def test_loss_that_has_no_incident_yet_is_not_forgotten(cluster, waited_seconds):
    assert all(decision.loss_cause for decision in cluster.list_winners(waited_seconds).values())
