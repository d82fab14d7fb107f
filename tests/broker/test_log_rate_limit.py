"""The rate limit on repeated log events."""

import logging

from qmgr.broker.log import BURST_SIZE, MAX_SUBJECTS, REFILL_INTERVAL, Log


def test_repeated_event_is_rate_limited_and_suppressed_lines_are_counted(caplog):
    caplog.set_level(logging.INFO, "qmgr")
    now = 0
    log = Log("HQ", lambda: now)
    for now in range(0, 86400, 10):  # noqa: B007
        log.log_rate_limited("channel", "SHOP1.TO.HQ retrying")
    assert len(caplog.records) <= BURST_SIZE + 86400 / REFILL_INTERVAL
    assert caplog.records[-1].fields["suppressed"] >= 58


def test_exceeding_max_subjects_does_not_suppress_later_subjects_permanently(caplog):
    now = 0
    log = Log("HQ", lambda: now)
    for index in range(MAX_SUBJECTS + 100):
        log.log_rate_limited("caller refused", str(index), logging.DEBUG)
    now = 86400
    for index in range(50):
        log.log_rate_limited("channel", str(index))
    assert len(caplog.records) == 50
