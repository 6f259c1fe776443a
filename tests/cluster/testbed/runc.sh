#!/bin/sh
# runc, with the mounts that images.py lists added to every container of a thin image.
#
# Adding them here keeps hostPath out of the pod specs. Sorting puts each mount after its parents,
# so a checkout under /tmp is still seen by a pod that mounts a volume on /tmp.
set -eu

previous=
for word; do
    # A built image has a /usr of its own, and gets nothing from the host.
    if [ "$previous" = --bundle ] && [ ! -e "$word/rootfs/usr/bin" ]; then
        jq --slurpfile extra "$CONTAINER_MOUNTS" \
            '.mounts |= (. + $extra[0] | sort_by(.destination | length))' \
            "$word/config.json" >"$word/config.new"
        mv "$word/config.new" "$word/config.json"
    fi
    previous=$word
done
exec runc "$@"
