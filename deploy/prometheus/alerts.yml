# Replicas share their layers but not their counters: gauges are merged with max, counters with sum.
groups:
  - name: batchnorm-data
    rules:
      # The channel is not a label: when several drift, the worst keeps changing, and the alert would start over.
      - alert: BatchNormDrift
        expr: max by (job, layer) (bn_drifted) == 1
        for: 15s
        labels:
          severity: warning
        annotations:
          summary: >-
            Layer {{ $labels.layer }} has drifted
            {{- range printf "topk(1, bn_drifted_channel_score{job=%q, layer=%q})" $labels.job $labels.layer | query }}:
            channel {{ .Labels.channel }} is {{ .Value | printf "%.2f" }} σ away{{ end }}
          description: The dashboard shows how, and since when, at /#/layers/{{ $labels.layer }}

      - alert: BatchNormDriftBeyondBudget
        expr: max by (job) (bn_drifted_layers - sum without (layer) (bn_drifted)) > 0
        for: 15s
        labels:
          severity: warning
        annotations:
          summary: "Drifted layers without series of their own: {{ $value }}"
          description: GET /v1/drift names them. Raise BN_METRICS_MAX_LAYERS to alert on each.

      - alert: BatchNormRefusedBatches
        expr: |
          sum by (job, layer) (rate(bn_requests_total{operation=~"train|observe|.*infer|.*moments", status=~"4.."}[5m]))
            / sum by (job, layer) (rate(bn_requests_total{operation=~"train|observe|.*infer|.*moments"}[5m]))
            > 0.05
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the batches
            {{ with $labels.layer }}for layer {{ . }}{{ else }}that reach no single layer{{ end }} are refused
          description: bn_rejected_total has the causes, by error code.

  - name: batchnorm-service
    rules:
      - alert: BatchNormErrors
        expr: |
          sum by (job, instance) (rate(bn_requests_total{status=~"5.."}[5m]))
            / sum by (job, instance) (rate(bn_requests_total[5m]))
            > 0.01
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests"
          description: bn_rejected_total has the causes, by error code; the log explains each internal_error.

      - alert: BatchNormSlowCommits
        expr: histogram_quantile(0.99, sum by (job, instance, le) (rate(bn_commit_duration_seconds_bucket[5m]))) > 0.25
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The slowest 1% of commits on {{ $labels.instance }} take over {{ $value | humanizeDuration }}"
          description: Every write waits for its commit. Check the store's disk and load.

      - alert: BatchNormStoreAway
        expr: bn_store_up == 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store"
          description: Inference goes on from the cache. Writes are refused, and drift is not assessed.

      - alert: BatchNormDown
        expr: up{job="batchnorm"} == 0 or absent(up{job="batchnorm"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus cannot scrape {{ or $labels.instance $labels.job }}"
          description: The server is down, or it refuses the metrics key. Prometheus's Targets page says which.
