#!/usr/bin/env bash
# A live Airflow as platforms run it: a git bundle, a new disk for each task, a store on moto, and OpenLineage.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Beside .venv, since the other suites run without these providers.
.venv/bin/pip install --quiet --no-warn-script-location --prefix "$work" -c constraints.txt \
  apache-airflow-providers-{git,openlineage,pagerduty}
site=$(echo "$work"/lib/*/site-packages)
PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" BANDITFLOW_PLATFORM=1 .venv/bin/pytest tests/live/test_platform.py "$@"
