#!/usr/bin/env bash
# Run the kernel tests and a tiny model on an emulated aarch64 processor, or else run Python with the arguments given.
#
#   scripts/arm.sh [ARGUMENT...]
#
# It needs Debian's packages qemu-user and mmdebstrap. Debian's arm64 Python and PyPI's aarch64 wheels are unpacked
# once, into build/arm or $ARM_ROOT. The emulated processor has every extension, unless $QEMU_CPU names another:
# neoverse-n1 lacks bfdot, and cortex-a72 also lacks sdot. Emulation shows whether results are right, and not the speed.
set -euo pipefail
cd "$(dirname "$0")/.."

for program in qemu-aarch64 mmdebstrap; do
    command -v $program >/dev/null || { echo "$program is missing. Run: apt install qemu-user mmdebstrap" >&2 && exit 2; }
done
root=$(realpath -m "${ARM_ROOT:-build/arm}")

if [ ! -e "$root/installed" ]; then
    rm -rf "$root/debian" "$root/wheels"
    mkdir -p "$root"
    mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3,libstdc++6 bookworm "$root/debian"
    # This is the last release of torch whose aarch64 wheel needs no CUDA libraries. pip judges torch's dependencies by
    # the machine that it runs on, and would fetch them all the same, so torch is installed apart.
    install=(python3 -m pip install --quiet --target "$root/wheels" --only-binary :all: --python-version 3.11)
    for glibc in 17 27 28; do install+=(--platform "manylinux_2_${glibc}_aarch64"); done
    "${install[@]}" --no-deps torch==2.10.0
    "${install[@]}" filelock hypothesis jinja2 joblib networkx numba psutil pytest pytest-xdist rich sympy "transformers<6"
    touch "$root/installed"
fi

# Python takes this file for its own executable, so that the child processes which it starts are emulated too.
cat >"$root/debian/usr/bin/python" <<EOF
#!/bin/sh
exec qemu-aarch64 -L "$root/debian" -0 "\$0" "$root/debian/usr/bin/python3.11" "\$@"
EOF
chmod +x "$root/debian/usr/bin/python"

# qemu shows the host's /proc/cpuinfo, from which LLVM would learn nothing. Pointer authentication is slow to emulate.
export NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=+neon QEMU_CPU=${QEMU_CPU:-max,sve=off,sme=off,pauth=off}
export PYTHONPATH="$PWD:$root/wheels" NUMBA_CACHE_DIR="$root/numba"
if [ $# -eq 0 ]; then set -- -m pytest -n0 tests/kernels/test_{kernels,products,threads,extensions}.py; fi
exec "$root/debian/usr/bin/python" "$@"
