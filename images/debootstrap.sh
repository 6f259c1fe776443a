#!/usr/bin/env bash
# debootstrap.sh BUILDER NAME: makes a base image from Debian's packages, unless it exists.
# For a machine that can pull no image. It needs root.
set -euo pipefail

builder=$1 name=$2
if "$builder" inspect --type=image "$name" &>/dev/null; then
    exit
fi

folder=$(mktemp --directory)
trap 'rm -rf --one-file-system "$folder"' EXIT
root=$folder/root
debootstrap --variant=minbase --include=ca-certificates,python3-dev,python3-venv bookworm "$root"
# The first two are copies of this machine's.
rm -rf "${root:?}"/{etc/hostname,etc/resolv.conf,dev/*,var/cache/apt/*,var/lib/apt/lists/*}

cat >"$folder/Dockerfile" <<'END'
FROM scratch
COPY root /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
END
"$builder" build --tag="$name" "$folder"
