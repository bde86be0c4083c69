PYTHON ?= python3
BIN := .venv/bin
FRONTEND_TESTS := tests/frontends/torch tests/training --ignore tests/training/distributed tests/serving/test_export.py
INTERNALS_TESTS := tests/serving/test_export.py \
	$(patsubst %,tests/frontends/torch/lowerings/test_%.py,control_flow_ops data_dependent_sizes) \
	$(patsubst %,tests/frontends/torch/test_%.py,result_dtypes torch_compile) \
	$(patsubst %,tests/training/test_%.py,patches recurrent second_derivatives traps)
ARM_TESTS := tests/backends/test_kernels.py tests/compiler/test_frozen.py tests/compiler/test_control_flow.py \
	tests/backends/cpu --ignore tests/backends/cpu/test_distant_pages.py --ignore tests/backends/cpu/test_chunk_figures.py \
	tests/serving/test_session.py tests/serving/test_kiln_format.py tests/frontends/onnx/test_onnx_ops.py
ARM_CPU ?= neoverse-v1

.PHONY: demo test test-trainers bench-trainers test-versions test-plain-install examples sweep fuzz conformance zoo onnx-cases lint bench bench-startup bench-deploy bench-generation bench-published bench-distributed bench-scaling check-install test-arm test-gpu bench-gpu

demo: .venv/dev.installed
	$(BIN)/graphkiln demo

test: .venv/dev.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -q --target interpreter --one-in 8
	set -e; for isa in sse2 avx2; do $(BIN)/pytest --numprocesses 2 --dist worksteal -q --isa $$isa --one-in 12; done

# Two of them download a small model from the Hugging Face hub.
examples: .venv/dev.installed
	set -e; for each in examples/*.py; do echo $$each; $(BIN)/python $$each; done

# The frontend's tests and the examples, on the oldest and the newest PyTorch that pyproject.toml allows.
test-versions: .venv-oldest/installed .venv-newest/installed
	set -e; for bin in $(^:installed=bin); do \
		$$bin/pytest --numprocesses 2 --dist worksteal $(or $(ARGS),$(FRONTEND_TESTS)); \
		for example in examples/*.py; do echo $$bin $$example; $$bin/python $$example; done; \
	done

# compile_trainer and traced optimizers, inside TRL, sentence-transformers and the other packages.
test-trainers: .venv-trainers/installed .venv/dev.installed build/oldest-trainers
	GRAPHKILN_SWEEP=1 .venv-trainers/bin/pytest --numprocesses 2 --dist worksteal $(or $(ARGS),tests/integrations tests/training/test_traced_optimizers.py)
	PYTHONPATH=build/oldest-trainers PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest tests/integrations/test_*_trainer.py

build/oldest-trainers: requirements-trainers-oldest.txt | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $@ -r $<
	touch $@

# The tests that lean most on PyTorch's internals, on whichever release pip picks.
test-plain-install: .venv-plain/installed
	.venv-plain/bin/python -c "import torch; print('PyTorch', torch.__version__)"
	.venv-plain/bin/pytest --numprocesses 2 --dist worksteal -q $(INTERNALS_TESTS)
	.venv-plain/bin/python examples/physics_informed.py

# NEON code under QEMU, which takes Debian's or Ubuntu's apt. For a sample: make test-arm ARGS="--one-in 10"
test-arm: build/arm/installed
	set -e; for python in build/arm/usr/bin/python-*; do $$python -m pytest -q -p without_torch tests/backends/cpu/test_arm.py; done
	build/arm/usr/bin/python-$(ARM_CPU) -m pytest -q -p without_torch --numprocesses 2 --dist worksteal $(ARM_TESTS) $(ARGS)

build/arm/installed: .ci/set-up-arm requirements-dev.txt | $(BIN)/python
	.ci/set-up-arm $(BIN)/python $(@D)
	touch $@

sweep: .venv/dev.installed
	GRAPHKILN_RANDOM_GRAPHS=5000 $(BIN)/pytest tests/compiler/test_random_graphs.py
	GRAPHKILN_RANDOM_GRAPHS=1000 GRAPHKILN_MUTANTS=2000 $(BIN)/pytest tests/frontends/onnx tests/serving -k "random_views or mutant"
	$(BIN)/pytest --numprocesses auto --target interpreter
	set -e; for isa in sse2 avx2 avx512; do $(BIN)/pytest --numprocesses auto --isa $$isa; done
	GRAPHKILN_SWEEP=1 $(BIN)/pytest tests/backends/gpu/test_cards.py tests/frontends/torch/test_huge_tensors.py tests/frontends/torch/test_fake_kernels.py
	GRAPHKILN_SWEEP=1 $(BIN)/pytest tests/frontends/onnx/test_against_onnxruntime.py tests/backends/cpu/test_instruction_sets.py tests/backends/cpu/test_windows.py tests/backends/cpu/test_skipping.py
	GRAPHKILN_SWEEP=1 $(BIN)/pytest tests/training/distributed tests/training/test_warm_start.py tests/serving/test_generator.py

# For example: make fuzz ARGS="--start 20000 --count 500"
fuzz: .venv/dev.installed
	$(BIN)/python -m fuzzing $(ARGS)

# For example: make conformance ARGS="--only 'fft.*' --dtypes float32"
conformance: .venv/dev.installed
	$(BIN)/python -m conformance $(or $(ARGS),--table docs/reference/coverage.md)

# For example: make zoo ARGS="--only 'qwen*' --routes train"
zoo: .venv/dev.installed
	$(BIN)/python -m conformance.zoo $(or $(ARGS),--table docs/reference/models.md)

onnx-cases: .venv/dev.installed
	GRAPHKILN_ALL_NODE_CASES=1 $(BIN)/pytest -q -rs tests/frontends/onnx/test_node_cases.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ARGS="--workloads mlp --engines graphkiln eager"
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

# For example: make bench-startup ARGS="bert-base smollm2-lora --alone"
bench-startup: .venv/bench.installed
	$(BIN)/python -m benchmarks.startup $(ARGS)

# For example: make bench-deploy ARGS="--workloads mlp --engines graphkiln-onnx onnxruntime"
bench-deploy: .venv/bench.installed
	$(BIN)/python -m benchmarks.deploy $(ARGS)

# For example: make bench-generation ARGS="--models smollm2 --llama-cpp llama.cpp/build/bin"
bench-generation: .venv/bench.installed
	$(BIN)/python -m benchmarks.generation $(ARGS)

# For example: make bench-trainers ARGS="--parts minilm --engines inductor compile_trainer"
bench-trainers: .venv/dev.installed
	$(BIN)/python -m benchmarks.trainers $(ARGS)

# For example: make bench-published ARGS="--files silero-vad piper --clients magika"
bench-published: .venv-clients/installed
	.venv-clients/bin/python -m benchmarks.deploy.published $(ARGS)

# For example: make bench-distributed ARGS="--ranks 4 --jobs time"
bench-distributed: .venv/dev.installed
	$(BIN)/python -m benchmarks.distributed $(ARGS)

# For example: make bench-scaling ARGS="--workloads resnet50 --threads 1 8 --seconds 100"
bench-scaling: .venv/bench.installed
	$(BIN)/python -m benchmarks.scaling $(ARGS)

# These two use the Python that has PyTorch for CUDA, and fetch nothing.
ON_GPU := PYTHONPATH=src:build/gpu OMP_NUM_THREADS=1 $(PYTHON)

test-gpu: build/gpu
	$(ON_GPU) -m pytest -q --target cuda --numprocesses auto --maxprocesses 12 $(ARGS)

bench-gpu:
	$(ON_GPU) -m benchmarks.gpu $(ARGS)

# Its metadata registers the torch.compile backend.
build/gpu: pyproject.toml
	$(PYTHON) -m pip install --quiet --no-deps --no-build-isolation --no-index --upgrade --target $@ .
	touch $@

check-install: .venv/dev.installed
	.ci/check-install

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/dev.installed: requirements-dev.txt pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e .
	touch $@

.venv/bench.installed: requirements-bench.txt .venv/dev.installed
	$(BIN)/pip install --quiet --disable-pip-version-check -c requirements-dev.txt -r requirements-bench.txt
	touch $@

# The development requirements with another PyTorch, which brings its own Triton.
.venv-oldest/installed: requirements-oldest.txt
.venv-newest/installed: requirements-newest.txt
.venv-trainers/installed: requirements-trainers.txt
.venv-%/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	grep -Ev '^(torch|triton)==' requirements-dev.txt > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r $(@D)/requirements.txt \
		$(addprefix -r ,$(wildcard requirements-$*.txt)) -e ".[torch]"
	touch $@

.venv-clients/installed: requirements-clients.txt pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r requirements-clients.txt -e .
	touch $@
