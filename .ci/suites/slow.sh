#!/usr/bin/env bash
# What `make test` has no time for: jobs on the fake AWS, long DAG runs, many processes, and simulations.
set -euo pipefail
.venv/bin/pytest -n 2 --dist loadgroup -m slow --deselect tests/any_order/test_sequences.py
