PYTHON ?= python3
BIN := .venv/bin
LAUNCHERS := .venv-launchers
PADDLE := .venv-paddle
TRANSFORMERS4 := .venv-transformers4
TRL := .venv-trl

.PHONY: install demo docs test test-exhaustive test-launchers test-browser gpu-wheels lint benchmark learns campaign endurance

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "xbackend needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/xb train examples/demo.toml --platform cpu --set parallel.tp=2 --set checkpoint.resume=false --output runs/demo

# Writes the tables of docs/job-file.md from the job's schema. A test fails while they are out of date.
docs: install
	$(BIN)/python -m tools.job_reference

# Only to be read: installed without CANN, it would break `import torch`.
.wheels/.downloaded: | install
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
	  --platform manylinux_2_28_x86_64 --dest .wheels torch-npu==2.13.0
	touch $@

# Exports are loaded under the last transformers 4. Only what differs is installed: torch and the rest come from .venv.
$(TRANSFORMERS4)/.installed: | install
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(TRANSFORMERS4)/packages \
	  transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@

# Tests read the chat templates in TRL's wheel, and compare losses with its trainers'. It is kept out of .venv.
$(TRL)/.installed: | install
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(TRL)/packages trl==1.21.0
	touch $@

test: install .wheels/.downloaded $(TRANSFORMERS4)/.installed $(TRL)/.installed
	$(BIN)/python -m pytest -q -n 2 -rfEs

test-exhaustive: install $(TRANSFORMERS4)/.installed $(TRL)/.installed
	$(BIN)/python -m pytest -q -n 2 -m 'exhaustive and not launchers'

# mindspore is several gigabytes, and only its msrun is wanted, so it gets an environment of its own.
$(LAUNCHERS)/.installed:
	$(PYTHON) -m venv $(LAUNCHERS)
	$(LAUNCHERS)/bin/python -m pip install --quiet mindspore==2.10.0
	touch $@

$(PADDLE)/.installed:
	$(PYTHON) -m venv $(PADDLE)
	$(PADDLE)/bin/python -m pip install --quiet 'paddlepaddle==3.3.*' setuptools
	touch $@

test-launchers: install $(LAUNCHERS)/.installed $(PADDLE)/.installed
	$(BIN)/python -m pytest -q -m 'launchers and not exhaustive'

test-browser: install
	$(BIN)/python -m pytest -q -m browser

# For ci/gpu on an x86-64 machine without a network, whose Python is GPU_PYTHON. DeepSpeed publishes no wheel.
GPU_PYTHON ?= 3.12
GPU_WHEELS := build/gpu-wheels
gpu-wheels: install
	rm -rf $(GPU_WHEELS)
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
	  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --constraint constraints.txt \
	  --requirement benchmarks/gpu/wheels.txt --dest $(GPU_WHEELS)
	$(BIN)/python -m pip wheel --quiet --no-deps --constraint constraints.txt --wheel-dir $(GPU_WHEELS) deepspeed
	@du --si --summarize $(GPU_WHEELS)

lint: install
	PATH="$(CURDIR)/$(BIN):$$PATH" ci/lint

# Debian's python3-imageio has the clips.
CLIPS ?= $(wildcard /usr/lib/python3/dist-packages/imageio/resources/images/*.mp4)
learns: install
	$(BIN)/python -m benchmarks.learns $(CLIPS)

benchmark: install
	$(BIN)/python -m benchmarks.speed

campaign: install
	$(BIN)/python -m benchmarks.faults

endurance: install
	$(BIN)/python -m benchmarks.endurance
