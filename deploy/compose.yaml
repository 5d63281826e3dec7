# A scheduler, workers and one fit on a single host. No port is published: only these containers share the network.
#   DATA_DIRECTORY=/srv/lake SOURCE=points.zarr N_CLUSTERS=64 docker compose --file deploy/compose.yaml run --rm job
name: daskmeans

x-container: &container
  image: daskmeans:0.1.0
  pull_policy: never
  init: true
  user: ${CONTAINER_USER:-1000:1000}
  volumes:
    - ${DATA_DIRECTORY:?Set DATA_DIRECTORY to the absolute path of the directory that holds the source}:/data

services:
  scheduler:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: dask scheduler --host 0.0.0.0 --port 8786 --dashboard-address 127.0.0.1:8787
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8786), 2)"]
      interval: 1m
      start_period: 1m
      start_interval: 1s

  worker:
    <<: *container
    command: >-
      dask worker tcp://scheduler:8786 --nthreads 1 --memory-limit ${WORKER_MEMORY:-2GiB}
      --no-dashboard --dashboard-address 127.0.0.1:0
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
      - --scheduler=tcp://scheduler:8786
    depends_on:
      - worker
