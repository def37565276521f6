# Everything is built in build/local and installed into .venv.
#
#   make bench          build, then time a few checked cases on the best device (ARGS="..." replaces --quick)
#   make test           install what the tests need, then run them on the CPU, and on a GPU if there is one
#   make test-gpu       the whole suite on the GPU; fails without one
#   make sanitize-gpu   every CUDA kernel under compute-sanitizer
#   make lint           formatters, linters and the type checker (needs clang-format and clang-tidy)
#
#   make llama-cpp        the llama.cpp plug-in, for LLAMA_CPP=/a/checkout or else with a pinned llama.cpp and its tools
#   make bench-llama-cpp  time the pinned llama.cpp with and without it (THREADS=2; CASES=V3.2 picks cases by name)
#
# CUDA=OFF leaves out the CUDA back end, which is built if nvcc is found. CUDAARCHS="80;90a" picks its architectures.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/local
CUDA ?= AUTO
ARGS ?= --quick
# CMake builds for this machine's GPUs. Without any, one architecture will do: sm_80, whose PTX serves later cards.
CUDAARCHS ?= $(if $(shell command -v nvidia-smi),,80)

BIN := $(abspath $(VENV))/bin
# Not an export, which make itself ignores when it looks for a command.
RUN := PATH="$(BIN):$$PATH"
INSTALL := $(RUN) python -m pip install --quiet --disable-pip-version-check --no-compile
HAS_GPU := $(RUN) python -c 'import attnkit, sys; sys.exit(len(attnkit.devices()) == 1)'
# The workers share the cores, so their threads must not spin. A file's tests share reference results.
CPU_SUITE := OMP_WAIT_POLICY=passive python -m pytest -n auto --maxprocesses 4 --dist loadfile
GPU_SUITE := $(RUN) python -m pytest --device cuda
DEFINES := -Ccmake.define.ATTNKIT_CUDA=$(CUDA) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	$(if $(CUDAARCHS),-Ccmake.define.CMAKE_CUDA_ARCHITECTURES="$(CUDAARCHS)")

LLAMA_BUILD ?= build/llama-cpp
LLAMA_SOURCE := build/llama-cpp/source
LLAMA_TARGETS ?= $(if $(LLAMA_CPP),,llama-bench llama-perplexity)
JOBS ?= $(shell nproc)
THREADS ?= 2

.PHONY: bench test test-gpu sanitize-gpu lint build cpp-tests llama-cpp bench-llama-cpp clean
.NOTPARALLEL:

bench: build
	$(RUN) attnkit bench $(ARGS)

test: EXTRAS = [test]
test: cpp-tests
	$(RUN) ctest --test-dir $(BUILD) --output-on-failure
	$(RUN) $(CPU_SUITE)
	@if $(HAS_GPU); then $(GPU_SUITE); else echo "There is no GPU, so the CUDA kernels were not run."; fi

test-gpu: EXTRAS = [test]
test-gpu: build
	$(GPU_SUITE)

sanitize-gpu: build
	$(RUN) .ci/sanitize-gpu

lint: EXTRAS = [test,lint]
lint: cpp-tests
	$(RUN) .ci/lint $(BUILD)

build: $(VENV)/build-tools
	@echo "Building attnkit$(EXTRAS) into $(VENV). The first time takes some minutes."
	@$(INSTALL) --no-build-isolation -Cbuild-dir=$(BUILD) $(DEFINES) '.$(EXTRAS)'

cpp-tests: build
	$(RUN) cmake -S . -B $(BUILD) -DATTNKIT_TESTS=ON --log-level=WARNING
	$(RUN) cmake --build $(BUILD)

llama-cpp: $(if $(LLAMA_CPP),,$(LLAMA_SOURCE))
	$(RUN) cmake -S integrations/llama_cpp -B $(LLAMA_BUILD) --log-level=WARNING $(LLAMA_DEFINES) \
		-DLLAMA_CPP="$$(realpath -m "$${LLAMA_CPP:-$(LLAMA_SOURCE)/vendor/llama.cpp}")" \
		-DATTNKIT_LLAMA_HOST=$(if $(LLAMA_TARGETS),ON,OFF)
	$(RUN) cmake --build $(LLAMA_BUILD) --parallel $(JOBS) --target ggml-attnkit $(LLAMA_TARGETS)
	@echo "To use it: LD_PRELOAD=$(abspath $(LLAMA_BUILD))/bin/libggml-attnkit.so llama-server ..."

bench-llama-cpp: LLAMA_TARGETS = attnkit-llama-bench
bench-llama-cpp: llama-cpp
	$(LLAMA_BUILD)/bin/attnkit-llama-bench $(LLAMA_BUILD)/bin/libggml-attnkit.so $(LLAMA_BUILD)/models $(THREADS) "$$CASES"

$(LLAMA_SOURCE): integrations/llama_cpp/pinned.txt | $(VENV)/build-tools
	$(RUN) integrations/llama_cpp/fetch $< $@

# They stay in the environment, so that a second build compiles only what has changed.
$(VENV)/build-tools:
	@$(PYTHON) -c 'import sys; sys.exit("attnkit needs Python 3.11 or later: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	@$(INSTALL) 'pip>=23.1' scikit-build-core nanobind
	@cmake --version 2>/dev/null | grep -Eq 'version (3\.(2[5-9]|[3-9][0-9])|[4-9])' || $(INSTALL) cmake
	@command -v ninja >/dev/null || $(INSTALL) ninja
	@touch $@

clean:
	rm -rf $(BUILD)
