# Needs only Python 3.11 to 3.13, make and a C compiler. Everything else is installed on demand.

UV_VERSION := 0.13.15
UV := .tools/uv/bin/uv
BIN := .venv/bin
PYTEST := $(BIN)/pytest

# For `make images` and `make push`. BASE=debootstrap makes a base where none can be pulled.
BUILDER ?= $(if $(shell command -v buildah),buildah,docker)
BASE ?= python:3.11-slim-bookworm
REGISTRY ?= localhost
TAG ?= $(shell sed -n 's/^appVersion: //p' helm/quantcal/Chart.yaml)
BASE_IMAGE := $(if $(filter debootstrap,$(BASE)),localhost/quantcal-base:bookworm,$(BASE))
image = $(REGISTRY)/quantcal-$(1):$(TAG)

# Without compiled files, each import of vLLM takes over a minute.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint test-quick test-browser test-engine test-cluster test-kueue test-gpu format
.PHONY: test-storage test-queue-1 test-queue-2 test-slow test-families test-install test-images
.PHONY: images operator-image worker-image base-image push chart

setup: .venv/.installed

$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv==$(UV_VERSION)

.venv/.installed: pyproject.toml uv.lock | $(UV)
	$(UV) sync --locked --all-extras --compile-bytecode
	touch $@

demo: setup
	$(BIN)/quantcal run --overwrite examples/laptop/job.yaml

# Two queues of about the same length, one for each of two cores.
test: setup
	$(MAKE) -j2 --keep-going --output-sync test-queue-1 test-queue-2

test-queue-1:
	$(MAKE) -j1 lint test-gpu test-engine

test-queue-2:
	$(MAKE) -j1 test-quick test-browser test-storage test-cluster

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each tier has a process of its own, because vLLM and Triton choose a device when imported.
test-quick: setup
	$(PYTEST) tests/unit --numprocesses 2 --dist loadfile

test-browser: setup
	$(PYTEST) tests/browser

test-storage: setup
	$(PYTEST) tests/storage

test-engine: setup
	$(PYTEST) tests/engine

test-cluster: setup
	$(PYTEST) tests/cluster

# Not part of `make test`: it repeats kinds of check that the other tiers make, at a higher cost.
test-slow: setup
	$(PYTEST) tests/slow
	$(PYTEST) tests/cluster -m slow

# Not part of `make test`, which runs three of the families.
test-families: setup
	$(PYTEST) tests/families
	$(PYTEST) tests/unit -m slow --numprocesses 2

# Not part of `make test`: building Kueue takes over 10 CPU-minutes.
test-kueue: setup
	$(PYTEST) tests/cluster -m kueue

test-gpu: setup
	$(PYTEST) tests/gpu

# Not part of `make test`: it installs the package three times, and runs the main job twice.
test-install: setup
	$(PYTEST) tests/packaging

# Not part of `make test`: it builds the images, and needs 40 GB of disk.
test-images: setup images
	QUANTCAL_BUILDER=$(BUILDER) QUANTCAL_IMAGES='$(call image,{part})' \
		$(PYTEST) tests/cluster/jobs/test_images.py

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

images: operator-image worker-image

operator-image worker-image: %-image: base-image
	images/build.sh $(BUILDER) --build-arg=BASE=$(BASE_IMAGE) --file=$*/Dockerfile \
		--tag=$(call image,$*) .

base-image:
ifeq ($(BASE),debootstrap)
	images/debootstrap.sh $(BUILDER) $(BASE_IMAGE)
endif

ifneq ($(filter push chart,$(MAKECMDGOALS)),)
ifeq ($(REGISTRY),localhost)
$(error name a registry, such as REGISTRY=registry.example.com/ml)
endif
endif

push: images
	$(BUILDER) push $(call image,operator)
	$(BUILDER) push $(call image,worker)

# A chart whose default images are those of `make push`.
chart:
	rm -rf dist/chart
	mkdir -p dist
	cp -r helm/quantcal dist/chart
	sed -i 's|repository: quantcal-|repository: $(REGISTRY)/quantcal-|' dist/chart/values.yaml
	helm package dist/chart --app-version=$(TAG) --destination=dist
