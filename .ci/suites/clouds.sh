#!/usr/bin/env bash
# The store's contract for az:// on Microsoft's Azurite, and for gs:// on gcp-storage-emulator.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

npm install --silent --no-audit --no-fund --prefix "$work" azurite@3.35.0
.venv/bin/pip install --quiet -c constraints.txt -e '.[azure,gcs]' gcp-storage-emulator
BANDITFLOW_AZURITE="$work/node_modules/.bin/azurite-blob" \
  .venv/bin/pytest tests/storage tests/store/test_contract.py -k 'not s3 and not dynamodb and not folder'
