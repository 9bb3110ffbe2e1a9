# The example project on deerflow-threads. Build it from the root of the checkout:
#   docker build --file backend/Dockerfile --tag deerflow-example .
FROM python:3.11-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

WORKDIR /usr/src/deerflow-threads
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
COPY deerflow deerflow
COPY deerflow_cli deerflow_cli
COPY deerflow_gateway deerflow_gateway
COPY deerflow_testing deerflow_testing
RUN pip install --constraint constraints.txt '.[postgres]'

# For a project of your own, `deerflow dockerfile` writes the file.
WORKDIR /srv/project
COPY backend/langgraph.json ./
COPY backend/example example

RUN useradd --uid 10001 --create-home deerflow && install --directory --owner deerflow /data
USER 10001
# Without another database, threads are kept in this volume.
VOLUME /data
ENV DEERFLOW_DATABASE_URL=sqlite:////data/threads.db DEERFLOW_SERVER_HOST=0.0.0.0 \
  DEERFLOW_SERVER_PORT=2024

EXPOSE 2024
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
  CMD ["python", "-c", "import os, urllib.request as r; r.urlopen(f\"http://127.0.0.1:{os.environ['DEERFLOW_SERVER_PORT']}/ready\")"]
ENTRYPOINT ["deerflow"]
CMD ["serve"]
