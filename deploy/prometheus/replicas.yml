# In place of prometheus.yml, for two replicas. Each is listed by its name, so one that is gone counts as down.
global:
  scrape_interval: 5s
  evaluation_interval: 5s
  external_labels:
    batchnorm_url: ${BN_URL} # where the alerts' links lead

rule_files:
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: batchnorm
    authorization:
      credentials_file: /run/secrets/metrics_key
    static_configs:
      - targets: ["batchnorm:8000", "batchnorm-2:8000"]
