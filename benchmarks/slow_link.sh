#!/usr/bin/env bash
# Every layout, measured beside its prediction, between two processes that share 1 Gbit/s.
# Needs root and iproute2: the link is the loopback of a network namespace that lives as long as this script.
set -euo pipefail
exec unshare --net bash -euc '
    ip link set lo up
    tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 100ms
    # Both directions pass through the one queue, so each process sends at half of 0.125 GB/s.
    "$0" -m alexnet_jax plan --config imagenet_torchvision --devices 2 --processes 2 --batch-size 64 \
        --link-gbytes 0.0625 --measure "$@"
' "${PYTHON:-.venv/bin/python}" "$@"
