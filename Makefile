# Every target sets up what it needs in .venv. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := .ci/constraints.txt pyproject.toml setup.py $(shell find mmproc -name '*.[ch]')
DEMO_MODEL := HuggingFaceTB/SmolVLM2-256M-Video-Instruct

# The tests start hundreds of processes, each of which would compile mmproc's modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-vllm gpu-check lint bench asan wheel

demo: .venv/has-torch
	$(BIN)/mmproc generate --model $(DEMO_MODEL) --dtype auto --mm-processor-kwargs '{"do_image_splitting": false}' \
		--image samples/media/cat.jpg "What animal is this? Answer in one sentence."

# Between them, these two run each test once.
test: .venv/has-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/has-dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

# vLLM pins its own torch, so VLLM_PYTHON names the interpreter of another environment: see docs/big-models.md.
# The variables keep vLLM from reporting usage, and from looking for an address other than loopback.
test-vllm: .venv/has-dev
	VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 \
		$(or $(VLLM_PYTHON),$(error set VLLM_PYTHON to a Python that has vLLM)) -m pytest -m vllm tests/vllm $(ARGS)

# Needs no network once .venv is made. The table is printed even if a test fails.
gpu-check: .venv/has-bench
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	export HF_HUB_OFFLINE=1; $(BIN)/pytest -m gpu --session-timeout 240 tests/generation/test_gpu.py; tests=$$?; \
		$(BIN)/python -m benchmarks --in-process gpu_check $(ARGS) && exit $$tests

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

asan: .venv/has-dev
	$(BIN)/python tests/kernel/asan.py

# Builds the sdist and, from it, this machine's wheel. Then checks that wheel, installed apart from the checkout.
wheel: .venv/has-dev
	rm -rf dist build/installed
	$(BIN)/python -m build --quiet
	$(BIN)/python -m pip install --quiet --no-deps --target build/installed dist/*.whl
	PYTHONPATH=build/installed $(BIN)/python .ci/check_wheel.py

# The pip that comes with Python 3.11 is slow to resolve this many packages.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps .venv

# Installs the extra named by the stem. pip byte-compiles what it installs, which keeps importing torch
# quick outside make too, where PYTHONDONTWRITEBYTECODE may be set.
.venv/has-%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --editable '.[$*]'
	touch $@
