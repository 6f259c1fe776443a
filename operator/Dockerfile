# From the root of the repository: docker build -f operator/Dockerfile -t quantcal-operator:0.1.0 .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN pip install --no-cache-dir uv==0.13.15
# Bytecode is compiled now because a pod's root is read-only.
ENV UV_PROJECT_ENVIRONMENT=/opt/quantcal UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
COPY pyproject.toml uv.lock README.md ./
RUN uv sync --frozen --no-dev --extra operator --no-install-project
COPY api api
COPY operator operator
COPY worker worker
RUN uv sync --frozen --no-dev --extra operator --no-editable

FROM ${BASE}
RUN useradd --uid 1000 --user-group quantcal
COPY --from=build /opt/quantcal /opt/quantcal
ENV PATH=/opt/quantcal/bin:$PATH PYTHONUNBUFFERED=1
USER 1000:1000
ENTRYPOINT ["quantcal-operator"]
