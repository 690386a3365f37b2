ARG BASE=docker.io/library/python:3.11-slim
# Comma-separated, as in pip's brackets. The extra grpc is always installed.
ARG EXTRAS=onnx

FROM ${BASE} AS build
ARG EXTRAS
COPY pyproject.toml README.md /source/
COPY app /source/app
RUN python3 -m venv /opt/tensorgate \
    && /opt/tensorgate/bin/pip install --no-cache-dir "/source[grpc${EXTRAS:+,$EXTRAS}]"

FROM ${BASE}
ARG EXTRAS
RUN useradd --uid 10001 --home-dir /tmp --no-create-home tensorgate && mkdir /models
# LightGBM's wheel needs the system's OpenMP, which a slim base lacks.
RUN case "$EXTRAS" in *lightgbm*) \
        apt-get update && apt-get install -y --no-install-recommends libgomp1 \
        && rm -r /var/lib/apt/lists/* ;; \
    esac
COPY --from=build /opt/tensorgate /opt/tensorgate
# Caches go under HOME, so /tmp is the only folder that must be writable, whoever the user is.
ENV PATH=/opt/tensorgate/bin:$PATH \
    HOME=/tmp \
    PYTHONUNBUFFERED=1 \
    TENSORGATE_HOST=0.0.0.0 \
    TENSORGATE_HTTP_PORT=8000
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001
EXPOSE 8000 8001
# http.client, because the base has no curl and urllib would obey HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python3", "-c", "\
import http.client, os, sys; \
server = http.client.HTTPConnection('127.0.0.1', int(os.environ['TENSORGATE_HTTP_PORT'])); \
server.request('GET', '/v2/health/ready'); \
sys.exit(server.getresponse().status != 200)"]
ENTRYPOINT ["tensorgate"]
CMD ["serve", "/models", "--grpc-port=8001"]
