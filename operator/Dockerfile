# Built by `make images`. BASE is any Debian with Python 3.11 to 3.13 and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
COPY images/with-mirrors /usr/local/bin/
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    python3 -m venv /opt/uv && with-mirrors /opt/uv/bin/pip install --no-cache-dir uv==0.13.15
# Bytecode is compiled now because a pod's root is read-only.
ENV PATH=/opt/uv/bin:$PATH VIRTUAL_ENV=/opt/quantcal UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
COPY pyproject.toml uv.lock ./
# Unlike `uv sync`, this takes the locked files from any index.
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    python3 -m venv --without-pip /opt/quantcal \
    && uv export --quiet --frozen --no-dev --extra operator --no-emit-project -o locked.txt \
    && with-mirrors uv pip install --no-deps --requirements locked.txt
COPY . .
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=ca \
    with-mirrors uv pip install --no-deps .

FROM ${BASE}
RUN useradd --uid 1000 --user-group quantcal
COPY --from=build /opt/quantcal /opt/quantcal
ENV PATH=/opt/quantcal/bin:$PATH PYTHONUNBUFFERED=1
USER 1000:1000
ENTRYPOINT ["quantcal-operator"]
