#!/usr/bin/env bash
# The Learning tab, the trigger form and the Backfill dialog in Debian's Chromium, and the manual's first
# experiment. That shares one `banditflow up` with the backfills, since both wait for real minutes to pass.
set -euo pipefail
command -v chromium >/dev/null || flock .ci/run sh -c 'apt-get update -qq && apt-get install -y -qq chromium' >/dev/null
.venv/bin/pip install --quiet -c constraints.txt playwright
# Beside .venv, since the other suites run without this auth manager.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/pip install --quiet --no-warn-script-location --prefix "$work" -c constraints.txt apache-airflow-providers-fab
BANDITFLOW_FAB=$(echo "$work"/lib/*/site-packages) BANDITFLOW_BROWSER=1 .venv/bin/pytest \
  tests/browser/test_{report,tab,states,form}.py tests/live/test_tutorial.py tests/browser/test_backfills.py
