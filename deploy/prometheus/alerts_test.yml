# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml
evaluation_interval: 15s

tests:
  - name: an incident is one alert for two replicas, lasts while no replica answers, and ends
    interval: 15s
    external_labels: { batchnorm_url: https://tools.example/bn }
    input_series:
      - series: 'bn_incident_open{job="batchnorm", instance="a", name="eta", id="1f", what="oslo: {{ km }} missing"}'
        values: _ 1 stale _ 1 stale
      - series: 'bn_incident_open{job="batchnorm", instance="b", name="eta", id="1f", what="oslo: {{ km }} missing"}'
        values: _ 1 stale
      - { series: 'bn_incidents_open{job="batchnorm", instance="a", name="eta"}', values: 0 1 stale _ 1 0 }
      - { series: 'bn_incidents_open{job="batchnorm", instance="b", name="eta"}', values: 0 1 stale }
      - { series: 'bn_layers{job="batchnorm", instance="a"}', values: 2 2 stale _ 2 2 }
    alert_rule_test:
      - { eval_time: 0s, alertname: BatchNormIncident }
      - eval_time: 15s
        alertname: BatchNormIncident
        exp_alerts: &incident
          - exp_labels: { job: batchnorm, name: eta, id: 1f, what: "oslo: {{ km }} missing", severity: critical }
            exp_annotations:
              summary: "eta: oslo: {{ km }} missing"
              description: &where >-
                `docker compose exec batchnorm bnserve incidents --open --prefix eta` says what happened,
                and what to do. Without compose, leave out `docker compose exec batchnorm`.
              link: https://tools.example/bn/#/incidents/1f
      - { eval_time: 15s, alertname: BatchNormMoreIncidents }
      - { eval_time: 45s, alertname: BatchNormIncident, exp_alerts: *incident }
      - { eval_time: 60s, alertname: BatchNormIncident, exp_alerts: *incident }
      - { eval_time: 1m15s, alertname: BatchNormIncident }

  - name: incidents without a series of their own still page
    interval: 15s
    input_series:
      - { series: 'bn_incident_open{job="batchnorm", instance="a", name="eta", id="1f"}', values: _ 1 1 1 }
      - { series: 'bn_incidents_open{job="batchnorm", instance="a", name="eta"}', values: 1 1 2 1 }
      - { series: 'bn_incidents_open{job="batchnorm", instance="a", name="calm"}', values: 0x3 }
      - { series: 'bn_layers{job="batchnorm", instance="a"}', values: 2x3 }
    alert_rule_test:
      - eval_time: 0s
        alertname: BatchNormMoreIncidents
        exp_alerts:
          - exp_labels: &more { job: batchnorm, name: eta, severity: critical }
            exp_annotations:
              summary: eta has further open incidents
              description: *where
              link: http://127.0.0.1:8000/#/incidents?of=eta&at=0
      - { eval_time: 15s, alertname: BatchNormMoreIncidents }
      - eval_time: 30s
        alertname: BatchNormMoreIncidents
        exp_alerts:
          - exp_labels: *more
            exp_annotations:
              summary: eta has further open incidents
              description: *where
              link: http://127.0.0.1:8000/#/incidents?of=eta&at=30
      - { eval_time: 45s, alertname: BatchNormMoreIncidents }

  - name: drift is one alert for two replicas, names channels and reasons, survives a change of channel, and ends
    interval: 15s
    input_series:
      - { series: 'bn_drifted{job="batchnorm", instance="a", layer="eta"}', values: 0 1 1 1 0 }
      - { series: 'bn_drifted{job="batchnorm", instance="b", layer="eta"}', values: 0 1 1 1 0 }
      - { series: 'bn_drifted{job="batchnorm", instance="a", layer="calm"}', values: 0x4 }
      - { series: 'bn_drifted_layers{job="batchnorm", instance="a"}', values: 0 1 1 1 0 }
      - series: 'bn_drifted_channel_score{job="batchnorm", instance="a", layer="eta", channel="speed"}'
        values: _ 0.9 1.5 stale
      - series: 'bn_drifted_channel_score{job="batchnorm", instance="a", layer="eta", channel="distance"}'
        values: _ _ _ 2 stale
      - series: 'bn_drifted_channel_score{job="batchnorm", instance="b", layer="eta", channel="tip"}'
        values: _ 0 0 stale
      - { series: 'bn_drifted_channels{job="batchnorm", instance="a", layer="eta", reason="mean"}', values: 0 1 1 1 0 }
      - { series: 'bn_drifted_channels{job="batchnorm", instance="a", layer="eta", reason="missing"}', values: 0 1 1 0 0 }
    alert_rule_test:
      - { eval_time: 15s, alertname: BatchNormDrift }
      - eval_time: 30s
        alertname: BatchNormDrift
        exp_alerts:
          - exp_labels: { job: batchnorm, layer: eta, severity: info }
            exp_annotations:
              summary: "Layer eta has drifted in speed, tip: mean, missing"
              description: The dashboard shows how, and since when, at /#/layers/eta
      - eval_time: 45s
        alertname: BatchNormDrift
        exp_alerts:
          - exp_labels: { job: batchnorm, layer: eta, severity: info }
            exp_annotations:
              summary: "Layer eta has drifted in distance: mean"
              description: The dashboard shows how, and since when, at /#/layers/eta
      - { eval_time: 45s, alertname: BatchNormDriftBeyondBudget }
      - { eval_time: 1m, alertname: BatchNormDrift }

  - name: a source alerts only while its layer as a whole does not
    interval: 15s
    input_series:
      - { series: 'bn_drifted{job="batchnorm", instance="a", layer="eta"}', values: 0 0 0 1 }
      - { series: 'bn_source_drifted{job="batchnorm", instance="a", layer="eta", source="oslo"}', values: 1x3 }
      - { series: 'bn_source_drifted{job="batchnorm", instance="a", layer="eta", source="rome"}', values: 0x3 }
    alert_rule_test:
      - eval_time: 30s
        alertname: BatchNormSourceDrift
        exp_alerts:
          - exp_labels: { job: batchnorm, layer: eta, source: oslo, severity: info }
            exp_annotations:
              summary: Source oslo of layer eta has drifted
              description: GET /v1/layers/eta/drift?source=oslo has its channels and reasons.
      - { eval_time: 45s, alertname: BatchNormSourceDrift }

  - name: the label budgets hide no drift
    interval: 15s
    input_series:
      - { series: 'bn_drifted{job="batchnorm", instance="a", layer="eta"}', values: 1x4 }
      - { series: 'bn_drifted_layers{job="batchnorm", instance="a"}', values: 3x4 }
    alert_rule_test:
      - eval_time: 30s
        alertname: BatchNormDrift
        exp_alerts:
          - exp_labels: { job: batchnorm, layer: eta, severity: info }
            exp_annotations:
              summary: Layer eta has drifted
              description: The dashboard shows how, and since when, at /#/layers/eta
      - eval_time: 30s
        alertname: BatchNormDriftBeyondBudget
        exp_alerts:
          - exp_labels: { job: batchnorm, severity: info }
            exp_annotations:
              summary: "Drifted layers without series of their own: 2"
              description: GET /v1/drift names them. Raise BN_METRICS_MAX_LAYERS to alert on each.

  - name: refused batches count across replicas; a few of them, and refused reads, do not alert
    interval: 1m
    input_series:
      - { series: 'bn_requests_total{job="batchnorm", instance="a", layer="eta", operation="train", status="422"}', values: 0+20x10 }
      - { series: 'bn_requests_total{job="batchnorm", instance="b", layer="eta", operation="infer", status="200"}', values: 0+80x10 }
      - { series: 'bn_requests_total{job="batchnorm", instance="a", layer="calm", operation="infer", status="422"}', values: 0+1x10 }
      - { series: 'bn_requests_total{job="batchnorm", instance="a", layer="calm", operation="infer", status="200"}', values: 0+99x10 }
      - { series: 'bn_requests_total{job="batchnorm", instance="a", layer="calm", operation="get_snapshot", status="404"}', values: 0+99x10 }
      - { series: 'bn_requests_total{job="batchnorm", instance="a", operation="v2_infer", status="404"}', values: 0+5x10 }
    alert_rule_test:
      - { eval_time: 2m, alertname: BatchNormRefusedBatches }
      - eval_time: 6m
        alertname: BatchNormRefusedBatches
        exp_alerts:
          - exp_labels: { job: batchnorm, layer: eta, severity: warning }
            exp_annotations:
              summary: 20% of the batches for layer eta are refused
              description: bn_rejected_total has the causes, by error code.
          - exp_labels: { job: batchnorm, severity: warning }
            exp_annotations:
              summary: 100% of the batches that reach no single layer are refused
              description: bn_rejected_total has the causes, by error code.
      - { eval_time: 6m, alertname: BatchNormErrors }

  - name: errors and slow commits name the replica
    interval: 1m
    input_series:
      - { series: 'bn_requests_total{job="batchnorm", instance="a", operation="train", status="503"}', values: 0+10x15 }
      - { series: 'bn_requests_total{job="batchnorm", instance="a", operation="train", status="200"}', values: 0+90x15 }
      - { series: 'bn_requests_total{job="batchnorm", instance="b", operation="train", status="503"}', values: 0+1x15 }
      - { series: 'bn_requests_total{job="batchnorm", instance="b", operation="train", status="200"}', values: 0+999x15 }
      - { series: 'bn_commit_duration_seconds_bucket{job="batchnorm", instance="a", le="0.25"}', values: 0+97x15 }
      - { series: 'bn_commit_duration_seconds_bucket{job="batchnorm", instance="a", le="1.0"}', values: 0+100x15 }
      - { series: 'bn_commit_duration_seconds_bucket{job="batchnorm", instance="a", le="+Inf"}', values: 0+100x15 }
      - { series: 'bn_commit_duration_seconds_bucket{job="batchnorm", instance="b", le="0.25"}', values: 0+100x15 }
      - { series: 'bn_commit_duration_seconds_bucket{job="batchnorm", instance="b", le="+Inf"}', values: 0+100x15 }
    alert_rule_test:
      - eval_time: 6m
        alertname: BatchNormErrors
        exp_alerts:
          - exp_labels: { job: batchnorm, instance: a, severity: critical }
            exp_annotations:
              summary: a fails 10% of its requests
              description: bn_rejected_total has the causes, by error code; the log explains each internal_error.
      - { eval_time: 5m, alertname: BatchNormSlowCommits }
      - eval_time: 10m
        alertname: BatchNormSlowCommits
        exp_alerts:
          - exp_labels: { job: batchnorm, instance: a, severity: warning }
            exp_annotations:
              summary: The slowest 1% of commits on a take over 750ms
              description: Every write waits for its commit. Check the store's disk and load.

  - name: an outage alerts, a restart does not
    interval: 15s
    input_series:
      - { series: 'up{job="batchnorm", instance="a"}', values: 1 0x8 }
      - { series: 'up{job="batchnorm", instance="b"}', values: 1x3 0 0 1x3 }
      - { series: 'up{job="batchnorm", instance="gone while Prometheus was down"}', values: 0 }
      - { series: 'up{job="another", instance="c"}', values: 0x9 }
      - { series: 'bn_store_up{job="batchnorm", instance="b"}', values: 1 0 1x3 0 0 0 }
    alert_rule_test:
      - eval_time: 75s
        alertname: BatchNormDown
        exp_alerts:
          - exp_labels: { job: batchnorm, instance: a, severity: critical }
            exp_annotations:
              summary: Prometheus cannot scrape a
              description: The server is down, or it refuses the metrics key. Prometheus's Targets page says which.
      - { eval_time: 15s, alertname: BatchNormStoreAway }
      - eval_time: 2m
        alertname: BatchNormStoreAway
        exp_alerts:
          - exp_labels: { job: batchnorm, instance: b, severity: critical }
            exp_annotations:
              summary: b cannot reach its store
              description: Inference goes on from the cache. Writes are refused, and drift is not assessed.

  - name: blindness pages, unless the store's outage does
    interval: 15s
    input_series:
      - { series: 'bn_monitor_blind{job="batchnorm", instance="a", task="storing"}', values: 0 1x8 }
      - { series: 'bn_monitor_blind{job="batchnorm", instance="a", task="judging"}', values: 0 1x8 }
      - { series: 'bn_monitor_blind{job="batchnorm", instance="b", task="judging"}', values: 0 1x8 }
      - { series: 'bn_store_up{job="batchnorm", instance="a"}', values: 1x9 }
      - { series: 'bn_store_up{job="batchnorm", instance="b"}', values: 0x9 }
    alert_rule_test:
      - { eval_time: 30s, alertname: BatchNormBlind }
      - eval_time: 90s
        alertname: BatchNormBlind
        exp_alerts:
          - exp_labels: { job: batchnorm, instance: a, severity: critical }
            exp_annotations:
              summary: a cannot store or judge its traffic
              description: No incident can open meanwhile. Its log says why, such as a full disk.

  - name: no target at all is an outage too
    interval: 15s
    alert_rule_test:
      - eval_time: 2m
        alertname: BatchNormDown
        exp_alerts:
          - exp_labels: { job: batchnorm, severity: critical }
            exp_annotations:
              summary: Prometheus cannot scrape batchnorm
              description: The server is down, or it refuses the metrics key. Prometheus's Targets page says which.

  - name: a whole model raises one alert in place of its layers'
    interval: 5s
    input_series:
      - {series: 'bn_drifted{job="batchnorm", instance="a", layer="net.bn1"}', values: 1x10}
      - {series: 'bn_source_drifted{job="batchnorm", instance="a", layer="eye.bn1", source="cam7"}', values: 1x10}
      - {series: 'bn_layer_model_info{job="batchnorm", instance="a", layer="net.bn1", model="net"}', values: 1x10}
      - {series: 'bn_layer_model_info{job="batchnorm", instance="a", layer="eye.bn1", model="eye"}', values: 1x10}
      - {series: 'bn_model_drifted{job="batchnorm", instance="a", model="net", kind="input"}', values: 1x10}
      - {series: 'bn_model_source_drifted{job="batchnorm", instance="a", model="net", source="cam1"}', values: 1x10}
      - {series: 'bn_model_source_drifted{job="batchnorm", instance="a", model="eye", source="cam7"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 40s, alertname: BatchNormDrift, exp_alerts: []}
      - {eval_time: 40s, alertname: BatchNormSourceDrift, exp_alerts: []}
      - eval_time: 40s
        alertname: BatchNormModelDrift
        exp_alerts:
          - exp_labels: {severity: info, job: batchnorm, model: net}
            exp_annotations:
              summary: "Model net has drifted: input"
              description: The dashboard shows where at /#/models/net
      - eval_time: 40s
        alertname: BatchNormModelSourceDrift
        exp_alerts:
          - exp_labels: {severity: info, job: batchnorm, model: eye, source: cam7}
            exp_annotations:
              summary: Source cam7 of model eye has drifted
              description: The dashboard shows how, at /#/models/eye?source=cam7
