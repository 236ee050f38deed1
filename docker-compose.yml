# The service on :8000, Prometheus on :9090, Alertmanager on :9093 and Grafana on :3000, all on loopback only.
# deploy/compose/ has overrides for CUDA, and for PostgreSQL with two replicas.
name: batchnorm

services:
  batchnorm:
    image: batchnorm-service:local
    build:
      context: .
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    environment:
      BN_API_KEYS: ${BN_API_KEYS:-}
      BN_WORKERS: ${BN_WORKERS:-1}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - layers:/data
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 35s # requests in flight get 30
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    secrets: [metrics_key]
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    ports:
      - 127.0.0.1:9093:9093
    volumes:
      - ./deploy/alertmanager:/etc/alertmanager:ro
    extra_hosts: ["host.docker.internal:host-gateway"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/batchnorm.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

  demo:
    profiles: [demo]
    image: batchnorm-service:local
    pull_policy: never
    command: [demo]
    environment:
      BN_URL: http://batchnorm:8000
      BN_API_KEY: ${BN_API_KEY:-}
    healthcheck:
      disable: true
    depends_on:
      batchnorm:
        condition: service_healthy

secrets:
  metrics_key:
    file: ${METRICS_KEY_FILE:-./deploy/compose/no-key}

volumes:
  layers:
  prometheus:
