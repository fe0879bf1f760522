# A whole installation on one machine. docs/operating.md says how to use it, and what of it was tested.
# The passwords are for trying it out: every port is on loopback.
name: shardmill

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: shardmill
  AWS_SECRET_ACCESS_KEY: shardmill-local

x-environment: &environment
  <<: *credentials
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_EC2_METADATA_DISABLED: "true"
  PREFECT_API_URL: http://prefect:4200/api
  DASK_DISTRIBUTED__DASHBOARD__LINK: http://127.0.0.1:8787/status
  DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES: "1"
  DASK_DISTRIBUTED__WORKER__MEMORY__TARGET: "False"
  DASK_DISTRIBUTED__WORKER__MEMORY__SPILL: "False"
  DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE: "False"

x-shardmill: &shardmill
  build: {context: .., dockerfile: docker/Dockerfile}
  init: true
  restart: unless-stopped
  environment: *environment

x-often: &often {interval: 5s, timeout: 10s, retries: 24}

services:
  postgres:
    image: postgres:18-alpine
    restart: unless-stopped
    environment: {POSTGRES_USER: prefect, POSTGRES_PASSWORD: prefect-local, POSTGRES_DB: prefect}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      <<: *often
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, prefect]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: >-
      server -s3 -s3.port=8333 -s3.port.iceberg=0 -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=0.0.0.0
      -master.volumeSizeLimitMB=1024 -volume.max=0 -master.telemetry=false
    environment: *credentials
    volumes: [s3:/data]
    ports: ["127.0.0.1:8333:8333"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  prefect:
    <<: *shardmill
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:prefect-local@postgres:5432/prefect
      PREFECT_SERVER_UI_API_URL: /api
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]

  prefect-worker:
    <<: *shardmill
    command: prefect worker start --pool shardmill --type process --with-healthcheck
    environment:
      <<: *environment
      PREFECT_WORKER_WEBSERVER_HOST: 127.0.0.1
      PREFECT_WORKER_WEBSERVER_PORT: "8081"
    volumes: ["../deployments:/deployments:ro"]
    depends_on:
      prefect: {condition: service_healthy}
      s3: {condition: service_healthy}
      dask-scheduler: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8081/health')"]

  dask-scheduler:
    <<: *shardmill
    command: dask scheduler --host 0.0.0.0 --port 8786 --dashboard-address 0.0.0.0:8787
    ports: ["127.0.0.1:8787:8787"]
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8787/health')"]

  dask-worker:
    <<: *shardmill
    command: dask worker tcp://dask-scheduler:8786 --nthreads 1 --memory-limit 1GiB --dashboard-address 127.0.0.1:8790
    deploy:
      replicas: 2
      resources:
        limits: {memory: 1280M}  # the worker's budget, and room for its nanny
    depends_on:
      dask-scheduler: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8790/health')"]

volumes:
  postgres:
  s3:
