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
      # A key with the scope `read`. The file may be empty while the server has no keys.
      credentials_file: /run/secrets/metrics_key
    # One target a replica, never a load balancer: each replica counts its own requests.
    static_configs:
      - targets: ["batchnorm:8000"]
