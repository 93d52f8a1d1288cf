#!/usr/bin/env bash
# The DAG with every AWS part switched on, on a live scheduler and triggerer. Too slow for `make test`.
set -euo pipefail
BANDITFLOW_AWS_LIVE=1 "${PYTHON:-.venv/bin/python}" -m pytest tests/aws/test_dag.py -k live_triggerer
