# A scheduler, workers and one fit on a single host.
#   DATA_DIRECTORY=/srv/lake SOURCE=points.zarr N_CLUSTERS=64 docker compose --file deploy/compose.yaml run --rm job
name: daskmeans

x-container: &container
  image: daskmeans:0.2.0
  pull_policy: never
  init: true
  user: ${CONTAINER_USER:-1000:1000}
  volumes:
    - ${DATA_DIRECTORY:?Set DATA_DIRECTORY to the absolute path of the directory that holds the source}:/data
    - credentials:/credentials
  # The host's users can reach the containers' ports, so every connection needs the scheduler's own certificate.
  environment:
    DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
    DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /credentials/tls.pem
    DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /credentials/tls.pem
    DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /credentials/tls.pem
    DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /credentials/tls.pem
    DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES: "[]"
    DASK_DISTRIBUTED__WORKER__HTTP__ROUTES: "[]"

volumes:
  credentials: # in memory, until the last container stops
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1m,mode=1777"}

services:
  scheduler:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - sh
      - -c
      - >-
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365 -subj /CN=daskmeans
        -keyout /credentials/tls.pem -out /credentials/tls.pem
        && exec dask scheduler --protocol tls --host 0.0.0.0 --port 8786 --preload daskmeans.cli.tls
        --no-dashboard --dashboard-address 127.0.0.1:0
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8786), 2)"]
      interval: 1m
      start_period: 1m
      start_interval: 1s

  worker:
    <<: *container
    command: >-
      dask worker tls://scheduler:8786 --nthreads 1 --memory-limit ${WORKER_MEMORY:-2GiB}
      --preload daskmeans.cli.tls --preload-nanny daskmeans.cli.tls --no-dashboard --dashboard-address 127.0.0.1:0
    deploy:
      replicas: ${WORKERS:-2}
    restart: on-failure
    depends_on:
      scheduler:
        condition: service_healthy

  job:
    <<: *container
    command:
      - daskmeans
      - fit
      - ${SOURCE:-points.zarr}
      - --n-clusters=${N_CLUSTERS:-64}
      - --model=model.npz
      - --labels=labels.zarr
      - --checkpoint=checkpoint.npz
      - --overwrite # A resumed job may already have saved the model.
      - --scheduler=tls://scheduler:8786
    depends_on:
      - worker
