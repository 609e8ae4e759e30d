# Each target sets up what it needs in .venv.
# The version in .python-version if it is installed, else the default one. pyenv's shims fail in a directory whose
# .python-version is not installed, hence `cd /`.
PRINT_PATH := -c 'import sys; print(sys.executable)' 2>/dev/null
PYTHON ?= $(shell python$(file < .python-version) $(PRINT_PATH) || (cd / && python3 $(PRINT_PATH)))
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -q --no-compile --disable-pip-version-check
COMPILE := $(BIN)/python setup.py -q build_ext --inplace

.PHONY: build native baseline demo test test-gpu peers packages docs lint sanitize benchmark clean

# Compiles the kernels for every instruction set.
build: $(BIN)/migx
	$(COMPILE)

# Compiles them for this CPU, and updates the other instruction sets that are already built.
native: $(BIN)/migx
	MIGX_BUILD_ISA=native $(COMPILE)

baseline: native
	MIGX_BUILD_ISA=baseline $(COMPILE)

demo: native
	$(INSTALL) --group demo
	$(BIN)/python examples/demo.py demo

test: baseline
	$(INSTALL) --group test
	$(BIN)/python -m pytest -q $(ARGS)

# Adds PyTorch and the other libraries, so that `make test` compares with them too.
peers: $(BIN)/migx
	$(INSTALL) --group peers

# Installs all that the checks need, so that they can then run in parallel.
packages: $(BIN)/migx
	$(INSTALL) --group peers --group test --group lint --group demo

docs: native peers
	$(BIN)/python docs/generate_api.py

# Without a GPU, `make test` runs these in Triton's interpreter.
test-gpu: native
	$(INSTALL) --group test torch torchvision triton
	MIGX_PEERS=1 TRITON_INTERPRET=0 $(BIN)/python -m pytest -q tests/gpu $(ARGS)

lint: packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(CURDIR)/$(BIN):$$PATH" cython-lint $(shell find migx -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
	$(BIN)/mypy

# The property tests and the fuzzers, on kernels built with AddressSanitizer and UBSan. That build has no buffer pool,
# so that every overrun is detected; `make test` covers the reuse of memory.
ISA ?= baseline
SANITIZED := build/sanitized-$(ISA)
sanitize: native
	$(INSTALL) --group test
	MIGX_SANITIZE=$(ISA) $(BIN)/python setup.py -q build --build-lib $(SANITIZED) --build-temp $(SANITIZED)/objects
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libubsan.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 MIGX_ISA=$(ISA) PYTHONPATH=$(SANITIZED) \
	$(BIN)/python -P -m pytest -q --capture=sys -o pythonpath= -k 'not (torch or onnx or libraries or memory_is_reused)' \
		tests/integration/test_fuzz.py tests/geometry tests/kernels tests/ops/pooling tests/ops/resize tests/ops/roi \
		tests/ops/sampling tests/ops/warp tests/ops/test_nms.py tests/ops/test_rotated.py tests/passes $(ARGS)

benchmark: native
	$(INSTALL) --group benchmark
	$(BIN)/python -m benchmarks.operators $(ARGS)

clean:
	rm -rf $(VENV) build demo *.egg-info
	find migx -name '*.so' -delete

# An editable install without the kernels: pip would compile them from scratch after every change.
$(BIN)/migx: pyproject.toml .python-version
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade --group build
	MIGX_BUILD_ISA=none $(INSTALL) --no-build-isolation --editable .
