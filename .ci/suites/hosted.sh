#!/usr/bin/env bash
# A built wheel as MWAA and Composer install it: under Airflow's own constraints file, on Python 3.12.
set -euo pipefail
version=3.3.1
official="${BANDITFLOW_REFERENCE:?}/airflow-$version-constraints.txt"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

micromamba create --yes --quiet --prefix "$work/python" --channel conda-forge python=3.12 pip
python="$work/python/bin/python"
install=("$python" -m pip install --quiet --no-compile --root-user-action ignore)
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
wheel=$(echo "$work"/banditflow-*.whl)
"${install[@]}" -c "$official" "apache-airflow==$version" "$wheel[postgres]"
"$python" -m pip check
"${install[@]}" --dry-run -c "$official" "$wheel[ray]"

"${install[@]}" -c "$official" hypothesis 'moto[server]' pytest pytest-xdist
# The fake Athena translates with sqlglot, and the official version writes SQL that DuckDB refuses.
"${install[@]}" --no-deps -c constraints.txt sqlglot
BANDITFLOW_AWS_LIVE=1 "$python" -m pytest -n 2 -k 'not live_triggerer' \
  tests/backends/aws/test_dag.py tests/airflow/test_dag.py tests/promises/test_stored.py tests/jobs/test_join.py tests/demo/test_up.py
