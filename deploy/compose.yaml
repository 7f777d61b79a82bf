# A Prefect server on PostgreSQL, and a worker with h5press. It refuses to start without both passwords:
#   POSTGRES_PASSWORD=... PREFECT_AUTH=name:password DATA=/srv/data docker compose up --build
# POSTGRES_PASSWORD goes into a URL, so use letters and digits. Put a TLS proxy in front of port 4200.
name: h5press

x-image: &image
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  init: true

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set a password for the database}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefect]
      interval: 5s

  server:
    <<: *image
    command: prefect server start --host 0.0.0.0
    environment:
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?set name:password for the Prefect server}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@database/prefect
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_HOME: /prefect
    volumes:
      - server:/prefect
    ports:
      - "4200:4200"
    depends_on:
      database:
        condition: service_healthy
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      start_period: 60s

  worker:
    <<: *image
    command: prefect worker start --pool h5press --type process
    environment:
      PREFECT_API_URL: http://server:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_AUTH}
    volumes:
      - ${DATA:?set the folder of recipes and data}:/data
    depends_on:
      server:
        condition: service_healthy

volumes:
  database:
  server:
