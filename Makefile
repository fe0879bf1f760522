PYTHON ?= python3
BIN = .venv/bin
INSTALL = -m pip install --quiet --constraint constraints.txt
# uv is several times as fast. It doesn't read pip's settings, so where those are needed pip takes over.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt $(1) || $(BIN)/python $(INSTALL) $(1)
PYTEST = $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
	--ignore tests/tokenizer/test_transformers.py --ignore tests/trainers --ignore tests/clusters

.PHONY: demo test test-slow test-clusters test-trainers lint frameworks benchmark

demo: .venv/installed
	$(BIN)/shardmill build examples/sample.jsonl --output demo-output --tokenizer openai-community/gpt2
	$(BIN)/python examples/read_batches.py demo-output

# The second run has the comparisons with transformers, which requires tokenizers 0.x.
test: .venv/dev .venv-legacy/installed
	$(PYTEST) -m 'not slow'
	.venv-legacy/bin/python -m pytest --numprocesses 2 -m 'not slow' tests/tokenizer/test_transformers.py

# Clusters, deployments, signals and faults on real processes, and the examples. The second run covers tokenizers 0.x.
test-slow: .venv/dev .venv-legacy/installed
	$(PYTEST) -m slow
	.venv-legacy/bin/python -m pytest --numprocesses 2 -m 'not slow' tests/tokenizer tests/chat \
		--ignore tests/tokenizer/test_transformers.py

# A real Slurm, and several hosts, in network namespaces. They need root, and mostly wait, so more run at once.
test-clusters: .venv/dev
	$(BIN)/python -m pytest --numprocesses 3 tests/clusters

# Hugging Face's trainers, Lightning, and the readers of Megatron and datatrove, on CPU.
test-trainers: .venv-legacy/trainers
	.venv-legacy/bin/python -m pytest --numprocesses 2 --dist loadfile tests/trainers

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy shardmill

# Without these, the tests of PyTorch, TensorFlow and JAX are skipped.
frameworks: .venv/dev
	$(BIN)/python $(INSTALL) torch torchdata tensorflow-cpu jax

benchmark: .venv/dev frameworks
	$(call install,--editable '.[benchmark]')
	$(BIN)/python -m benchmarks $(CORPUS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardmill needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) uv
	$(call install,--editable .)
	touch $@

.venv/dev: .venv/installed
	$(call install,--editable '.[dev]')
	touch $@

# This environment holds only what differs, and finds the rest in .venv.
.venv-legacy/installed: .venv/dev
	$(PYTHON) -m venv --clear .venv-legacy
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/python*/site-packages)')" \
		> "$$(echo .venv-legacy/lib/python*/site-packages)/main.pth"
	.venv-legacy/bin/python -m pip install --quiet 'transformers==5.27.1' 'tokenizers==0.23.3'
	touch $@

.venv-legacy/trainers: .venv-legacy/installed | frameworks
	grep -v '^tokenizers=' constraints.txt > .venv-legacy/constraints.txt
	.venv-legacy/bin/python -m pip install --quiet --constraint .venv-legacy/constraints.txt \
		accelerate datatrove lightning megatron-core trl
	touch $@
