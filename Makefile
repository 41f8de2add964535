# Each target installs what it needs into $(VENV).

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra for this machine. CUDA 13 needs driver 580 and a GPU from Turing (7.5) on.
EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | awk -F', ' \
	'/^[0-9]/ { gpus++; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old++ } END { print gpus ? (old ? "cuda12" : "cuda13") : "jax" }')
COMPILER := $(if $(shell command -v c++ || command -v g++ || command -v clang++),,--editable '.[compiler]')
# The CUDA extras bring their own NVRTC.
NVRTC := $(if $(filter jax,$(EXTRA)),--group nvrtc)

.PHONY: demo test test-keras-versions test-slurm lint benchmark gpu-check docs

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

# Many tests start Surefit anew, which is slow where Python may not write bytecode.
# Many tests only wait, so it takes more workers than cores to keep two busy.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 4
	$(BIN)/pytest --numprocesses 3 --backend tensorflow
	$(BIN)/pytest --numprocesses 2 --backend torch

# The oldest supported Keras, and Colab's. OLDER_TESTS= runs all tests on them.
OLDER_KERAS ?= 3.10.0 3.13.2
OLDER_TESTS ?= tests/loop tests/step_fusion/test_step_fusion.py tests/checkpoints/test_resume.py
test-keras-versions: $(OLDER_KERAS:%=$(VENV)/keras-%)
	set -e; for keras in $(abspath $^); do for backend in jax tensorflow torch; do \
		PYTHONPATH=$$keras $(BIN)/pytest --numprocesses 2 --backend $$backend $(OLDER_TESTS); done; done

# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge. Nothing of the cluster outlives its namespaces.
test-slurm: $(VENV)/has-test
	set -e; for backend in jax torch; do \
		unshare --net --pid --kill-child --mount-proc sh -c "$(BIN)/pytest --backend $$backend tests/real_slurm.py; exit"; done

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/has-test
	$(BIN)/python benchmarks/cpu.py --plot docs/speed-ups.svg
	$(BIN)/python benchmarks/fit.py overhead
	$(BIN)/python benchmarks/fit.py overhead --devices 2
	$(BIN)/python benchmarks/fit.py mirrored --devices 2 --rounds 10
	$(BIN)/python benchmarks/ddp.py --rounds 10
	$(BIN)/python benchmarks/runs.py fusion
	$(BIN)/python benchmarks/runs.py cache
	$(BIN)/python benchmarks/runs.py models
	$(BIN)/python benchmarks/runs.py empty
	$(BIN)/python benchmarks/runs.py spread
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/predict.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/arrays.py
	$(BIN)/python benchmarks/resume.py overhead
	$(BIN)/python benchmarks/resume.py identity
	$(BIN)/python benchmarks/resume.py sweep
	$(BIN)/python benchmarks/fit.py watchdog
	$(BIN)/python benchmarks/relay.py
	$(BIN)/python benchmarks/doctor.py
	$(BIN)/python benchmarks/explain.py

gpu-check: $(VENV)/has-test
	PYTHON=$(BIN)/python benchmarks/gpu_check.sh

docs: $(VENV)/has-pip
	PYTHONPATH=src $(BIN)/python docs/write_findings.py

$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

$(VENV)/has-demo: pyproject.toml | $(VENV)/has-pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRA)]' $(COMPILER) --group demo
	touch $@

$(VENV)/has-test: pyproject.toml | $(VENV)/has-pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRA)]' --group test $(NVRTC)
	touch $@

$(VENV)/keras-%: | $(VENV)/has-test
	$(BIN)/pip install --quiet --no-deps --target $@ keras==$*

# Downloads about 7 GB of published wheels, once, and needs a Python 3.7.
WHEELS ?= $(VENV)/wheels
.PHONY: check-wheels
check-wheels: $(VENV)/has-test
	$(BIN)/python tests/real_wheels.py $(WHEELS)
