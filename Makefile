# Every target sets up what it needs under .venv/. Prefect and Airflow cannot share an
# environment, because their dependencies conflict.
PYTHON ?= python3
PREFECT := .venv/prefect
AIRFLOW := .venv/airflow

.PHONY: demo test test-prefect test-airflow lint benchmarks clean

# make demo PDFS=some/folder uses real documents.
demo: $(PREFECT)/.ready
	$(PREFECT)/bin/python dags_examples/documents/demo.py $(if $(PDFS),"$(PDFS)")

test: test-prefect test-airflow

test-prefect: $(PREFECT)/.ready
	$(PREFECT)/bin/python -m pytest tests/core tests/prefect_env

test-airflow: $(AIRFLOW)/.ready
	$(AIRFLOW)/bin/python -m pytest tests/airflow_env

lint: $(PREFECT)/.ready
	$(PREFECT)/bin/ruff check .
	$(PREFECT)/bin/ruff format --check .
	$(PREFECT)/bin/mypy
	$(PREFECT)/bin/lint-imports

benchmarks: $(PREFECT)/.ready
	for name in overhead drift solver skewed_memory; do \
		$(PREFECT)/bin/python benchmarks/$$name.py || exit 1; \
	done

clean:
	rm -rf .venv .demo

$(PREFECT)/.ready: EXTRAS := demo,postgres,gpu,test,lint
$(AIRFLOW)/.ready: EXTRAS := airflow,test

.venv/%/.ready: pyproject.toml constraints/common.txt constraints/%.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv/$*
	@echo "Installing into .venv/$*; this takes a few minutes, once."
	.venv/$*/bin/python -m pip install --quiet -c constraints/common.txt -c constraints/$*.txt -e ".[$(EXTRAS)]"
	touch $@
