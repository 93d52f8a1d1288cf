#!/usr/bin/env bash
# Runs, triggers and backfills on a live Airflow.
set -euo pipefail
BANDITFLOW_LIVE=1 .venv/bin/pytest tests/live/test_live.py tests/live/test_up.py
