PYTEST := hack/env pytest
LOCK := hack/env uv pip compile --quiet --system-certs --universal --python-version 3.11 --generate-hashes --no-header --no-annotate
PODS := 1000
SEED := 1
SOAK := tests/lab/soak_pods.py tests/lab/test_burst.py tests/faults tests/node/test_any_order.py

.PHONY: demo test test-fast soak bench lint format stubs lock fetch setup

demo: setup ## Run a whole-card pod and some partition pods in the lab (needs root)
	@hack/demo

test: setup ## Run every test; without root, those that can run
	hack/test $(PYTEST_FLAGS)

test-fast: setup ## Run the product's quick tests, which need no cluster and no guest
	$(PYTEST) -m 'not (lab or guest or slow)' --ignore tests/sim -n 3 $(PYTEST_FLAGS)

soak: setup ## Run PODS pods among kills chosen by SEED, and repeat the randomised tests many times (needs root)
	$(PYTEST) --soak --soak-pods $(PODS) --soak-seed $(SEED) --timeout 3000 --capture=no $(SOAK) $(PYTEST_FLAGS)

bench: setup ## Measure the figures of docs/performance.md (needs root)
	$(PYTEST) --soak --quiet --capture=no tests/lab/test_burst.py tests/lab/bench_*.py

lint: setup ## Check style, types, import layers and generated code
	hack/env ruff check .
	hack/env ruff format --check .
	hack/env mypy
	hack/env lint-imports
	hack/stubs --check

format:
	hack/env ruff check --fix --exit-zero --quiet .
	hack/env ruff format .

stubs: ## Generate the gRPC messages from proto/
	hack/stubs

lock: ## Lock the dependencies of pyproject.toml; LOCK_FLAGS=--upgrade takes newer ones
	$(LOCK) $(LOCK_FLAGS) pyproject.toml --group dev -o requirements/dev.txt
	$(LOCK) pyproject.toml -c requirements/dev.txt -o requirements/runtime.txt
	$(LOCK) --group build -c requirements/dev.txt -o requirements/build.txt

fetch: setup ## Fetch the lab's programs now, and not at its first start
	hack/env python -c 'from hack.cluster import packages; packages.fetch(); packages.fetch_monitoring()'

setup: ## Install missing system packages
	@hack/setup
