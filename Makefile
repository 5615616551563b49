PYTHON ?= python3
VENV ?= .venv
OUT ?= results
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# glibc keeps freed memory for the next tensor, as in helpers/running/kernels.py.
export MALLOC_TRIM_THRESHOLD_ ?= 536870912
export MALLOC_MMAP_THRESHOLD_ ?= 33554432

.DEFAULT_GOAL := help
.PHONY: help setup figures reproduce language sweep bench lab test test-language test-browser lint notebooks colab pins

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' Makefile

setup: $(READY) ## create .venv from the pinned versions

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

figures: $(READY) ## only the paper's five figures, in results/figures/
	exec $(BIN)/planning-circuits figures --out "$(OUT)"

reproduce: $(READY) ## figures, claims and paper.html in results/; PRESET=quick trains first
	exec $(BIN)/planning-circuits reproduce --out "$(OUT)" $(if $(PRESET),--preset "$(PRESET)")

language: $(READY) ## recompute the findings on GPT-2, which it downloads; [PROSQA=prosqa_valid.json]
	exec $(BIN)/planning-circuits language --out "$(OUT)" $(if $(PROSQA),--prosqa "$(PROSQA)")

sweep: $(READY) ## GRID=data/sweeps/depth.yaml [EXECUTOR=slurm] [WORKERS=2] [SLURM="partition=cpu"]
	$(if $(GRID),,$(error Name a grid, as in: make sweep GRID=data/sweeps/depth.yaml))
	exec $(BIN)/planning-circuits sweep "$(GRID)" --out "$(OUT)/sweeps/$$(basename "$(GRID)" | sed 's/\.[^.]*$$//')" \
		--executor "$(or $(EXECUTOR),local)" --workers "$(or $(WORKERS),0)" --slurm $(SLURM)

bench: $(READY) ## speed against TransformerLens; [HEADLINE=minutes] [SCALING=1]
	$(BIN)/planning-circuits bench --out "$(OUT)" --headline "$(or $(HEADLINE),0)" $(if $(SCALING),--scaling)

lab: $(READY) ## open the notebooks in JupyterLab
	$(BIN)/jupyter lab notebooks

test: $(READY) ## unit tests, and the report's notebooks on the smoke preset
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

test-language: $(READY) ## check the shipped adapter on GPT-2, which it downloads
	$(BIN)/pytest -m language tests/test_gpt2.py tests/test_released_recipes.py

test-browser: $(READY) ## drive the explorer and the report in Chromium; screenshots go to results/browser/
	test -d $(VENV)/ipywidgets-7 || $(BIN)/python -m pip install --quiet --no-deps --target $(VENV)/ipywidgets-7 \
		ipywidgets==7.7.1 jupyterlab_widgets==1.1.11 ipython_genutils==0.2.0
	$(BIN)/pytest -m browser tests/test_browser.py tests/test_report.py

lint: $(READY) ## ruff, mypy, the direction of imports, and the core's budget
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m scripts.check_core

notebooks: $(READY) ## rebuild each .ipynb from its .py, with fresh outputs; [NAMES="patching claims"]
	$(BIN)/python -m scripts.rebuild_notebooks $(NAMES)

colab: $(READY) ## URL=... writes the repository's URL and the Colab badges
	$(BIN)/python -m scripts.link_to_colab "$(URL)"

pins: ## rewrite constraints.txt from what .venv holds, keeping the pins for other Pythons
	$(BIN)/python -m scripts.pin_versions
