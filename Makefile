BIN := .venv/bin
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard spec_exec/kernels/cpu/csrc/*)
MODELS := HuggingFaceTB/SmolLM2
PROMPT ?= Write a Python function that merges two sorted lists.
REPORT ?= build/gpu-check.json
# Several clients and libraries bring pytest plug-ins. None is needed, and they slow down each worker's start.
PYTEST := $(BIN)/pytest -q -n 2 --disable-plugin-autoload -p xdist -p timeout
export PYTHON PROMPT WHEELS
COMPARE := --draft $(MODELS)-135M-Instruct --compare --max-tokens 128 --prompt "$$PROMPT"

.PHONY: help demo demo-small demo-train test test-integration test-full lint clean
.PHONY: bench bench-adverse bench-host bench-int4 bench-int8 bench-isolation bench-memory bench-ranks bench-round
.PHONY: bench-families bench-sparse bench-serve bench-speedometer
.PHONY: check-published gpu-check

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

demo: .venv/installed  ## SmolLM2-1.7B drafted by 135M, against plain decoding
	@echo "The first run downloads 3.7 GB, and needs 4.5 GB of memory. For 1 GB instead: make demo-small"
	$(BIN)/spec-exec generate $(MODELS)-1.7B-Instruct $(COMPARE)

demo-small: .venv/installed  ## The same with the 360M target, whose speed-up is smaller
	@echo "The first run downloads 1 GB."
	$(BIN)/spec-exec generate $(MODELS)-360M-Instruct --max-draft-len 2 $(COMPARE)

demo-train: .venv/installed  ## Trains a DSpark drafter for SmolLM2-135M in ten minutes, and streams an answer with it
	@mkdir -p build
	$(BIN)/python examples/training/word_problems.py > build/word-problems.txt
	$(BIN)/spec-exec train $(MODELS)-135M-Instruct --dataset build/word-problems.txt --minutes 10 --out build/demo-drafter
	$(BIN)/spec-exec generate $(MODELS)-135M-Instruct --draft build/demo-drafter --no-lookup --compare \
		"Lily has 4 bags of 12 oranges, and gives 9 oranges to Tom. How many does she have left?"

test: .venv/installed-dev  ## The quick tests: offline, on tiny models
	$(PYTEST) -m "not slow" tests

test-integration: .venv/installed-dev  ## Real models against transformers, the real server, MPI, and the built wheel (downloads 0.8 GB)
	$(PYTEST) --dist loadfile -m "not slow" integration

test-full: .venv/installed-dev  ## Everything, with the long property run
	$(PYTEST) tests integration

# Type checkers have to see samplers/ and modes/ where they are installed: inside the package.
lint: .venv/installed-dev  ## ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf build/view && mkdir -p build/view/spec_exec
	@for path in spec_exec/* samplers modes; do ln -s "$(CURDIR)/$$path" build/view/spec_exec/; done
	cd build/view && "$(CURDIR)/$(BIN)/mypy" --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache \
		spec_exec ../../benchmarks ../../examples/*/*.py

bench: .venv/installed  ## Plain against speculative decoding; PROMPTS=question.jsonl replaces the built-in prompts
	$(BIN)/spec-exec bench $(MODELS)-1.7B-Instruct --draft $(MODELS)-135M-Instruct $(if $(PROMPTS),--dataset $(PROMPTS)) --num-prompts 12

bench-adverse: .venv/installed  ## Where speculation cannot pay, and beside a busy process
	$(BIN)/python benchmarks/adverse.py $(PROMPTS)

bench-families: .venv/installed  ## Qwen3.5 and Gemma 3 on random weights, beside a Llama and transformers (needs 13 GB of memory)
	$(BIN)/python benchmarks/families.py
	$(BIN)/python benchmarks/families.py --window

bench-sparse: .venv/installed  ## A few random layers of GLM-5.2 and DeepSeek-V4, by context and beside transformers (needs 13 GB of memory)
	$(BIN)/python benchmarks/sparse.py

bench-host: .venv/installed  ## Python's time per step, as the queue and the context grow
	$(BIN)/python benchmarks/host_time.py

bench-int8: .venv/installed  ## How far an int8 target is from the 16-bit one
	$(BIN)/python benchmarks/quality.py $(PROMPTS) --contenders int8

bench-int4: .venv/installed  ## The same for int4; FILES="a.gguf b.gguf" adds quantised checkpoints of the model
	$(BIN)/python benchmarks/quality.py $(PROMPTS) --contenders int4 $(FILES)

bench-memory: .venv/installed  ## Peak memory beside a model's files; FILES="a.gguf b" names the models
	$(BIN)/python benchmarks/peak_memory.py $(FILES)

bench-ranks: .venv/installed-dev  ## Two MPI ranks of one thread against one rank of two
	$(BIN)/python benchmarks/ranks.py $(PROMPTS)

bench-round: .venv/installed  ## The cost of a DSpark round at Qwen3-4B's size (needs 20 GB of memory)
	$(BIN)/python benchmarks/round_cost.py

bench-serve: .venv/installed-dev  ## What HTTP costs, and what a prediction gains
	$(BIN)/python benchmarks/serve.py

bench-isolation: .venv/installed  ## How far a heavy request disturbs a server's other clients
	$(BIN)/python benchmarks/isolation.py

bench-speedometer: .venv/installed  ## The speed-up that a server reports, beside the one that its client measures
	$(BIN)/python benchmarks/speedometer.py $(PROMPTS)

check-published: .venv/installed  ## Qwen3-4B's DSpark drafter beside the paper's accept length (downloads 11 GB)
	$(BIN)/python benchmarks/published.py $(if $(PROMPTS),--prompts $(PROMPTS))

gpu-check:  ## The GPU's tests and benchmark, offline, in the Python at hand; REHEARSE=1 runs a toy on the CPU
	scripts/gpu-check.sh "$(REPORT)" $(if $(REHEARSE),--rehearse) $(if $(TESTS),-k "$(TESTS)")

clean:  ## Remove the environment and all that was built
	rm -rf .venv build dist *.egg-info spec_exec/kernels/cpu/*.so

.venv/installed: $(INSTALL_INPUTS)
	@scripts/install.sh
	@touch $@

.venv/installed-dev: $(INSTALL_INPUTS)
	@scripts/install.sh dev
	@touch $@ .venv/installed
