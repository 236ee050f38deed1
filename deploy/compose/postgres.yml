# POSTGRES_PASSWORD=... docker compose -f docker-compose.yml -f deploy/compose/postgres.yml up
# Two stateless replicas on PostgreSQL, behind a proxy on :8000.
services:
  batchnorm:
    environment:
      BN_STORE: postgresql://batchnorm@postgres/batchnorm
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    ports: !reset []
    volumes: !reset []
    deploy:
      replicas: 2
    depends_on:
      postgres:
        condition: service_healthy

  prometheus: # finds each replica by DNS
    command: [--config.file=/etc/prometheus/replicas.yml, --storage.tsdb.path=/prometheus]

  postgres:
    image: postgres:17.5-bookworm
    environment:
      POSTGRES_USER: batchnorm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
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
      - 127.0.0.1:8000:8000
    volumes:
      - ./deploy/compose/nginx.conf:/etc/nginx/conf.d/default.conf:ro
    depends_on: [batchnorm]
    restart: unless-stopped

volumes:
  postgres:
