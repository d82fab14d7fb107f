# A complete configuration. To add qmgr to an existing Prometheus, copy the rule file and the job.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - qmgr.rules.yml

scrape_configs:
  # The rules match every job whose name starts with qmgr.
  - job_name: qmgr
    # A node serves plain HTTP on loopback, and HTTPS elsewhere. For that:
    # scheme: https
    # tls_config: {ca_file: /etc/prometheus/qmgr-ca.crt}
    static_configs:
      # The managing node reports on all the others, so it is the only target needed. `node` is its name.
      # For a highly available node, list every instance here.
      - targets: ["127.0.0.1:9414"]
        labels: {node: HQ}
    relabel_configs:
      # The rules distinguish nodes by `node`, so a target without one gets its address.
      - source_labels: [node, __address__]
        regex: ";(.+)"
        target_label: node
