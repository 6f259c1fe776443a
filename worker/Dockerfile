# From the root of the repository: docker build -f worker/Dockerfile -t quantcal-worker:0.1.0 .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN pip install --no-cache-dir uv==0.13.15
# Bytecode is compiled now because a pod's root is read-only.
ENV UV_PROJECT_ENVIRONMENT=/opt/quantcal UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
COPY pyproject.toml uv.lock README.md ./
RUN uv sync --frozen --no-dev --extra worker --no-install-project
COPY api api
COPY operator operator
COPY worker worker
RUN uv sync --frozen --no-dev --extra worker --no-editable

FROM ${BASE}
# Triton builds each kernel's launcher with the C compiler. CUDA itself comes in torch's wheels.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --user-group --create-home quantcal
COPY --from=build /opt/quantcal /opt/quantcal
ENV PATH=/opt/quantcal/bin:$PATH PYTHONUNBUFFERED=1
# Where NVIDIA's container runtime, or GKE, puts the driver's libraries.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /home/quantcal
USER 1000:1000
ENTRYPOINT ["quantcal"]
