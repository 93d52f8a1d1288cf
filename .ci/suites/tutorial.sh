#!/usr/bin/env bash
# The manual's first experiment, on `banditflow up`. It waits for real minutes to pass.
set -euo pipefail
BANDITFLOW_TUTORIAL=1 .venv/bin/pytest tests/live/test_tutorial.py
