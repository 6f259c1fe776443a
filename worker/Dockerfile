# Built by `make images`. BASE is any Debian with Python 3.11 to 3.13, its venv module and headers.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
COPY images/with-mirrors /usr/local/bin/
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    python3 -m venv /opt/uv && with-mirrors /opt/uv/bin/pip install --no-cache-dir uv==0.13.15
ENV PATH=/opt/uv/bin:$PATH UV_NO_CACHE=1
WORKDIR /src
COPY . .
# Unlike `uv sync`, a list takes the locked files from any index. It has one package a line, and is
# cut in three: one layer of 10 GB is slow to pull, and needs 40 GB of disk to build.
RUN uv export --frozen --no-dev --extra worker --no-emit-project --no-annotate --no-header \
        | sed --null-data 's/\\\n//g' >all.txt \
    && mkdir /locked \
    && grep -E '^nvidia-' all.txt >/locked/cuda.txt \
    && grep -E '^(flashinfer|torch|triton|vllm)' all.txt >/locked/engine.txt \
    && grep -vE '^(nvidia-|flashinfer|torch|triton|vllm)' all.txt >/locked/rest.txt
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    with-mirrors uv build --wheel --out-dir /dist

FROM ${BASE}
COPY --from=build /opt/uv/bin/uv /usr/local/bin/with-mirrors /usr/local/bin/
# Triton builds each kernel's launcher with the C compiler. CUDA itself comes in torch's wheels.
# For RDMA, NCCL opens libibverbs and libmlx5, which is one of the providers. OpenShift runs the
# image under a user id of its own choice, in group 0.
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    with-mirrors apt-get update \
    && with-mirrors apt-get install --yes --no-install-recommends gcc libc6-dev \
        libibverbs1 ibverbs-providers \
    && rm -rf /var/cache/apt/* /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --create-home quantcal \
    && chgrp -R 0 /home/quantcal && chmod -R g=u /home/quantcal \
    && python3 -m venv --without-pip /opt/quantcal
# Bytecode is compiled now because a pod's root is read-only.
ENV VIRTUAL_ENV=/opt/quantcal UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /usr/share/quantcal
COPY --from=build /locked/cuda.txt ./
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    with-mirrors uv pip install --no-deps --requirements cuda.txt
COPY --from=build /locked/engine.txt ./
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    with-mirrors uv pip install --no-deps --requirements engine.txt
COPY --from=build /locked/rest.txt ./
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    with-mirrors uv pip install --no-deps --requirements rest.txt
COPY --from=build /dist/*.whl ./
RUN uv pip install --no-deps ./*.whl

# Triton's cache and vLLM's are in the home, where the operator mounts a volume.
ENV PATH=/opt/quantcal/bin:$PATH HOME=/home/quantcal PYTHONUNBUFFERED=1
# torch and vLLM name cache folders after the user, whose id may have no entry in /etc/passwd.
ENV USER=quantcal
# Where NVIDIA's container runtime, or GKE, puts the driver's libraries.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /home/quantcal
USER 1000:1000
ENTRYPOINT ["quantcal"]
