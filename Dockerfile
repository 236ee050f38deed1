# Any base with python3 (3.11 or later) and its venv module will do.
ARG BASE_IMAGE=python:3.12-slim-bookworm

FROM ${BASE_IMAGE} AS build
# The default torch build carries CUDA. An index of CPU-only builds makes the image several GB smaller.
ARG TORCH_INDEX_URL=
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/batchnorm
WORKDIR /source
COPY requirements/runtime.txt .
RUN /opt/batchnorm/bin/pip install ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} -r runtime.txt
COPY pyproject.toml README.md ./
COPY bn_cli bn_cli
COPY bn_client bn_client
COPY bn_core bn_core
COPY bn_engine bn_engine
COPY bn_tables bn_tables
COPY service service
RUN /opt/batchnorm/bin/pip install --no-deps .

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --no-create-home batchnorm && install -d -o batchnorm /data /metrics /var/cache/batchnorm
COPY --from=build /opt/batchnorm /opt/batchnorm
ENV PATH=/opt/batchnorm/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/batchnorm \
    BN_HOST=0.0.0.0 \
    BN_STORE=/data/batchnorm.db
USER 10001
WORKDIR /data
# On another kind of processor than the builder's, the first start compiles the kernels again.
RUN python3 -m bn_engine.warmup
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=3s --start-period=60s CMD ["python3", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('BN_PORT') or 8000)); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["bnserve"]
CMD ["serve"]
