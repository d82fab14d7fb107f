# promtool test rules qmgr.rules.test.yml
rule_files: [qmgr.rules.yml]
evaluation_interval: 1m
group_eval_order: [qmgr.records, qmgr.nodes, qmgr.ha, qmgr.store, qmgr.channels, qmgr.queues, qmgr.fleet]

tests:
  - name: a node is down after two minutes, and other jobs are ignored
    interval: 1m
    input_series:
      - {series: 'up{job="qmgr", node="HQ"}', values: 1 0x9}
      - {series: 'up{job="qmgr", node="SHOP1"}', values: 1 0 1x9}
      - {series: 'up{job="other", node="HQ"}', values: 0x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: QmgrNodeDown}
      - eval_time: 3m
        alertname: QmgrNodeDown
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: critical}
            exp_annotations:
              summary: "HQ does not answer scrapes."
              runbook_url: docs/how-to/runbook.md#qmgrnodedown

  - name: one restart is no alert, and a loop is
    interval: 1m
    input_series:
      - {series: 'qmgr_start_timestamp_seconds{job="qmgr", node="HQ"}', values: 1 2 _ 3 4x40}
    alert_rule_test:
      - {eval_time: 3m, alertname: QmgrNodeRestarting}
      - eval_time: 5m
        alertname: QmgrNodeRestarting
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: critical}
            exp_annotations:
              summary: "HQ has restarted 3 times in 30 minutes."
              runbook_url: docs/how-to/runbook.md#qmgrnoderestarting
      - {eval_time: 35m, alertname: QmgrNodeRestarting}

  - name: low space is a share of the store, whatever its size
    interval: 1m
    input_series:
      - {series: 'qmgr_store_free_bytes{job="qmgr", node="HQ"}', values: 2147483648x9}
      - {series: 'qmgr_store_used_bytes{job="qmgr", node="HQ"}', values: 8589934592x9}
      - {series: 'qmgr_store_free_bytes{job="qmgr", node="SHOP1"}', values: 1048576x9}
      - {series: 'qmgr_store_used_bytes{job="qmgr", node="SHOP1"}', values: 1048576x9}
      - {series: 'qmgr_peer_free_bytes{job="qmgr", node="HQ", peer="SHOP2"}', values: 1048576x9}
      - {series: 'qmgr_peer_space_low{job="qmgr", node="HQ", peer="SHOP2"}', values: 1x9}
    alert_rule_test:
      - eval_time: 9m
        alertname: QmgrSpaceLow
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: critical}
            exp_annotations:
              summary: "The store of HQ has only 2GiB left."
              runbook_url: docs/how-to/runbook.md#qmgrspacelow
          - exp_labels: {job: qmgr, node: SHOP2, severity: critical}
            exp_annotations:
              summary: "The store of SHOP2 has only 1MiB left."
              runbook_url: docs/how-to/runbook.md#qmgrspacelow

  - name: a slow disk, and not an idle one
    interval: 1m
    input_series:
      - {series: 'qmgr_commit_duration_seconds_sum{job="qmgr", node="HQ"}', values: 0+20x30}
      - {series: 'qmgr_commit_duration_seconds_count{job="qmgr", node="HQ"}', values: 0+10x30}
      - {series: 'qmgr_commit_duration_seconds_sum{job="qmgr", node="SHOP1"}', values: 9x30}
      - {series: 'qmgr_commit_duration_seconds_count{job="qmgr", node="SHOP1"}', values: 3x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: QmgrDiskSlow
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: warning}
            exp_annotations:
              summary: "A commit on HQ takes 2s on average."
              runbook_url: docs/how-to/runbook.md#qmgrdiskslow

  - name: a certificate that is renewed clears at once, whatever the node last reported
    interval: 1m
    input_series:
      - {series: 'qmgr_certificate_expiry_timestamp_seconds{job="qmgr", node="SHOP1"}', values: 86400x2 99999999x9}
      - {series: 'qmgr_peer_certificate_expiry_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP1"}', values: 86400x9}
      - {series: 'qmgr_peer_certificate_expiry_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP2"}', values: 2678400x9}
    alert_rule_test:
      - eval_time: 2m
        alertname: QmgrCertificateExpiring
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "The certificate of SHOP1 is good only until 1970-01-02 00:00:00 +0000 UTC."
              runbook_url: docs/how-to/runbook.md#qmgrcertificateexpiring
      - {eval_time: 5m, alertname: QmgrCertificateExpiring}

  - name: a failing renewal alerts once for each node, and not for a short outage
    interval: 1m
    input_series:
      - {series: 'qmgr_certificate_renewal_failing{job="qmgr", node="SHOP1"}', values: 1x70}
      - {series: 'qmgr_peer_certificate_renewal_failing{job="qmgr", node="HQ", peer="SHOP1"}', values: 1x70}
      - {series: 'qmgr_peer_certificate_renewal_failing{job="qmgr", node="HQ", peer="SHOP2"}', values: 1x30 0x40}
    alert_rule_test:
      - eval_time: 65m
        alertname: QmgrCertificateRenewalFailing
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "SHOP1 has not been able to renew its certificate."
              runbook_url: docs/how-to/runbook.md#qmgrcertificaterenewalfailing

  - name: a refused file
    interval: 1m
    input_series:
      - {series: 'qmgr_config_error{job="qmgr", node="HQ"}', values: 1x9}
      - {series: 'qmgr_config_error{job="qmgr", node="SHOP1"}', values: 1 1 0x9}
    alert_rule_test:
      - eval_time: 6m
        alertname: QmgrFileRefused
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: warning}
            exp_annotations:
              summary: "HQ refused its network file, and runs the one before."
              runbook_url: docs/how-to/runbook.md#qmgrfilerefused

  - name: a bridge that fails between starts, and not one that has recovered or was removed
    interval: 1m
    input_series:
      - {series: 'qmgr_part_healthy{job="qmgr", node="HQ", part="web", kind="Kafka source"}', values: 0 0 1 0 0 1 0 0 1 0 0 1 0}
      - {series: 'qmgr_part_healthy{job="qmgr", node="HQ", part="recovered", kind="Kafka source"}', values: 0x9 1x9}
      - {series: 'qmgr_part_state{job="qmgr", node="HQ", part="recovered", kind="Kafka source", state="running"}', values: _x10 1x9}
      - {series: 'qmgr_part_healthy{job="qmgr", node="HQ", part="removed", kind="Kafka source"}', values: 0x9 stale}
    alert_rule_test:
      - eval_time: 11m
        alertname: QmgrBridgeFailing
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, part: web, kind: Kafka source, severity: warning}
            exp_annotations:
              summary: "The Kafka source web on HQ is not running."
              runbook_url: docs/how-to/runbook.md#qmgrbridgefailing

  - name: a rejected input fires at once, until it is removed
    interval: 1m
    input_series:
      - {series: 'qmgr_part_rejected_inputs{job="qmgr", node="SHOP1", part="sales", kind="file source"}', values: 0 2 0}
    alert_rule_test:
      - eval_time: 1m
        alertname: QmgrBridgeInputRejected
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, part: sales, kind: file source, severity: warning}
            exp_annotations:
              summary: "The file source sales on SHOP1 has rejected 2 of its inputs."
              runbook_url: docs/how-to/runbook.md#qmgrbridgeinputrejected
      - eval_time: 2m
        alertname: QmgrBridgeInputRejected

  - name: an incident fires at once, until it is cleared
    interval: 1m
    input_series:
      - {series: 'qmgr_incidents{job="qmgr", node="HQ", kind="damage"}', values: 0 1 1 0x5}
      - {series: 'qmgr_incidents{job="qmgr", node="HQ", kind="restored"}', values: 0x8}
    alert_rule_test:
      - {eval_time: 0m, alertname: QmgrIncident}
      - {eval_time: 3m, alertname: QmgrIncident}
      - eval_time: 1m
        alertname: QmgrIncident
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, kind: damage, severity: critical}
            exp_annotations:
              summary: "HQ has an incident of the kind damage, and may have lost messages."
              runbook_url: docs/how-to/runbook.md#qmgrincident

  - name: an orphaned store fires unless it is salvaged within 15 minutes
    interval: 1m
    input_series:
      - {series: 'qmgr_orphaned_stores{job="qmgr", node="HQ"}', values: 1x20}
      - {series: 'qmgr_orphaned_stores{job="qmgr", node="SHOP1"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 14m, alertname: QmgrOrphanedStore}
      - eval_time: 16m
        alertname: QmgrOrphanedStore
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: warning}
            exp_annotations:
              summary: "HQ has an orphaned store with undelivered messages."
              runbook_url: docs/how-to/runbook.md#qmgrorphanedstore

  - name: the id index fires above 40% of the store
    interval: 1m
    input_series:
      - {series: 'qmgr_index_archive_ratio{job="qmgr", node="HQ"}', values: 0.45x15}
      - {series: 'qmgr_index_archive_ratio{job="qmgr", node="SHOP1"}', values: 0.39x15}
    alert_rule_test:
      - {eval_time: 9m, alertname: QmgrIndexFilling}
      - eval_time: 11m
        alertname: QmgrIndexFilling
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: warning}
            exp_annotations:
              summary: "Ids and dedupe keys take 45% of the store of HQ."
              runbook_url: docs/how-to/runbook.md#qmgrindexfilling

  - name: a backlog fires by its time left or by its quota ratio
    interval: 1m
    input_series:
      - {series: 'qmgr_backlog_time_left_seconds{job="qmgr", node="HQ", peer="FAST"}', values: 7200x9}
      - {series: 'qmgr_backlog_quota_ratio{job="qmgr", node="HQ", peer="FAST"}', values: 0.1x9}
      - {series: 'qmgr_backlog_time_left_seconds{job="qmgr", node="HQ", peer="LARGE"}', values: 172800x9}
      - {series: 'qmgr_backlog_quota_ratio{job="qmgr", node="HQ", peer="LARGE"}', values: 0.6x9}
      - {series: 'qmgr_backlog_time_left_seconds{job="qmgr", node="HQ", peer="SMALL"}', values: 172800x9}
      - {series: 'qmgr_backlog_quota_ratio{job="qmgr", node="HQ", peer="SMALL"}', values: 0.1x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: QmgrBacklogNearQuota}
      - eval_time: 6m
        alertname: QmgrBacklogNearQuota
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, peer: FAST, severity: critical}
            exp_annotations:
              summary: "HQ will refuse every publish that includes FAST in about 2h 0m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrbacklognearquota
          - exp_labels: {job: qmgr, node: HQ, peer: LARGE, severity: critical}
            exp_annotations:
              summary: "HQ will refuse every publish that includes LARGE in about 2d 0h 0m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrbacklognearquota

  - name: unmeasured downtime fires unless the time is confirmed within 30 minutes
    interval: 1m
    input_series:
      - {series: 'qmgr_messages_unmeasured_downtime{job="qmgr", node="SHOP1"}', values: 200x35}
      - {series: 'qmgr_messages_unmeasured_downtime{job="qmgr", node="HQ"}', values: 200x4 0x30}
    alert_rule_test:
      - {eval_time: 29m, alertname: QmgrClockUnconfirmed}
      - eval_time: 31m
        alertname: QmgrClockUnconfirmed
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "The time on SHOP1 is not confirmed, so messages may be delivered after their expiry."
              runbook_url: docs/how-to/runbook.md#qmgrclockunconfirmed

  - name: a channel is down by its true duration, through a restart of the node, but only with a backlog
    interval: 1m
    input_series:
      - {series: 'qmgr_channel_pending_messages{job="qmgr", node="HQ", channel="HQ.TO.A"}', values: 5x20}
      - {series: 'qmgr_channel_fact_since_timestamp_seconds{job="qmgr", node="HQ", channel="HQ.TO.A", code="disconnected"}', values: 0x17 stale}
      - {series: 'qmgr_channel_pending_messages{job="qmgr", node="HQ", channel="HQ.TO.B"}', values: 0x20}
      - {series: 'qmgr_channel_fact_since_timestamp_seconds{job="qmgr", node="HQ", channel="HQ.TO.B", code="disconnected"}', values: 0x20}
      - {series: 'qmgr_channel_pending_messages{job="qmgr", node="HQ", channel="HQ.TO.C"}', values: 1234567x9 stale _ 1234567x9}
      - {series: 'qmgr_channel_fact_since_timestamp_seconds{job="qmgr", node="HQ", channel="HQ.TO.C", code="disconnected"}', values: 0x9 stale _ 0x9}
    alert_rule_test:
      - {eval_time: 15m, alertname: QmgrChannelDown}
      - eval_time: 17m
        alertname: QmgrChannelDown
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, channel: HQ.TO.A, severity: warning}
            exp_annotations:
              summary: "HQ.TO.A on HQ has no connection. Messages waiting: 5."
              runbook_url: docs/how-to/runbook.md#qmgrchanneldown
          - exp_labels: {job: qmgr, node: HQ, channel: HQ.TO.C, severity: warning}
            exp_annotations:
              summary: "HQ.TO.C on HQ has no connection. Messages waiting: 1234567."
              runbook_url: docs/how-to/runbook.md#qmgrchanneldown
      - eval_time: 19m
        alertname: QmgrChannelDown
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, channel: HQ.TO.C, severity: warning}
            exp_annotations:
              summary: "HQ.TO.C on HQ has no connection. Messages waiting: 1234567."
              runbook_url: docs/how-to/runbook.md#qmgrchanneldown

  - name: a stop at either end and a blocked channel each have one alert, however many nodes know of them
    interval: 1m
    input_series:
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="A", code="stopped", location="HQ", subject="HQ.TO.A"}', values: 0x20}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="B", code="stopped", location="B", subject="B.TO.HQ"}', values: 0x20}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="B", code="backlog_unknown", location="B", subject="B"}', values: 0x20}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="B", peer="HQ", code="stopped", location="B", subject="B.TO.HQ"}', values: 0x20}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="C", code="blocked", location="HQ", subject="HQ.TO.C"}', values: 0x20}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="C", peer="HQ", code="blocked", location="C", subject="HQ.TO.C"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: QmgrChannelStopped}
      - {eval_time: 20m, alertname: QmgrNodeNotReporting}
      - eval_time: 20m
        alertname: QmgrChannelStopped
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, channel: HQ.TO.A, severity: warning}
            exp_annotations:
              summary: "HQ.TO.A has been stopped at HQ for 20m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrchannelstopped
          - exp_labels: {job: qmgr, node: B, channel: B.TO.HQ, severity: warning}
            exp_annotations:
              summary: "B.TO.HQ has been stopped at B for 20m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrchannelstopped
      - eval_time: 20m
        alertname: QmgrChannelHeld
        exp_alerts:
          - exp_labels: {job: qmgr, channel: HQ.TO.C, severity: warning}
            exp_annotations:
              summary: "HQ.TO.C has had blocked messages for 20m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrchannelheld

  - name: an old backlog fires only if no other fact explains it
    interval: 1m
    input_series:
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP1", code="behind", location="SHOP1", subject="SHOP1"}', values: -6840x9}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP2", code="behind", location="SHOP2", subject="SHOP2"}', values: 0x9}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP3", code="behind", location="SHOP3", subject="SHOP3"}', values: -6840x9}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP3", code="offline", location="SHOP3", subject="SHOP3"}', values: -6840x9}
    alert_rule_test:
      - eval_time: 6m
        alertname: QmgrBacklogOld
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, peer: SHOP1, severity: warning}
            exp_annotations:
              summary: "HQ is connected to SHOP1, and yet a message has waited 2h 0m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrbacklogold

  - name: a gap
    interval: 1m
    input_series:
      - {series: 'qmgr_channel_gap_messages{job="qmgr", node="HQ", channel="HQ.TO.SHOP1"}', values: 0x9}
      - {series: 'qmgr_peer_gap_messages{job="qmgr", node="HQ", peer="SHOP1"}', values: 0 11x9}
    alert_rule_test:
      - {eval_time: 0m, alertname: QmgrGap}
      - eval_time: 3m
        alertname: QmgrGap
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: critical}
            exp_annotations:
              summary: "A restore may have lost messages to or from SHOP1: 11."
              runbook_url: docs/how-to/runbook.md#qmgrgap

  - name: old messages in a local queue other than DEAD
    interval: 1m
    input_series:
      - {series: 'qmgr_queue_oldest_message_age_seconds{job="qmgr", node="HQ", queue="erp", kind="local"}', values: 3600+60x9}
      - {series: 'qmgr_queue_oldest_message_age_seconds{job="qmgr", node="HQ", queue="DEAD", kind="local"}', values: 9999x9}
      - {series: 'qmgr_queue_oldest_message_age_seconds{job="qmgr", node="HQ", queue="SHOP1", kind="transmission"}', values: 9999x9}
    alert_rule_test:
      - {eval_time: 5m, alertname: QmgrMessagesOld}
      - eval_time: 6m
        alertname: QmgrMessagesOld
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, queue: erp, kind: local, severity: warning}
            exp_annotations:
              summary: "The oldest message in erp on HQ has waited 1h 6m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrmessagesold

  - name: old messages at a shop that is not scraped
    interval: 1m
    input_series:
      - {series: 'up{job="qmgr", node="SHOP3"}', values: 1x9}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP1", code="unprocessed", location="SHOP1", subject="SHOP1"}', values: -6840x9}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP3", code="unprocessed", location="SHOP3", subject="SHOP3"}', values: -6840x9}
    alert_rule_test:
      - eval_time: 6m
        alertname: QmgrMessagesOld
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "The oldest message in a queue on SHOP1 has waited 2h 0m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrmessagesold

  - name: a queue near its limit
    interval: 1m
    input_series:
      - {series: 'qmgr_queue_depth{job="qmgr", node="HQ", queue="erp", kind="local"}', values: 95x9}
      - {series: 'qmgr_queue_max_depth{job="qmgr", node="HQ", queue="erp", kind="local"}', values: 100x9}
      - {series: 'qmgr_queue_depth{job="qmgr", node="HQ", queue="unlimited", kind="local"}', values: 9999x9}
    alert_rule_test:
      - eval_time: 6m
        alertname: QmgrQueueNearlyFull
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, queue: erp, kind: local, severity: warning}
            exp_annotations:
              summary: "erp on HQ is at 95% of its max_depth."
              runbook_url: docs/how-to/runbook.md#qmgrqueuenearlyfull

  - name: failed and dead messages, once for a node that is both scraped and reported on
    interval: 1m
    input_series:
      - {series: 'qmgr_queue_failed_messages{job="qmgr", node="SHOP1", queue="till", kind="local"}', values: 2x9}
      - {series: 'qmgr_queue_failed_messages{job="qmgr", node="SHOP1", queue="DEAD", kind="local"}', values: 1x9}
      - {series: 'qmgr_queue_depth{job="qmgr", node="SHOP1", queue="DEAD", kind="local"}', values: 3x9}
      - {series: 'qmgr_peer_failed_messages{job="qmgr", node="HQ", peer="SHOP1"}', values: 2x9}
      - {series: 'qmgr_peer_dead_messages{job="qmgr", node="HQ", peer="SHOP1"}', values: 4x9}
      - {series: 'qmgr_peer_failed_messages{job="qmgr", node="HQ", peer="SHOP2"}', values: 9x9}
      - {series: 'qmgr_peer_dead_messages{job="qmgr", node="HQ", peer="SHOP2"}', values: 0x9}
    alert_rule_test:
      - eval_time: 8m
        alertname: QmgrMessagesFailed
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "Failed messages on SHOP1: 2."
              runbook_url: docs/how-to/runbook.md#qmgrmessagesfailed
          - exp_labels: {job: qmgr, node: SHOP2, severity: warning}
            exp_annotations:
              summary: "Failed messages on SHOP2: 9."
              runbook_url: docs/how-to/runbook.md#qmgrmessagesfailed
      - eval_time: 8m
        alertname: QmgrMessagesDead
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "Messages in DEAD on SHOP1: 4."
              runbook_url: docs/how-to/runbook.md#qmgrmessagesdead

  - name: a backup that is older than two days fires until the next one
    interval: 1m
    input_series:
      - {series: 'qmgr_last_backup_timestamp_seconds{job="qmgr", node="HQ"}', values: -172200x20 1200x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: QmgrBackupOld}
      - eval_time: 20m
        alertname: QmgrBackupOld
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: warning}
            exp_annotations:
              summary: "The last successful backup of HQ is 2d 0h 10m 0s old."
              runbook_url: docs/how-to/runbook.md#qmgrbackupold
      - {eval_time: 25m, alertname: QmgrBackupOld}

  - name: an unrouted message fires for an hour
    interval: 1m
    input_series:
      - {series: 'qmgr_messages_unrouted_total{job="qmgr", node="HQ"}', values: 0 0 1x70}
    alert_rule_test:
      - {eval_time: 1m, alertname: QmgrMessagesUnrouted}
      - eval_time: 30m
        alertname: QmgrMessagesUnrouted
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: warning}
            exp_annotations:
              summary: "Messages published on HQ in the last hour matched no route."
              runbook_url: docs/how-to/runbook.md#qmgrmessagesunrouted
      - {eval_time: 70m, alertname: QmgrMessagesUnrouted}

  - name: a shop that went silent, and one that has yet to open, but not the head office that a shop cannot reach
    interval: 1m
    input_series:
      - {series: 'qmgr_peer_info{job="qmgr", node="HQ", peer="SHOP1"}', values: 1x1500}
      - {series: 'qmgr_peer_info{job="qmgr", node="HQ", peer="SHOP2"}', values: 1x1500}
      - {series: 'qmgr_peer_info{job="qmgr", node="HQ", peer="SHOP3"}', values: 1x1500}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP1", code="offline", location="SHOP1", subject="SHOP1"}', values: 60x1500}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP3", code="never_seen", location="SHOP3", subject="SHOP3"}', values: 0x1500}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="SHOP1", peer="HQ", code="offline", location="HQ", subject="HQ"}', values: 60x1500}
    alert_rule_test:
      - {eval_time: 1h, alertname: QmgrNodeNotSeen}
      - eval_time: 2h
        alertname: QmgrNodeNotSeen
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "SHOP1 has not been seen for 1h 59m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrnodenotseen
      - {eval_time: 23h, alertname: QmgrNodeNeverSeen}
      - eval_time: 25h
        alertname: QmgrNodeNeverSeen
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP3, severity: warning}
            exp_annotations:
              summary: "SHOP3 is in the network file, and has never connected."
              runbook_url: docs/how-to/runbook.md#qmgrnodeneverseen

  - name: a shop that can receive but not send, unlike one that is offline or has just fallen silent
    interval: 1m
    input_series:
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP1", code="backlog_unknown", location="SHOP1", subject="SHOP1"}', values: 60x30}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP2", code="backlog_unknown", location="SHOP2", subject="SHOP2"}', values: 60x30}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP2", code="offline", location="SHOP2", subject="SHOP2"}', values: 60x30}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP3", code="backlog_unknown", location="SHOP3", subject="SHOP3"}', values: _x25 1500x5}
    alert_rule_test:
      - eval_time: 30m
        alertname: QmgrNodeNotReporting
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "No report can come from SHOP1, so its backlog has been unknown for 29m 0s."
              runbook_url: docs/how-to/runbook.md#qmgrnodenotreporting

  - name: a push that waits for an offline shop is no alert
    interval: 1m
    input_series:
      - {series: 'qmgr_peer_config_current{job="qmgr", node="HQ", peer="SHOP1"}', values: 0x40}
      - {series: 'qmgr_peer_connected{job="qmgr", node="HQ", peer="SHOP1"}', values: 1x40}
      - {series: 'qmgr_peer_config_current{job="qmgr", node="HQ", peer="SHOP2"}', values: 0x40}
      - {series: 'qmgr_peer_connected{job="qmgr", node="HQ", peer="SHOP2"}', values: 0x40}
    alert_rule_test:
      - eval_time: 31m
        alertname: QmgrFileOutdated
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "SHOP1 is connected, and does not run the managing node's file."
              runbook_url: docs/how-to/runbook.md#qmgrfileoutdated

  - name: a shop's problems and bridges, unless another alert covers them
    interval: 1m
    input_series:
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP1", code="problem", location="SHOP1", subject="clock"}', values: 0x40}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP1", code="bridge", location="SHOP1", subject="sales"}', values: 0x40}
      - {series: 'qmgr_peer_fact_since_timestamp_seconds{job="qmgr", node="HQ", peer="SHOP2", code="problem", location="SHOP2", subject="clock"}', values: 0x40}
      - {series: 'qmgr_peer_dead_messages{job="qmgr", node="HQ", peer="SHOP2"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 30m, alertname: QmgrNodeHasProblems}
      - eval_time: 40m
        alertname: QmgrNodeHasProblems
        exp_alerts:
          - exp_labels: {job: qmgr, node: SHOP1, severity: warning}
            exp_annotations:
              summary: "Problems in the status of SHOP1: 2."
              runbook_url: docs/how-to/runbook.md#qmgrnodehasproblems

  - name: a failover is no alert, and a node is down only without an active instance
    interval: 1m
    input_series:
      - {series: 'up{job="qmgr", node="HQ", instance="a"}', values: 1 0x12}
      - {series: 'up{job="qmgr", node="HQ", instance="b"}', values: 1x12}
      - {series: 'qmgr_ha_active{job="qmgr", node="HQ", instance="a"}', values: 1 stale}
      - {series: 'qmgr_ha_active{job="qmgr", node="HQ", instance="b"}', values: 0 0 1x4 0x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: QmgrNoActiveInstance}
      - {eval_time: 6m, alertname: QmgrNodeDown}
      - {eval_time: 6m, alertname: QmgrSeveralActiveInstances}
      - eval_time: 8m
        alertname: QmgrNoActiveInstance
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: critical}
            exp_annotations:
              summary: "No instance of HQ is active."
              runbook_url: docs/how-to/runbook.md#qmgrnoactiveinstance
      - eval_time: 10m
        alertname: QmgrNodeDown
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, instance: a, severity: critical}
            exp_annotations:
              summary: "HQ does not answer scrapes."
              runbook_url: docs/how-to/runbook.md#qmgrnodedown

  - name: two active instances, for longer than scrapes can overlap in a switchover
    interval: 1m
    input_series:
      - {series: 'qmgr_ha_active{job="qmgr", node="HQ", instance="a"}', values: 1 1 0 1x5}
      - {series: 'qmgr_ha_active{job="qmgr", node="HQ", instance="b"}', values: 0 1x8}
    alert_rule_test:
      - {eval_time: 1m, alertname: QmgrSeveralActiveInstances}
      - {eval_time: 2m, alertname: QmgrSeveralActiveInstances}
      - eval_time: 4m
        alertname: QmgrSeveralActiveInstances
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: critical}
            exp_annotations:
              summary: "HQ has 2 active instances."
              runbook_url: docs/how-to/runbook.md#qmgrseveralactiveinstances

  - name: an instance that cannot use PostgreSQL, and not a short outage
    interval: 1m
    input_series:
      - {series: 'qmgr_ha_database_up{job="qmgr", node="HQ", instance="a"}', values: 1 0 1x5}
      - {series: 'qmgr_ha_database_up{job="qmgr", node="HQ", instance="b"}', values: 1 0x6}
    alert_rule_test:
      - {eval_time: 1m, alertname: QmgrDatabaseDown}
      - eval_time: 2m
        alertname: QmgrDatabaseDown
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, instance: b, severity: critical}
            exp_annotations:
              summary: "HQ at b cannot use PostgreSQL."
              runbook_url: docs/how-to/runbook.md#qmgrdatabasedown

  - name: a missing instance is a warning while another standby is ready
    interval: 1m
    input_series:
      - {series: 'qmgr_ha_ready_standbys{job="qmgr", node="HQ", instance="a"}', values: 1x6 0x8}
      - {series: 'qmgr_ha_ready_standbys{job="qmgr", node="HQ", instance="b"}', values: 1x6 stale}
      - {series: 'qmgr_ha_missing_instances{job="qmgr", node="HQ", instance="a"}', values: 1x6 2x8}
      - {series: 'qmgr_ha_missing_instances{job="qmgr", node="HQ", instance="b"}', values: 1x6 stale}
    alert_rule_test:
      - eval_time: 6m
        alertname: QmgrInstanceMissing
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: warning}
            exp_annotations:
              summary: "Missing instances of HQ: 1."
              runbook_url: docs/how-to/runbook.md#qmgrinstancemissing
      - {eval_time: 11m, alertname: QmgrNoStandby}
      - eval_time: 12m
        alertname: QmgrNoStandby
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, severity: critical}
            exp_annotations:
              summary: "HQ has no standby that can take over."
              runbook_url: docs/how-to/runbook.md#qmgrnostandby
      - {eval_time: 12m, alertname: QmgrInstanceMissing}

  - name: a standby that lags is one alert, however many instances report it
    interval: 1m
    input_series:
      - {series: 'qmgr_ha_lag_seconds{job="qmgr", node="HQ", instance="a", standby="b"}', values: 1 30x9}
      - {series: 'qmgr_ha_lag_seconds{job="qmgr", node="HQ", instance="b", standby="b"}', values: 1 29x9}
      - {series: 'qmgr_ha_lag_seconds{job="qmgr", node="HQ", instance="a", standby="c"}', values: 30 1x9}
    alert_rule_test:
      - {eval_time: 5m, alertname: QmgrStandbyLagging}
      - eval_time: 6m
        alertname: QmgrStandbyLagging
        exp_alerts:
          - exp_labels: {job: qmgr, node: HQ, standby: b, severity: warning}
            exp_annotations:
              summary: "The standby b of HQ lags by 30s."
              runbook_url: docs/how-to/runbook.md#qmgrstandbylagging
