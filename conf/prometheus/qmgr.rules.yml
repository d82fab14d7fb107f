# Each alert has its entry in docs/how-to/runbook.md, and its cases in qmgr.rules.test.yml.
groups:
  # A series for each node: its own if it is scraped, and else what it last reported to the managing node.
  - name: qmgr.records
    rules:
      - record: node:qmgr_outbound_messages
        expr: |
          sum by (job, node) (qmgr_queue_depth{kind="transmission"})
            or max by (job, node) (label_replace(qmgr_peer_outbound_messages, "node", "$1", "peer", "(.+)"))
      - record: node:qmgr_outbound_oldest_age_seconds
        expr: |
          max by (job, node) (qmgr_queue_oldest_message_age_seconds{kind="transmission"})
            or max by (job, node) (label_replace(qmgr_peer_outbound_oldest_age_seconds, "node", "$1", "peer", "(.+)"))
      - record: node:qmgr_failed_messages
        expr: |
          sum by (job, node) (qmgr_queue_failed_messages{queue!="DEAD"})
            or max by (job, node) (label_replace(qmgr_peer_failed_messages, "node", "$1", "peer", "(.+)"))
      - record: node:qmgr_dead_messages
        expr: |
          sum by (job, node) (qmgr_queue_depth{queue="DEAD"} + qmgr_queue_failed_messages)
            or max by (job, node) (label_replace(qmgr_peer_dead_messages, "node", "$1", "peer", "(.+)"))
      - record: node:qmgr_gap_messages
        expr: |
          sum by (job, node) (qmgr_channel_gap_messages)
            or max by (job, node) (label_replace(qmgr_peer_gap_messages, "node", "$1", "peer", "(.+)"))
      - record: node:qmgr_free_bytes
        expr: |
          max by (job, node) (qmgr_store_free_bytes)
            or max by (job, node) (label_replace(qmgr_peer_free_bytes, "node", "$1", "peer", "(.+)"))
      - record: node:qmgr_space_low
        expr: |
          max by (job, node) (qmgr_store_free_bytes < bool qmgr_store_used_bytes / 3)
            or max by (job, node) (label_replace(qmgr_peer_space_low, "node", "$1", "peer", "(.+)"))
      - record: node:qmgr_certificate_expiry_timestamp_seconds
        expr: |
          max by (job, node) (qmgr_certificate_expiry_timestamp_seconds)
            or max by (job, node) (label_replace(qmgr_peer_certificate_expiry_timestamp_seconds, "node", "$1", "peer", "(.+)"))

  - name: qmgr.nodes
    rules:
      # A node is not down while another of its instances is active.
      - alert: QmgrNodeDown
        expr: up{job=~"qmgr.*"} == 0 unless on (job, node) qmgr_ha_active == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.node }} does not answer scrapes.'
          runbook_url: docs/how-to/runbook.md#qmgrnodedown
      - alert: QmgrNodeRestarting
        expr: changes(qmgr_start_timestamp_seconds[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.node }} has restarted {{ $value | printf "%.0f" }} times in 30 minutes.'
          runbook_url: docs/how-to/runbook.md#qmgrnoderestarting
      - alert: QmgrSpaceLow
        expr: node:qmgr_free_bytes and node:qmgr_space_low == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'The store of {{ $labels.node }} has only {{ $value | humanize1024 }}B left.'
          runbook_url: docs/how-to/runbook.md#qmgrspacelow
      - alert: QmgrDiskSlow
        expr: rate(qmgr_commit_duration_seconds_sum[5m]) / rate(qmgr_commit_duration_seconds_count[5m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'A commit on {{ $labels.node }} takes {{ $value | humanizeDuration }} on average.'
          runbook_url: docs/how-to/runbook.md#qmgrdiskslow
      - alert: QmgrBackupOld
        expr: time() - qmgr_last_backup_timestamp_seconds > 2 * 86400
        labels: {severity: warning}
        annotations:
          summary: 'The last successful backup of {{ $labels.node }} is {{ $value | humanizeDuration }} old.'
          runbook_url: docs/how-to/runbook.md#qmgrbackupold
      - alert: QmgrCertificateRenewalFailing
        expr: |
          max by (job, node) (qmgr_certificate_renewal_failing
            or label_replace(qmgr_peer_certificate_renewal_failing, "node", "$1", "peer", "(.+)")) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} has not been able to renew its certificate.'
          runbook_url: docs/how-to/runbook.md#qmgrcertificaterenewalfailing
      - alert: QmgrCertificateExpiring
        expr: node:qmgr_certificate_expiry_timestamp_seconds < time() + 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: 'The certificate of {{ $labels.node }} is good only until {{ $value | humanizeTimestamp }}.'
          runbook_url: docs/how-to/runbook.md#qmgrcertificateexpiring
      - alert: QmgrFileRefused
        expr: qmgr_config_error == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} refused its network file, and runs the one before.'
          runbook_url: docs/how-to/runbook.md#qmgrfilerefused
      # A bridge counts as healthy while it starts, so one that keeps failing is healthy intermittently.
      - alert: QmgrBridgeFailing
        expr: |
          min_over_time(qmgr_part_healthy[5m]) == 0
            and qmgr_part_healthy
            unless ignoring (state) qmgr_part_state{state="running"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.kind }} {{ $labels.part }} on {{ $labels.node }} is not running.'
          runbook_url: docs/how-to/runbook.md#qmgrbridgefailing

      - alert: QmgrBridgeInputRejected
        expr: qmgr_part_rejected_inputs > 0
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.kind }} {{ $labels.part }} on {{ $labels.node }} has rejected {{ $value }} of its inputs.'
          runbook_url: docs/how-to/runbook.md#qmgrbridgeinputrejected

  # Every instance reports on all of them, so most of these aggregate by node.
  - name: qmgr.ha
    rules:
      - alert: QmgrNoActiveInstance
        expr: sum by (job, node) (qmgr_ha_active) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'No instance of {{ $labels.node }} is active.'
          runbook_url: docs/how-to/runbook.md#qmgrnoactiveinstance
      - alert: QmgrSeveralActiveInstances
        expr: sum by (job, node) (qmgr_ha_active) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.node }} has {{ $value | printf "%.0f" }} active instances.'
          runbook_url: docs/how-to/runbook.md#qmgrseveralactiveinstances
      - alert: QmgrDatabaseDown
        expr: qmgr_ha_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.node }} at {{ $labels.instance }} cannot use PostgreSQL.'
          runbook_url: docs/how-to/runbook.md#qmgrdatabasedown
      - alert: QmgrNoStandby
        expr: max by (job, node) (qmgr_ha_ready_standbys) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.node }} has no standby that can take over.'
          runbook_url: docs/how-to/runbook.md#qmgrnostandby
      - alert: QmgrInstanceMissing
        expr: |
          max by (job, node) (qmgr_ha_missing_instances) > 0
            and max by (job, node) (qmgr_ha_ready_standbys) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Missing instances of {{ $labels.node }}: {{ $value | printf "%.0f" }}.'
          runbook_url: docs/how-to/runbook.md#qmgrinstancemissing
      - alert: QmgrStandbyLagging
        expr: max by (job, node, standby) (qmgr_ha_lag_seconds) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The standby {{ $labels.standby }} of {{ $labels.node }} lags by {{ $value | humanizeDuration }}.'
          runbook_url: docs/how-to/runbook.md#qmgrstandbylagging

  - name: qmgr.store
    rules:
      - alert: QmgrIncident
        expr: qmgr_incidents > 0
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.node }} has an incident of the kind {{ $labels.kind }}, and may have lost messages.'
          runbook_url: docs/how-to/runbook.md#qmgrincident
      - alert: QmgrOrphanedStore
        expr: qmgr_orphaned_stores > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} has an orphaned store with undelivered messages.'
          runbook_url: docs/how-to/runbook.md#qmgrorphanedstore
      - alert: QmgrIndexFilling
        expr: qmgr_index_archive_ratio > 0.4
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Ids and dedupe keys take {{ $value | humanizePercentage }} of the store of {{ $labels.node }}.'
          runbook_url: docs/how-to/runbook.md#qmgrindexfilling
      - alert: QmgrBacklogNearQuota
        expr: qmgr_backlog_time_left_seconds and (qmgr_backlog_time_left_seconds < 86400 or qmgr_backlog_quota_ratio > 0.5)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.node }} will refuse every publish that includes {{ $labels.peer }} in about {{ $value | humanizeDuration }}.'
          runbook_url: docs/how-to/runbook.md#qmgrbacklognearquota
      - alert: QmgrClockUnconfirmed
        expr: qmgr_messages_unmeasured_downtime > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'The time on {{ $labels.node }} is not confirmed, so messages may be delivered after their expiry.'
          runbook_url: docs/how-to/runbook.md#qmgrclockunconfirmed

  - name: qmgr.channels
    rules:
      # The node decides which facts hold and since when. These rules only set how long a fact may last.
      - alert: QmgrChannelDown
        expr: |
          qmgr_channel_pending_messages > 0
            and on (job, instance, channel) time() - qmgr_channel_fact_since_timestamp_seconds{code="disconnected"} > 15 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.channel }} on {{ $labels.node }} has no connection. Messages waiting: {{ $value | printf "%.0f" }}.'
          runbook_url: docs/how-to/runbook.md#qmgrchanneldown
      # One alert for each stopped end, however many nodes know of it.
      - alert: QmgrChannelStopped
        expr: |
          time() - min by (job, node, channel) (label_replace(
            label_replace(qmgr_peer_fact_since_timestamp_seconds{code="stopped"}, "channel", "$1", "subject", "(.+)"),
            "node", "$1", "location", "(.+)"
          )) > 15 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.channel }} has been stopped at {{ $labels.node }} for {{ $value | humanizeDuration }}.'
          runbook_url: docs/how-to/runbook.md#qmgrchannelstopped
      - alert: QmgrChannelHeld
        expr: |
          time() - min by (job, channel) (
            label_replace(qmgr_peer_fact_since_timestamp_seconds{code="blocked"}, "channel", "$1", "subject", "(.+)")
          ) > 15 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.channel }} has had blocked messages for {{ $value | humanizeDuration }}.'
          runbook_url: docs/how-to/runbook.md#qmgrchannelheld
      # A backlog that another fact explains has the alert of that fact.
      - alert: QmgrBacklogOld
        expr: |
          time() - min by (job, node, peer) (
            qmgr_peer_fact_since_timestamp_seconds{code="behind"} unless on (job, instance, peer)
              qmgr_peer_fact_since_timestamp_seconds{code=~"never_seen|offline|unreachable|disconnected|stopped|blocked"}
          ) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} is connected to {{ $labels.peer }}, and yet a message has waited {{ $value | humanizeDuration }}.'
          runbook_url: docs/how-to/runbook.md#qmgrbacklogold
      - alert: QmgrGap
        expr: node:qmgr_gap_messages > 0
        labels: {severity: critical}
        annotations:
          summary: 'A restore may have lost messages to or from {{ $labels.node }}: {{ $value | printf "%.0f" }}.'
          runbook_url: docs/how-to/runbook.md#qmgrgap

  - name: qmgr.queues
    rules:
      - alert: QmgrMessagesOld
        expr: |
          qmgr_queue_oldest_message_age_seconds{kind="local", queue!="DEAD"} > 3600
          or time() - min by (job, node) (
            label_replace(qmgr_peer_fact_since_timestamp_seconds{code="unprocessed"}, "node", "$1", "peer", "(.+)")
          ) unless on (job, node) up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The oldest message in {{ or $labels.queue "a queue" }} on {{ $labels.node }} has waited {{ $value | humanizeDuration }}.'
          runbook_url: docs/how-to/runbook.md#qmgrmessagesold
      - alert: QmgrQueueNearlyFull
        expr: qmgr_queue_depth / qmgr_queue_max_depth > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.queue }} on {{ $labels.node }} is at {{ $value | humanizePercentage }} of its max_depth.'
          runbook_url: docs/how-to/runbook.md#qmgrqueuenearlyfull
      - alert: QmgrMessagesFailed
        expr: node:qmgr_failed_messages > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Failed messages on {{ $labels.node }}: {{ $value | printf "%.0f" }}.'
          runbook_url: docs/how-to/runbook.md#qmgrmessagesfailed
      - alert: QmgrMessagesDead
        expr: node:qmgr_dead_messages > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Messages in DEAD on {{ $labels.node }}: {{ $value | printf "%.0f" }}.'
          runbook_url: docs/how-to/runbook.md#qmgrmessagesdead
      - alert: QmgrMessagesUnrouted
        expr: increase(qmgr_messages_unrouted_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: 'Messages published on {{ $labels.node }} in the last hour matched no route.'
          runbook_url: docs/how-to/runbook.md#qmgrmessagesunrouted

  - name: qmgr.fleet
    rules:
      # Only the managing node has qmgr_peer_info. A shop that is cut off must not report the managing node as missing.
      - alert: QmgrNodeNotSeen
        expr: |
          time() - min by (job, node) (label_replace(
            qmgr_peer_fact_since_timestamp_seconds{code="offline"} and on (job, instance, peer) qmgr_peer_info,
            "node", "$1", "peer", "(.+)"
          )) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} has not been seen for {{ $value | humanizeDuration }}.'
          runbook_url: docs/how-to/runbook.md#qmgrnodenotseen
      - alert: QmgrNodeNeverSeen
        expr: |
          time() - min by (job, node) (label_replace(
            qmgr_peer_fact_since_timestamp_seconds{code="never_seen"} and on (job, instance, peer) qmgr_peer_info,
            "node", "$1", "peer", "(.+)"
          )) > 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} is in the network file, and has never connected.'
          runbook_url: docs/how-to/runbook.md#qmgrnodeneverseen
      # An outage or a stop also makes the backlog unknown, and has an alert of its own.
      - alert: QmgrNodeNotReporting
        expr: |
          time() - min by (job, node) (label_replace(
            qmgr_peer_fact_since_timestamp_seconds{code="backlog_unknown"}
              unless on (job, instance, peer) qmgr_peer_fact_since_timestamp_seconds{code=~"offline|unreachable|stopped"},
            "node", "$1", "peer", "(.+)"
          )) > 15 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: 'No report can come from {{ $labels.node }}, so its backlog has been unknown for {{ $value | humanizeDuration }}.'
          runbook_url: docs/how-to/runbook.md#qmgrnodenotreporting
      - alert: QmgrFileOutdated
        expr: |
          max by (job, node) (label_replace(qmgr_peer_config_current, "node", "$1", "peer", "(.+)")) == 0
            and max by (job, node) (label_replace(qmgr_peer_connected, "node", "$1", "peer", "(.+)")) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} is connected, and does not run the managing node''s file.'
          runbook_url: docs/how-to/runbook.md#qmgrfileoutdated
      # This covers the reported problems and bridges of a node that has no other alert.
      - alert: QmgrNodeHasProblems
        expr: |
          count by (job, node) (label_replace(
            time() - qmgr_peer_fact_since_timestamp_seconds{code=~"problem|bridge"} > 30 * 60,
            "node", "$1", "peer", "(.+)"
          )) unless on (job, node) ALERTS{alertstate="firing", alertname=~"Qmgr.*", alertname!="QmgrNodeHasProblems"}
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: 'Problems in the status of {{ $labels.node }}: {{ $value | printf "%.0f" }}.'
          runbook_url: docs/how-to/runbook.md#qmgrnodehasproblems
