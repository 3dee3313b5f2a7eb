PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-kernels test-non-kernels test-lower-bounds quick lint gpu pretrained

install: .venv/installed

.venv/installed: setup.cfg .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --upgrade uv
	.ci/uv-install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fg-dist demo

# The tests' tensors are too small to benefit from threads.
PYTEST := OMP_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest
PARALLEL_FLAGS := --dist loadgroup --no-loadscope-reorder --numprocesses

test: install
	$(MAKE) --no-print-directory --jobs 2 --keep-going test-kernels test-non-kernels

# These need a process of their own, since Triton selects its interpreter at import.
test-kernels: install
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(PYTEST) --quiet -m runs_kernels --durations 5

# The third worker compensates for the time that the SLURM tests spend waiting.
test-non-kernels: install
	$(PYTEST) -m "not runs_kernels" $(PARALLEL_FLAGS) 3 --durations 25

# Together, these tests run each dependency.
FLOOR_TESTS := tests/config tests/evaluation tests/data_shards/test_image_formats.py \
	tests/data_shards/test_movi.py tests/data_shards/test_remote.py tests/experiments/test_report.py \
	tests/inference/test_segment_and_export.py tests/models/test_diffusion.py tests/models/test_released.py \
	tests/training/test_trackers.py tests/transforms/test_decoding.py
FLOOR_PYTHON ?= 3.12
FLOOR := build/lower-bounds

# The dev extra has no bounds, so it is installed second, and must leave the lowest versions installed.
test-lower-bounds:
	uv venv --clear --seed --python $(FLOOR_PYTHON) $(FLOOR)
	uv pip install --python $(FLOOR) --resolution lowest-direct --editable ".[diffusion,nvjpeg]" $(FLOOR_TORCH:%=torch==%)
	uv pip freeze --python $(FLOOR) --exclude-editable > $(FLOOR)/constraints.txt
	uv pip install --python $(FLOOR) --constraints $(FLOOR)/constraints.txt --editable ".[dev]"
	OMP_NUM_THREADS=1 $(FLOOR)/bin/pytest $(FLOOR_TESTS)

quick: install
	$(PYTEST) -m "not slow" $(PARALLEL_FLAGS) 2

gpu: install
	$(BIN)/fg-dist bench-gpu --out runs/gpu $(if $(DATA),--data "$(DATA)")

# Replaces the packaged model with the mean of the finished runs in RUNS.
pretrained: install
	$(BIN)/python -m fg_dist.models.packaging $(RUNS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
