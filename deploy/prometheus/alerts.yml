# Replicas share their layers but not their counters: gauges are merged with max, counters with sum.
groups:
  - name: batchnorm-data
    rules:
      # What pages, once for each incident. While no replica can be scraped it goes on firing, so that a restart does
      # not resolve it.
      - alert: BatchNormIncident
        expr: |
          max by (job, name, id, what) (bn_incident_open)
            or max by (job, name, id, what) (ALERTS{alertname="BatchNormIncident"}) unless on (job) bn_layers
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }}: {{ $labels.what }}"
          description: >-
            `docker compose exec batchnorm bnserve incidents --open --prefix {{ $labels.name }}` says what happened,
            and what to do. Without compose, leave out `docker compose exec batchnorm`.
          link: >-
            {{ or (reReplaceAll "^[$].*|/$" "" $externalLabels.batchnorm_url) "http://127.0.0.1:8000" -}}
            /#/incidents/{{ $labels.id }}

      # The incidents beyond the 200 that have a series of their own. Each replica's counts are compared with its own.
      - alert: BatchNormMoreIncidents
        expr: |
          max by (job, name) (
            bn_incidents_open > on (job, instance, name) count by (job, instance, name) (bn_incident_open)
              or bn_incidents_open > 0 unless on (job, instance, name) bn_incident_open
          ) or max by (job, name) (ALERTS{alertname="BatchNormMoreIncidents"}) unless on (job) bn_layers
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }} has further open incidents"
          description: >-
            `docker compose exec batchnorm bnserve incidents --open --prefix {{ $labels.name }}` says what happened,
            and what to do. Without compose, leave out `docker compose exec batchnorm`.
          # The time makes the link last: it leads to the incident that was open then.
          link: >-
            {{ or (reReplaceAll "^[$].*|/$" "" $externalLabels.batchnorm_url) "http://127.0.0.1:8000" -}}
            /#/incidents?of={{ $labels.name }}&at=
            {{- query "time()" | first | value | printf "%.0f" }}

      # The drift alerts say that it may be time to retrain. Real traffic drifts most of the time, so they do not page.
      # Channels and reasons are not labels: they keep changing, and the alert would start over each time.
      - alert: BatchNormDrift
        expr: max by (job, layer) (bn_drifted) == 1 unless on (job, layer) bn_layer_model_info
        for: 15s
        labels:
          severity: info
        annotations:
          summary: >-
            Layer {{ $labels.layer }} has drifted
            {{- $own := printf "{job=%q, layer=%q}" $labels.job $labels.layer }}
            {{- range $i, $x := printf "max by (channel) (bn_drifted_channel_score%s)" $own | query | sortByLabel "channel" }}
            {{- if $i }},{{ else }} in{{ end }} {{ $x.Labels.channel }}{{ end }}
            {{- range $i, $x := printf "max by (reason) (bn_drifted_channels%s) > 0" $own | query | sortByLabel "reason" }}
            {{- if $i }},{{ else }}:{{ end }} {{ $x.Labels.reason }}{{ end }}
          description: The dashboard shows how, and since when, at /#/layers/{{ $labels.layer }}

      - alert: BatchNormSourceDrift
        expr: |
          max by (job, layer, source) (bn_source_drifted) == 1
            unless on (job, layer) (bn_drifted == 1 or bn_layer_model_info)
        for: 15s
        labels:
          severity: info
        annotations:
          summary: Source {{ $labels.source }} of layer {{ $labels.layer }} has drifted
          description: GET /v1/layers/{{ $labels.layer }}/drift?source={{ $labels.source }} has its channels and reasons.

      # One alert for a model that was put whole, in place of one for each of its layers.
      - alert: BatchNormModelDrift
        expr: max by (job, model) (bn_model_drifted) == 1
        for: 15s
        labels:
          severity: info
        annotations:
          summary: >-
            Model {{ $labels.model }} has drifted
            {{- range printf "max by (kind) (bn_model_drifted{job=%q, model=%q}) == 1" $labels.job $labels.model | query }}:
            {{ .Labels.kind }}{{ end }}
          description: The dashboard shows where at /#/models/{{ $labels.model }}

      - alert: BatchNormModelSourceDrift
        expr: max by (job, model, source) (bn_model_source_drifted) == 1 unless on (job, model) bn_model_drifted == 1
        for: 15s
        labels:
          severity: info
        annotations:
          summary: Source {{ $labels.source }} of model {{ $labels.model }} has drifted
          description: The dashboard shows how, at /#/models/{{ $labels.model }}?source={{ $labels.source }}

      - alert: BatchNormDriftBeyondBudget
        expr: max by (job) (bn_drifted_layers - sum without (layer) (bn_drifted)) > 0
        for: 15s
        labels:
          severity: info
        annotations:
          summary: "Drifted layers without series of their own: {{ $value }}"
          description: GET /v1/drift names them. Raise BN_METRICS_MAX_LAYERS to alert on each.

      - alert: BatchNormRefusedBatches
        expr: |
          sum by (job, layer) (rate(bn_requests_total{operation=~"train|observe|.*infer|.*moments|.*_by_key", status=~"4.."}[5m]))
            / sum by (job, layer) (rate(bn_requests_total{operation=~"train|observe|.*infer|.*moments|.*_by_key"}[5m]))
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

      - alert: BatchNormBlind
        expr: max by (job, instance) (bn_monitor_blind) == 1 unless on (job, instance) bn_store_up == 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot store or judge its traffic"
          description: No incident can open meanwhile. Its log says why, such as a full disk.

      # A target that went while Prometheus was down keeps its last sample for five minutes, so only fresh ones count.
      - alert: BatchNormDown
        expr: up{job="batchnorm"} == 0 and count_over_time(up[1m]) or absent(up{job="batchnorm"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus cannot scrape {{ or $labels.instance $labels.job }}"
          description: The server is down, or it refuses the metrics key. Prometheus's Targets page says which.
