apiVersion: 1

providers:
  - name: batchnorm
    type: file
    options:
      path: /etc/grafana/dashboards
