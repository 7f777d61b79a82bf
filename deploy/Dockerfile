FROM python:3.14-slim
RUN apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /src/
COPY src /src/src
COPY flows /src/flows
COPY tasks /src/tasks
RUN pip install --no-cache-dir "/src[text]"
ENV PREFECT_SERVER_ANALYTICS_ENABLED=false DO_NOT_TRACK=1
