#!/usr/bin/env bash
# Train on one GPU of this host.
#
#     launch/one_gpu.sh 0 --config cifar10
set -euo pipefail

if [[ $# -lt 1 || $1 == -* ]]; then
    echo "Usage: $0 GPU [arguments of dre-jax train]" >&2
    exit 2
fi
CUDA_VISIBLE_DEVICES=$1 exec dre-jax train "${@:2}"
