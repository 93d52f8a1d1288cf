#!/usr/bin/env bash
# Athena's join on Trino, against DuckDB's on the same files.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --yes --quiet --prefix "$work/trino" --channel conda-forge trino-server=434
BANDITFLOW_TRINO="$work/trino" "${PYTHON:-.venv/bin/python}" -m pytest -k trino \
  tests/backends/aws/test_athena.py tests/jobs/test_units.py tests/jobs/test_values.py tests/serving/test_slates.py \
  tests/test_times.py tests/test_zones.py
