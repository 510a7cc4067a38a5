PYTHON ?= python3
BIN := .venv/bin
# Pairs of a Python and a torch.
VERSIONS ?= 3.12-2.11.0 3.14-2.14.1 3.11-2.16.0
# Each test worker keeps a core busy, so more threads would only contend.
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal

ON_NULL_GPU := .venv-cuda/bin/python -m tests.support.null_gpu
CUDA_TESTS ?= not slow or cuda_too
NEEDS_NO_GPU := $(addprefix --ignore tests/,planning report config passes codegen support driver libraries \
	capture/test_changes.py capture/test_state_grammar.py capture/test_writes.py end_to_end/test_docs.py)
PARITY := $(addprefix tests/end_to_end/test_,$(addsuffix .py,placement microbatches properties shapes returned_loss tiles)) \
	tests/distributed/test_parity.py

.PHONY: demo test test-all test-slow test-long bench-cuda-host test-gpu test-cuda test-cuda-graphs gpu-check lint wheel-test test-versions bench

demo: .venv/installed
	$(BIN)/python examples/quickstart.py

test: .venv/installed-dev
	$(BIN)/python $(PYTEST) -m 'not slow'

test-slow: .venv/installed-dev
	$(BIN)/python $(PYTEST) -m 'slow and not long'

test-long: .venv/installed-dev
	$(BIN)/python $(PYTEST) -m long

test-all: test test-slow

test-gpu: .venv/installed-dev
	FXPLACE_TEST_DEVICES=auto $(BIN)/python $(PYTEST)

# The suite on the null GPU. torch's CUDA build takes 6 GB. What needs no device is left to `test`.
test-cuda:
	@if [ "$$(uname -sm)" != "Linux x86_64" ] || ! { command -v g++ && command -v nm; } > /dev/null; then \
		echo "Skipped: the null GPU needs Linux on x86-64, g++ and nm."; \
	else $(MAKE) .venv-cuda/installed && $(ON_NULL_GPU) $(PYTEST) -m '$(CUDA_TESTS)' $(NEEDS_NO_GPU); fi

# The parity suite with `cuda_graphs=True`, in both orders of the null GPU's streams.
test-cuda-graphs: .venv-cuda/installed
	set -e; for order in late early; do \
		GPU_ORDER=$$order FXPLACE_TEST_GRAPHS=1 $(ON_NULL_GPU) $(PYTEST) -m 'not slow' $(PARITY); \
	done

# It uses the Python that you name, as it is, and installs nothing. ONLY="parity memory" runs only those.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ONLY)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs the quick start from a built wheel, outside the checkout, which shows that the wheel is whole.
wheel-test: .venv/installed-dev
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; python=$$PWD/$(BIN)/python; \
	$$python -m build --outdir "$$scratch" . > "$$scratch/build.log" 2>&1 || { cat "$$scratch/build.log"; exit 1; }; \
	$$python -m pip install -q --no-deps --target "$$scratch" "$$scratch"/*.whl; \
	cp examples/quickstart.py "$$scratch"; cd "$$scratch"; \
	$$python -c 'import os, fxplace.passes as p; assert os.path.realpath(p.__file__).startswith(os.getcwd())'; \
	$$python quickstart.py --steps 10

test-versions:
	set -e; for pair in $(VERSIONS); do \
		python$${pair%-*} -m venv .venv-$$pair; \
		grep -v '^torch==' constraints.txt > .venv-$$pair/constraints.txt; \
		.venv-$$pair/bin/python -m pip install -q -c .venv-$$pair/constraints.txt torch==$${pair#*-} -e '.[dev]'; \
		.venv-$$pair/bin/python $(PYTEST); \
	done

bench: .venv/installed-dev
	$(BIN)/python benchmarks/compare.py

bench-cuda-host: .venv-cuda/installed
	GPU_VALUES=0 $(ON_NULL_GPU) benchmarks/host_time.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt $$(grep '^torch==' constraints.txt) -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

.venv-cuda/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt > .venv-cuda/constraints.txt
	.venv-cuda/bin/python -m pip install -q -c .venv-cuda/constraints.txt torch==2.14.1 -e '.[examples,test]'
	touch $@
