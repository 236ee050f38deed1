# In place of prometheus.yml when the name `batchnorm` stands for several replicas: each address becomes a target.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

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
    dns_sd_configs:
      - names: [batchnorm]
        type: A
        port: 8000
        refresh_interval: 10s
