#!/usr/bin/env bash
# Build the runtime image with buildah, and run `train` and `serve` in it.
# No image registry is needed: the base is a Debian with Python, made from the host's apt sources.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

command -v mmdebstrap >/dev/null || flock .ci/run sh -c 'apt-get update -qq && apt-get install -y -qq mmdebstrap' >/dev/null
micromamba create --yes --quiet --prefix "$work/tools" --channel conda-forge buildah netavark
export PATH="$work/tools/bin:$PATH" BUILDAH_ISOLATION=chroot
export CONTAINERS_CONF="$work/containers.conf" CONTAINERS_STORAGE_CONF="$work/storage.conf"
cat >"$CONTAINERS_CONF" <<CONF
[containers]
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=4096:4096"]
[engine]
helper_binaries_dir = ["$work/tools/lib/podman"]
CONF
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s"\nrunroot = "%s"\n' "$work/graph" "$work/run" >"$CONTAINERS_STORAGE_CONF"
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >"$work/policy.json"
policy=(--signature-policy "$work/policy.json")

mmdebstrap --quiet --variant=apt --include=python3-venv --mode=root bookworm "$work/base" /etc/apt/sources.list.d/debian.sources
# The base trusts the certificates that the host does.
install -D /etc/ssl/certs/ca-certificates.crt "$work/base/etc/ssl/certs/ca-certificates.crt"
printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\ncompile = no\n' >"$work/base/etc/pip.conf"
base=$(buildah from scratch)
buildah add --quiet "$base" "$work/base" /
buildah commit --quiet --rm "${policy[@]}" "$base" base

buildah build "${policy[@]}" --pull=never --network host --target runtime --build-arg PYTHON_IMAGE=localhost/base --tag runtime .
BANDITFLOW_CONTAINER=$(buildah from --pull=never "${policy[@]}" runtime) \
  "${PYTHON:-.venv/bin/python}" -m pytest tests/backends/aws/test_image.py
