# Every target sets up what it needs under .venv/. Prefect and Airflow cannot share an
# environment, because their dependencies conflict, and the demo should not wait for torch.
PYTHON ?= python3
PREFECT := .venv/prefect
AIRFLOW := .venv/airflow
MODELS := .venv/models

.PHONY: demo test test-prefect test-airflow test-models lint benchmarks clean

# make demo PDFS=some/folder uses real documents.
demo: $(PREFECT)/.ready
	$(PREFECT)/bin/python dags_examples/documents/demo.py $(if $(PDFS),"$(PDFS)")

test: test-prefect test-airflow test-models

test-prefect: $(PREFECT)/.ready
	$(PREFECT)/bin/python -m pytest tests/core tests/prefect_env

test-airflow: $(AIRFLOW)/.ready
	$(AIRFLOW)/bin/python -m pytest tests/airflow_env

test-models: $(MODELS)/.ready
	$(MODELS)/bin/python -m pytest tests/models_env

lint: $(PREFECT)/.ready
	$(PREFECT)/bin/ruff check .
	$(PREFECT)/bin/ruff format --check .
	$(PREFECT)/bin/mypy
	$(PREFECT)/bin/lint-imports

# make benchmarks TRACES=some/folder also replays the recorded jobs in it.
benchmarks: $(PREFECT)/.ready $(AIRFLOW)/.ready $(MODELS)/.ready
	for name in overhead drift solver skewed_memory sizing_speed; do \
		$(PREFECT)/bin/python benchmarks/$$name.py || exit 1; \
	done
	$(AIRFLOW)/bin/python benchmarks/airflow_parse.py
	$(MODELS)/bin/python benchmarks/code_model.py
	$(if $(TRACES),$(MODELS)/bin/python benchmarks/traces.py "$(TRACES)")

clean:
	rm -rf .venv .demo .benchmarks

$(PREFECT)/.ready: EXTRAS := demo,postgres,gpu,test,lint
$(AIRFLOW)/.ready: EXTRAS := airflow,postgres,test
$(MODELS)/.ready: EXTRAS := code-model,test,benchmarks

.venv/%/.ready: pyproject.toml constraints/common.txt constraints/%.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv/$*
	@echo "Installing into .venv/$*; this takes a few minutes, once."
	.venv/$*/bin/python -m pip install --quiet -c constraints/common.txt -c constraints/$*.txt -e ".[$(EXTRAS)]"
	touch $@
