PYTEST := hack/env pytest
LOCK := hack/env uv pip compile --quiet --system-certs --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

.PHONY: demo test test-fast lint format stubs lock setup

demo: setup ## Run a whole-card pod and some partition pods in the lab (needs root)
	@hack/demo

test: setup ## Run every test; without root, those that can run
	$(PYTEST) $(PYTEST_FLAGS)

test-fast: setup ## Run the tests that need no cluster
	$(PYTEST) -m 'not lab' $(PYTEST_FLAGS)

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

setup: ## Install missing system packages
	@hack/setup
