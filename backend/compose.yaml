# One process that answers, two that execute runs, and their Postgres.
# Put POSTGRES_PASSWORD and API_KEYS in backend/.env, each from `openssl rand -hex 24`. Then:
#   docker compose --file backend/compose.yaml up --build
name: deerflow-example

x-deerflow: &deerflow
  build:
    context: ..
    dockerfile: backend/Dockerfile
  environment:
    DEERFLOW_DATABASE_URL: postgresql://deerflow@postgres/deerflow
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in backend/.env}
    DEERFLOW_SERVER_API_KEYS: ${API_KEYS:?set it in backend/.env}
    # For lead_agent, if backend/.env has them.
    DEERFLOW_MODEL_NAME: ${MODEL_NAME:-}
    DEERFLOW_MODEL_BASE_URL: ${MODEL_BASE_URL:-}
    DEERFLOW_MODEL_API_KEY: ${MODEL_API_KEY:-}
  depends_on:
    postgres:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: 30s # the drain, and the handing back of what is left

services:
  api:
    <<: *deerflow
    command: [serve, --no-worker]
    ports: ["127.0.0.1:${DEERFLOW_PORT:-2024}:2024"]

  worker:
    <<: *deerflow
    command: [worker, --port, "2024"]
    deploy:
      replicas: 2

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: deerflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in backend/.env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # By TCP, which the server that the image starts to set itself up does not offer.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, deerflow]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  postgres:
