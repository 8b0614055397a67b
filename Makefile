# Each target sets up what it needs. For another torch: make test TORCH=2.16.0 VENV=.venv-2.16.0
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
# TensorRT-RTX builds real engines without a GPU. It has wheels for x86-64 Linux.
EXTRAS ?= dev$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(COMMA)tensorrt-rtx)
COMMA := ,
BIN := $(VENV)/bin
JS := tests/javascript
READY := $(VENV)/.ready-$(TORCH)
# The tests that lean on torch's private parts, which are run on a second torch too.
CORE := tests/recording tests/compiler tests/lab tests/passes tests/measure tests/targets/test_*.py \
	$(filter-out %property.py,$(wildcard tests/explain/test_*.py)) tests/explain/kernels \
	tests/patterns/test_user.py tests/patterns/test_own_values.py tests/patterns/test_source.py
# Of the slow tests, those that lean most on torch's private parts.
SLOW_CORE := tests/recording tests/compiler tests/measure/test_kernel_times.py "tests/test_docs.py::test_the_code_on_a_page_runs[own-backend.md]"

.PHONY: lab test test-cuda gpu-report quick core lint api notebooks

# The root is the repository, as the lessons link to ../docs.
lab: $(READY)
	$(BIN)/jupyter lab --ip=127.0.0.1 --ServerApp.root_dir=. $(if $(filter 0,$(shell id -u)),--allow-root) notebooks/01_quick_start.ipynb

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup

# On a real card where there is one, and otherwise on the stand-in GPU, which needs a CUDA build of torch:
#   make test-cuda TORCH=2.16.0 VENV=.venv-2.16.0 EXTRAS=test,onnx
# To use an interpreter as it is, and install nothing: make test-cuda CUDA_PYTHON=python3
test-cuda: $(if $(CUDA_PYTHON),,$(READY))
	$(or $(CUDA_PYTHON),$(BIN)/python) tests/support/gpu/run.py -m pytest -m gpu $(PYTEST_ARGS)

# The gpu tests and the CUDA benchmarks, in under 9 minutes. It installs nothing. Without a card it only rehearses.
gpu-report:
	$(or $(CUDA_PYTHON),$(PYTHON)) tests/support/gpu/run.py benchmarks/gpu_report $(REPORT_ARGS)

quick: $(READY)
	$(BIN)/pytest -n 2 -m "not slow"

core: $(READY)
	$(BIN)/pytest -n 2 -m "not slow" $(CORE)
	$(BIN)/pytest -n 2 -m slow $(SLOW_CORE)

lint: $(READY) $(JS)/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python $(JS)/payload_types.py
	$(JS)/node_modules/.bin/biome check --error-on-warnings --config-path=$(JS) fxlab/viewer/static
	$(JS)/node_modules/.bin/tsc --project $(JS)

$(JS)/node_modules: $(JS)/package.json
	cd $(JS) && npm install --silent --no-package-lock --ignore-scripts
	touch $@

api: $(READY)
	$(BIN)/python tests/support/api_reference.py

notebooks: $(READY)
	$(BIN)/python tests/support/notebooks.py

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fxlab needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]" torch==$(TORCH)
	rm -f $(VENV)/.ready-*
	touch $@
