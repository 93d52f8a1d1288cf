#!/usr/bin/env bash
# The Learning tab and the trigger form in Debian's Chromium.
set -euo pipefail
command -v chromium >/dev/null || { apt-get update -qq && apt-get install -y -qq chromium >/dev/null; }
.venv/bin/pip install --quiet -c constraints.txt playwright
BANDITFLOW_BROWSER=1 .venv/bin/pytest tests/browser
