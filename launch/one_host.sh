#!/usr/bin/env bash
# Train on several GPUs of this host, in one process. Without GPUs, as many CPU devices stand in.
#
#     launch/one_host.sh 0,1,2 --config cifar10
set -euo pipefail

if [[ $# -lt 1 || $1 == -* ]]; then
    echo "Usage: $0 GPU,GPU,... [arguments of dre-jax train]" >&2
    exit 2
fi
IFS=, read -ra gpus <<<"$1"
CUDA_VISIBLE_DEVICES=$1 JAX_NUM_CPU_DEVICES=${#gpus[@]} exec dre-jax train "${@:2}"
