# One image for the scheduler, the workers and the job. Build it in the repository root:
#   docker build --file deploy/Dockerfile --tag daskmeans:0.2.0 .
FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md ./
COPY daskmeans daskmeans
RUN python -m venv /opt/daskmeans \
    && /opt/daskmeans/bin/pip install --no-cache-dir --constraint requirements.lock ".[all]"

FROM python:3.14-slim
COPY --from=build /opt/daskmeans /opt/daskmeans
# Numba needs a writable cache directory under any user ID.
ENV PATH=/opt/daskmeans/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba
# compose.yaml generates its certificate with the base image's openssl.
RUN openssl version && useradd --uid 1000 --create-home daskmeans
USER 1000
WORKDIR /data
CMD ["daskmeans", "--help"]
