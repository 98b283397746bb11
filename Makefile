PYTHON ?= python3
BIN := .venv/bin
PACKAGES := debian-archive-keyring e2fsprogs curl git iproute2 mmdebstrap nftables python3-venv qemu-system-x86 \
	skopeo squashfs-tools uidmap umoci
export PATH := $(PATH):$(CURDIR)/$(BIN)
AS_ROOT := scripts/as-root
WITH_KVM := $(BIN)/python -m tests.kvm_host.run
PYTEST = $(BIN)/pytest -q --durations 10 --slow $(SLOW)
ON_FIRECRACKER = $(WITH_KVM) -m pytest -q --durations 10 --slow $(SLOW) --lane firecracker
TOOLS := $(addprefix $(BIN)/,actionlint vault weed helm kube-apiserver etcd configurable-http-proxy micromamba)
SLOW := skip
ROWS :=
# `make quick` runs in two halves, side by side.
ONE_HALF := $(addprefix tests/,bridge cli daemon server)
NOT_QUICK := tests/end_to_end tests/daemon/test_every_await.py

.PHONY: run lab quick test test-all bench bench-short lint check-bundle bytecode packages test-packages test-images

run: .venv/product
	$(BIN)/space-kernels setup
	$(BIN)/space-kernels run examples/tour.ipynb

lab: .venv/lab
	$(BIN)/space-kernels setup
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) examples/tour.ipynb

quick: lint bytecode $(TOOLS)
	$(AS_ROOT) scripts/in-parallel '$(PYTEST) $(ONE_HALF) $(NOT_QUICK:%=--ignore %)' \
		'$(PYTEST) tests $(ONE_HALF:%=--ignore %) $(NOT_QUICK:%=--ignore %)'

test:
	$(MAKE) --jobs --output-sync test-images test-packages bytecode $(TOOLS) lint check-bundle
	$(AS_ROOT) scripts/in-parallel '$(PYTEST) --lane qemu' '$(PYTEST)' '$(ON_FIRECRACKER)'

test-all:
	$(MAKE) test SLOW=also

bench: bytecode test-images
	$(AS_ROOT) rm -f .cache/results/bench-*
	$(AS_ROOT) $(BIN)/python -m tests.bench --lane process $(ROWS)
	$(AS_ROOT) $(BIN)/python -m tests.bench --lane qemu $(ROWS)
	$(AS_ROOT) $(WITH_KVM) -m tests.bench --lane firecracker $(ROWS)
	$(AS_ROOT) $(BIN)/python -m tests.bench.chart

bench-short:
	$(MAKE) bench ROWS=short

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-bundle: .venv/dev $(BIN)/node
	scripts/build-lab --check

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile all of it again.
bytecode: .venv/dev
	$(BIN)/python -m compileall -q space_kernels guest tests

test-images: .venv/product
	scripts/in-parallel '$(BIN)/python -m tests.support.libraries' '$(BIN)/python -m tests.kvm_host.parts'

packages:
	@scripts/install-packages $(PACKAGES)

test-packages: | packages
	@scripts/install-packages chromium libatomic1 libpam-modules openssl systemd

.venv/product: pyproject.toml | packages
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "This needs Python 3.11 or later, on Debian 12 or 13, or Ubuntu 24.04 or later.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(TOOLS) $(BIN)/node: | .venv/product
	flock .venv scripts/install-tool $@

.venv/lab: .venv/product lab/bundle/package.json
	$(BIN)/pip install --quiet --editable '.[lab]'
	@touch $@

.venv/dev: .venv/product
	$(BIN)/pip install --quiet --group dev
	@# jsonschema can do without it, and it adds 2 s to each process that reads a notebook.
	$(BIN)/pip uninstall --quiet --yes rfc3987-syntax
	@touch $@
