#!/usr/bin/env bash
# Athena's join on Trino, against DuckDB's on the same files. Queries and output tables on Trino, and on Athena's driver.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --yes --quiet --prefix "$work/trino" --channel conda-forge trino-server=434
bash .ci/drivers.sh "$work/venv" 'trino|lz4|tzlocal|zstandard'
BANDITFLOW_TRINO="$work/trino" "$work/venv/bin/python" -m pytest -k trino \
  tests/backends/aws/test_athena.py tests/jobs/test_units.py tests/jobs/test_values.py tests/serving/test_slates.py \
  tests/test_times.py tests/test_zones.py tests/jobs/test_repeats.py tests/jobs/test_metric_waits.py \
  tests/warehouses/test_databases.py
