route:
  receiver: webhook
  # One notification for each incident.
  group_by: [alertname, job, name, id, layer, model]
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    # Drift is a gauge for retraining. To hear of it, give this route a receiver that wakes nobody.
    - matchers: [severity="info"]
      receiver: nobody

receivers:
  - name: webhook
    webhook_configs:
      # Put your own receiver here. This one is port 5001 of the machine that runs compose.
      - url: http://host.docker.internal:5001/
        send_resolved: true
  - name: nobody
