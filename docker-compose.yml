# The service on :8000, Prometheus on :9090, Alertmanager on :9093 and Grafana on :3000, all on loopback only.
# Settings and keys go in .env: see .env.example, and docs/guides/deploying.md.
name: batchnorm

x-server: &server
  image: batchnorm-service:local
  environment:
    BN_STORE: ${BN_STORE:-/data/batchnorm.db}
    BN_API_KEYS_FILE: ${BN_API_KEYS_FILE:+/run/secrets/api_keys}
    BN_METRICS_KEY_FILE: /metrics/metrics_key
    # These come from .env or the shell as they are. BN_API_KEY is for commands that run in the container.
    BN_API_KEY:
    BN_DEVICE:
    BN_WORKERS:
    BN_FUSED_KERNELS:
    BN_PRELOAD:
    BN_HTTP_PROTOCOL:
    BN_API_KEYS:
    BN_ALLOW_NO_KEYS:
    BN_ALLOWED_ORIGINS:
    BN_MAX_BINARY_BYTES:
    BN_MAX_TEXT_BYTES:
    BN_MAX_INFLIGHT_BYTES:
    BN_UPLOAD_TIMEOUT:
    BN_SHUTDOWN_TIMEOUT:
    BN_DRAIN_SECONDS:
    BN_MAX_LAYERS:
    BN_MAX_CHANNELS:
    BN_MAX_SNAPSHOTS:
    BN_RETAIN_VERSIONS:
    BN_RETAIN_SECONDS:
    BN_RETAIN_BYTES:
    BN_IDEMPOTENCY_SECONDS:
    BN_METRICS_MAX_LAYERS:
    BN_METRICS_MAX_CHANNEL_SERIES:
    BN_LOG_LEVEL:
  secrets: [api_keys]
  volumes:
    - layers:/data
    - metrics_key:/metrics
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  stop_grace_period: 10m # ample, since the server itself gives up after BN_SHUTDOWN_TIMEOUT
  restart: unless-stopped

services:
  batchnorm:
    <<: *server
    build:
      context: .
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    ports:
      - ${BN_HOST:-127.0.0.1}:${BN_PORT:-8000}:8000

  # deploy/compose/postgres.yml turns it on. With a name of its own, it can be updated alone, and is missed when gone.
  batchnorm-2:
    <<: *server
    profiles: [postgres-only]
    pull_policy: never

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://127.0.0.1:9090
      - --enable-feature=expand-external-labels
    environment:
      BN_URL: &link ${BN_URL:-http://127.0.0.1:${BN_PORT:-8000}}
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
      - metrics_key:/run/secrets:ro
    depends_on: [batchnorm] # whose user must own the new volume of the key
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://127.0.0.1:9093
    ports:
      - 127.0.0.1:9093:9093
    volumes:
      - ./deploy/alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager # its silences, and what it has sent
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
    command: [demo, --link, *link]
    environment:
      BN_URL: http://batchnorm:8000
      BN_API_KEY:
    healthcheck:
      disable: true
    depends_on:
      batchnorm:
        condition: service_healthy

secrets:
  api_keys:
    file: ${BN_API_KEYS_FILE:-./deploy/compose/no-key}

volumes:
  layers:
  metrics_key:
  prometheus:
  alertmanager:
