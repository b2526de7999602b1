#!/usr/bin/env bash
# Train in several processes on this host, each with one GPU if there are any.
#
#     launch/local_processes.sh 2 --config digits
set -euo pipefail

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ ]]; then
    echo "Usage: $0 PROCESSES [arguments of dre-jax train]" >&2
    exit 2
fi
count=$1
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"

running=()
stop() { kill "${running[@]}" 2>/dev/null || true; }
trap stop INT TERM
for ((id = 0; id < count; id++)); do
    CUDA_VISIBLE_DEVICES=${gpus[id]:-$id} dre-jax train "${@:2}" \
        --coordinator "127.0.0.1:$port" --processes "$count" --process-id "$id" &
    running+=($!)
done

# After a failure or a signal, the others are asked to stop, which lets them save if they can.
status=0
for ((ended = 0; ended < count && status == 0; ended++)); do
    wait -n || status=$?
done
stop
until wait; do :; done
exit "$status"
