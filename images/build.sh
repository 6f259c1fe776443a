#!/usr/bin/env bash
# build.sh BUILDER OPTION...: `BUILDER build`, with this shell's package index, proxy and CA.
# with-mirrors applies them inside the build.
set -euo pipefail

builder=$1
shift

mirrors=$(mktemp)
trap 'rm "$mirrors"' EXIT
index=${UV_DEFAULT_INDEX:-${PIP_INDEX_URL:-}}
[[ -z $index ]] || export UV_DEFAULT_INDEX=$index PIP_INDEX_URL=$index
for name in UV_DEFAULT_INDEX PIP_INDEX_URL {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY; do
    [[ -z ${!name:-} ]] || echo "export $name=${!name@Q}"
done >"$mirrors"

# The host's network, because a proxy is often on its loopback.
options=(--network=host "--secret=id=mirrors,src=$mirrors")
ca=${SSL_CERT_FILE:-${PIP_CERT:-}}
[[ -z $ca ]] || options+=("--secret=id=ca,src=$ca")
# Unlike Docker, buildah caches no step unless it is asked to.
export BUILDAH_LAYERS=true

"$builder" build "${options[@]}" "$@"
