#!/usr/bin/env bash
# Each benchmark at a small size, so that none rots.
set -euo pipefail
BANDITFLOW_BENCHMARKS=1 .venv/bin/pytest -n 2 tests/test_benchmarks.py
