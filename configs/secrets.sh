# shellcheck shell=bash
# For node.sh and slurm.sh to source.

fail() {
    echo "kvbaton: $*" >&2
    exit 1
}

# Exports a file's NAME=value lines. It is not sourced, as the shell would print a line that it cannot run. Only
# builtins see the values.
read_secrets() {
    local line number=0 setting='^[[:space:]]*(export +)?([A-Za-z_][A-Za-z_0-9]*) *= *(.*[^[:space:]])?[[:space:]]*$'
    local quoted="^\"(.*)\"$|^'(.*)'$" name value
    while IFS= read -r line || [[ $line ]]; do
        number=$((number + 1)) line=${line#$'\xef\xbb\xbf'}
        if [[ $line =~ ^[[:space:]]*(#|$) ]]; then continue; fi
        [[ $line =~ $setting ]] || fail "line $number of ${1##*/} should be NAME=value"
        name=${BASH_REMATCH[2]} value=${BASH_REMATCH[3]}
        if [[ $value =~ $quoted ]]; then value=${BASH_REMATCH[1]}${BASH_REMATCH[2]}; fi
        if [[ $value ]]; then export "$name=$value"; fi
    done <"$1"
}
