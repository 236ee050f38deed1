# Two stateless replicas on PostgreSQL, behind a proxy on :8000. COMPOSE_FILE in .env adds this file.
x-replica: &replica
  environment:
    BN_STORE: ${BN_STORE:-postgresql://batchnorm@postgres/batchnorm}
    PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
  depends_on:
    postgres:
      condition: service_healthy

services:
  batchnorm:
    <<: *replica
    ports: !reset []
    volumes: &volumes
      - layers:/data:ro # so that a BN_STORE that still names a SQLite file fails, and is not served

  batchnorm-2:
    <<: *replica
    profiles: !reset []
    volumes: *volumes

  prometheus:
    volumes:
      - ./deploy/prometheus/replicas.yml:/etc/prometheus/prometheus.yml:ro

  demo:
    environment:
      BN_URL: http://proxy:8000
    depends_on: [proxy]

  postgres:
    image: postgres:17.5-bookworm
    environment:
      POSTGRES_USER: batchnorm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, batchnorm]
      interval: 2s
      retries: 30
    restart: unless-stopped

  proxy:
    image: nginx:1.28.0-alpine
    ports:
      - ${BN_HOST:-127.0.0.1}:${BN_PORT:-8000}:8000
    volumes:
      - ./deploy/compose/nginx.conf:/etc/nginx/conf.d/default.conf:ro
    depends_on: [batchnorm, batchnorm-2]
    restart: unless-stopped

volumes:
  postgres:
