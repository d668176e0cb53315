#!/usr/bin/env bash
# Try this checkout on the machine's GPU, offline and within ten minutes:
#     scripts/try_card.sh [FOLDER]
# It needs Python with jax, and a C compiler. It installs nothing, and leaves its results in FOLDER.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-card-results}
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out" "$work/site/jax_anygpu-0.dist-info"

# As pip would lay it out. Building a wheel would need hatchling.
cp -r "$root/src/anygpu" "$work/site/"
library=libanygpu.$([ "$(uname)" = Darwin ] && echo dylib || echo so)
mapfile -t sources < <(find "$root/core" -name '*.c')
"${CC:-cc}" -std=c11 -O2 -shared -fPIC -fvisibility=hidden -I"$root/core" "${sources[@]}" \
    -o "$work/site/anygpu/runtime/core/$library" -pthread -ldl || exit
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/pyproject.toml")
printf 'Metadata-Version: 2.1\nName: jax-anygpu\nVersion: %s\n' "$version" >"$work/site/jax_anygpu-0.dist-info/METADATA"
printf '[jax_plugins]\nanygpu = anygpu.plugin\n' >"$work/site/jax_anygpu-0.dist-info/entry_points.txt"
# pip brings its own copies of the dependencies of ours that a machine with jax may well lack.
for name in packaging platformdirs; do
    "$python" -c "import $name" 2>/dev/null ||
        ln -s "$("$python" -c "import pip._vendor.$name as p; print(p.__path__[0])")" "$work/site/$name"
done

export PYTHONPATH="$work/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export ANYGPU_CACHE_DIR="$work/cache" ANYGPU_CONFIG="$work/settings.toml"
status=0

# step FILE DEADLINE WORD...: runs `anygpu WORD...`, until DEADLINE seconds after this script began.
step() {
    local file=$1 left=$(($2 - SECONDS))
    shift 2
    echo "== anygpu $* (at $SECONDS s)"
    timeout $((left > 1 ? left : 1)) "$python" -m anygpu.cli "$@" >>"$out/$file" 2>>"$out/errors.txt" ||
        { echo "   ended with status $?"; status=1; }
}

for file in devices check suite errors; do : >"$out/$file.txt"; done
step devices.txt 30 devices
step check.txt 200 check
if grep -q 'vulkan:' "$out/devices.txt"; then step check.txt 300 check --device vulkan; fi
# A few rows at a time, so that what was measured is kept if time runs out.
for rows in "matmul chain softmax dispatch" "attention gpt2 mobilenet" "transformer resnet" \
    "scan pallas sort cumsum scatter fft cholesky"; do
    # shellcheck disable=SC2086
    step suite.txt 570 bench suite $rows --rounds 3 --peers jax-cuda
done
cat "$out/check.txt" "$out/suite.txt"
exit $status
