# A thin front to the CMake presets. Plain CMake works alone, and installs nothing.

PRESET ?= default
AMD_VERSIONS ?= 5.2 6.0 6.3 7
FUZZ_SECONDS ?= 300
JOBS ?= $(shell nproc)
BUILD = build/$(PRESET)
export DRVGPU_NO_INSTALL

.PHONY: help demo test fresh-test package-test amd-test gpu-test gpu-check fuzz bench configure python-env lint format api-docs clean
.NOTPARALLEL:

help:
	@echo "make demo         build the drvgpu command, and try it on the best device here"
	@echo "make test         build everything, and run the tests on every device here"
	@echo "make fresh-test   run those two in a minimal Debian root, which has only git and make"
	@echo "make package-test install it, and build programs against each form that it ships in"
	@echo "make amd-test     run them on AMD's HIP runtimes $(AMD_VERSIONS), over a simulated device"
	@echo "make gpu-test     run them on an NVIDIA GPU, where CUDA, OpenCL and HIP must all run"
	@echo "make gpu-check    after that, the CUDA tests under compute-sanitizer, and the long ones"
	@echo "make fuzz         fuzz the readers of traces and sizes for $(FUZZ_SECONDS) seconds"
	@echo "make bench        run the benchmarks, and compare DrvGPU with its peers"
	@echo "make lint         check format and static analysis; make format applies the format"
	@echo "make api-docs     write the API reference to build/api/html"
	@echo "Missing Debian or Ubuntu packages are installed, unless DRVGPU_NO_INSTALL=1."

demo: packages-demo configure
	cmake --build $(BUILD) --parallel $(JOBS) --target drvgpu_cli
	$(BUILD)/bin/drvgpu info
	$(BUILD)/bin/drvgpu replay benchmarks/traces/fft_batches.csv
	$(BUILD)/bin/drvgpu bench --quick

test: CHOSEN = --exclude-regex '^package'
package-test: CHOSEN = --tests-regex '^package'
test package-test: packages-test python-env configure
	cmake --build $(BUILD) --parallel $(JOBS)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(JOBS) \
		$(CHOSEN) $(CTEST_FLAGS)

fresh-test: packages-fresh
	scripts/fresh-test.sh

amd-test: packages-test configure
	scripts/fetch-amd-runtimes.sh $(AMD_VERSIONS)
	cmake --build $(BUILD) --parallel $(JOBS) --target drvgpu_amd_tests
	tests/amd/run-all.sh $(BUILD) $(AMD_VERSIONS)

gpu-test:
	DRVGPU_TEST_REQUIRE=cuda,hip,opencl $(MAKE) test package-test PRESET=gpu

# Exhausting the device would starve the sanitizer. Failed calls are the tests' own doing.
gpu-check: export DRVGPU_TEST_REQUIRE = cuda,hip,opencl
gpu-check:
	compute-sanitizer --error-exitcode 1 --report-api-errors no \
		build/gpu/bin/drvgpu_tests --gtest_brief=1 --gtest_filter='*/CUDA-*RealExhaustion*'
	DRVGPU_BACKEND=cuda compute-sanitizer --error-exitcode 1 --report-api-errors no \
		--target-processes all build/gpu/bin/producer_consumer
	DRVGPU_TEST_LARGE=1 build/gpu/bin/drvgpu_tests --gtest_brief=1 --gtest_filter='*GoPastFour*'
	DRVGPU_TEST_SOAK_SECONDS=120 build/gpu/bin/drvgpu_tests --gtest_filter='Soak*/CUDA'

fuzz: packages-fuzz
	scripts/fuzz.sh $(FUZZ_SECONDS)

bench: packages-test configure
	cmake --build $(BUILD) --parallel $(JOBS) --target drvgpu_benchmarks
	$(BUILD)/bin/drvgpu_benchmarks --benchmark_out=$(BUILD)/benchmarks.json $(BENCH_FLAGS)
	python3 scripts/compare_benchmarks.py $(BUILD)/benchmarks.json

lint: packages-test packages-lint python-env configure
	scripts/lint.sh $(BUILD)

format: packages-lint
	scripts/lint.sh --fix

api-docs: packages-docs
	mkdir -p build/api
	doxygen docs/Doxyfile

configure:
	CMAKE_GENERATOR="$$(command -v ninja >/dev/null && echo Ninja || echo 'Unix Makefiles')" \
		cmake --preset $(PRESET) $(CMAKE_FLAGS)

python-env:
	@scripts/python-env.sh

packages-%:
	@scripts/install-packages.sh $*

clean:
	rm -rf build
