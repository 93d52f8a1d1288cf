#!/usr/bin/env bash
# Many more sequences of steps and mishaps than `make test` has time for.
set -euo pipefail
BANDITFLOW_SEQUENCES=200 OPENBLAS_NUM_THREADS=1 .venv/bin/pytest -s tests/any_order/test_sequences.py
