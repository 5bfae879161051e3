#!/usr/bin/env bash
# kvbaton as a Slurm job. From the root of the checkout, with kvbaton's venv active:
#
#     sbatch --nodes 2 --gpus-per-node 8 configs/slurm.sh configs/cluster.yaml
#     scancel --batch --signal TERM JOB_ID      drains, and ends the job
#
# docs/slurm.md has the rest. Flags of sbatch override these lines.
#SBATCH --job-name=kvbaton
#SBATCH --output=kvbaton-%j.log
#SBATCH --time=04:00:00
# Ray counts all of a node's cores and memory, and its ports are fixed.
#SBATCH --exclusive
#SBATCH --mem=0
# A lost node costs a pause, not the job.
#SBATCH --no-kill
# Drain two minutes before the time is up. B: tells only this script, and not Ray's own processes.
#SBATCH --signal=B:TERM@120
set -euo pipefail

if [[ ! -f configs/run_node.py ]]; then
    echo "kvbaton: run sbatch from the root of a checkout that every node can see" >&2
    exit 1
fi
source configs/secrets.sh

config=${1:-configs/cluster.yaml}
secrets=~/.config/kvbaton/secrets.env
ray_port=6379

# The address that Slurm reaches this node by. Debian also gives a host's own name a loopback address.
own_address() {
    local name
    name=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
    getent ahostsv4 "$name" | awk '!/^127\./ && !found++ { print $1 }'
}

# A step for each node, so that the loss of one leaves the others. Slurm ends them when this script ends.
start_other_nodes() {
    local node
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
        if [[ $node == "$SLURMD_NODENAME" ]]; then continue; fi
        srun --nodes=1 --ntasks=1 --nodelist="$node" --cpu-bind=none --export=ALL \
            env -u KVBATON_API_KEY -u KVBATON_ADMIN_KEY \
            python configs/run_node.py "$config" ray start --address="$1:$ray_port" &
    done
}

[[ ${SLURM_JOB_NODELIST:-} ]] || fail "this is a batch script: submit it with sbatch"
command -v kvbaton >/dev/null || fail "kvbaton is not on the PATH: activate its venv before sbatch"
if [[ -e $secrets ]]; then read_secrets "$secrets"; fi
[[ ${KVBATON_API_KEY:-} ]] || fail "other users can reach a node's ports, so set KVBATON_API_KEY in $secrets"
echo "the head is $SLURMD_NODENAME"

# On one node the embedded Ray does, which listens only on loopback.
if ((SLURM_JOB_NUM_NODES == 1)); then exec kvbaton serve --config "$config"; fi

address=$(own_address) || true
[[ $address ]] || fail "found no IPv4 address of $SLURMD_NODENAME that the other nodes could reach"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
start_other_nodes "$address"
exec python configs/run_node.py --nodes "$SLURM_JOB_NUM_NODES" "$config" \
    ray start --head --node-ip-address="$address" --port="$ray_port"
