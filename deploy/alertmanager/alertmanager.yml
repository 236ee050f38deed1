route:
  receiver: webhook
  # One notification for a layer, however many of its sources drift together.
  group_by: [alertname, job, layer, model]
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h

receivers:
  - name: webhook
    webhook_configs:
      # Put your own receiver here. This one is port 5001 of the machine that runs compose.
      - url: http://host.docker.internal:5001/
        send_resolved: true
