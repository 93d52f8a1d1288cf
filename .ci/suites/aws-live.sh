#!/usr/bin/env bash
# The DAG with every AWS part switched on: over several windows, and on a live scheduler and triggerer.
set -euo pipefail
BANDITFLOW_AWS_LIVE=1 "${PYTHON:-.venv/bin/python}" -m pytest -n 2 tests/backends/aws/test_dag.py -k 'several_windows or live_triggerer'
