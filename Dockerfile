ARG BASE=docker.io/library/python:3.11-slim

FROM ${BASE} AS build
# Comma-separated, as in pip's brackets; empty for none.
ARG EXTRAS=onnx
COPY pyproject.toml README.md /source/
COPY app /source/app
RUN python3 -m venv /opt/tensorgate \
    && /opt/tensorgate/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
RUN useradd --uid 10001 --create-home tensorgate && mkdir /models
COPY --from=build /opt/tensorgate /opt/tensorgate
ENV PATH=/opt/tensorgate/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TENSORGATE_HOST=0.0.0.0 \
    TENSORGATE_HTTP_PORT=8000
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001
EXPOSE 8000
# http.client, because the base has no curl and urllib would obey HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python3", "-c", "\
import http.client, os, sys; \
server = http.client.HTTPConnection('127.0.0.1', int(os.environ['TENSORGATE_HTTP_PORT'])); \
server.request('GET', '/v2/health/ready'); \
sys.exit(server.getresponse().status != 200)"]
ENTRYPOINT ["tensorgate"]
CMD ["serve", "/models"]
