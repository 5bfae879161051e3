#!/usr/bin/env bash
# The steps that ray-hosts.yaml and ray-aws.yaml run on a node. They work in ~/.kvbaton, and may be run again.
set -euo pipefail
# shellcheck source=configs/secrets.sh
source "$(dirname "$0")/secrets.sh"
cd ~/.kvbaton
bin=$PWD/venv/bin

# Ray's copying never deletes, so files that left the checkout would pile up here and be installed. The head therefore
# turns each upload into one archive, which is also all that it passes on to the other nodes.
step_pack() {
    rm -f source/checkout.tar
    [[ -f source/pyproject.toml ]] || fail "no checkout was uploaded: run \`ray up\` from the root of one"
    tar -cf checkout.tar -C source .
    rm -rf source
    mkdir source
    mv checkout.tar source/
}

# Arguments are further packages.
step_install() {
    local python=${KVBATON_PYTHON:-python3} extras=""
    if [[ ! -x $bin/pip ]]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            fail "$python on $HOSTNAME is not Python 3.11 or later: export KVBATON_PYTHON in ~/.bashrc there"
        "$python" -m venv venv
    fi
    if nvidia-smi --list-gpus &>/dev/null; then extras="[cuda]"; fi
    rm -rf build
    mkdir build
    tar -xf source/checkout.tar -C build
    "$bin/pip" install --constraint build/constraints.txt "./build$extras" "$@"
    rm -rf build
}

# `ray down` and `ray exec` need these two on the head's PATH. The venv's python stays off it.
step_link() {
    mkdir -p bin
    ln -sf "$bin/ray" "$bin/kvbaton" bin/
    # shellcheck disable=SC2016 # it is for the user's shell to expand
    local line='export PATH=~/.kvbaton/bin:$PATH'
    grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
}

step_ray() {
    ulimit -n 65536 2>/dev/null || ulimit -n hard
    "$bin/ray" "$@"
}

step_serve() {
    read_secrets secrets.env
    "$bin/python" configs/wait_for_nodes.py "configs/$1"
    "$bin/kvbaton" serve "configs/$1" --address auto --detach
}

chmod 700 . # the secrets' copy has whatever mode the original had
"step_$1" "${@:2}"
