#!/usr/bin/env bash
# Install an engine into a venv of its own, once, and run its tests there, or else the command given.
#
#   scripts/engine.sh llama-cpp|vllm|vllm-registry [COMMAND...]
#
# The venv is build/ENGINE, or $ENGINE_VENV. vllm needs Linux on x86-64, and GCC 14 as $CXX or else micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

engine=${1:-}
case $engine in
    llama-cpp | vllm | vllm-registry) shift ;;
    *) echo "Name an engine: $0 llama-cpp|vllm|vllm-registry [COMMAND...]" >&2 && exit 2 ;;
esac
venv=$(realpath -m "${ENGINE_VENV:-build/$engine}")
[ -x "$venv/bin/python" ] || python3 -m venv "$venv"
export PATH="$venv/bin:$PATH" PYTHONPATH="$PWD"
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1

# vLLM's wheel without its CUDA dependencies: the source package lists those that every device needs.
install_vllm() {
    pip install --quiet "setuptools>=77,<81" setuptools-scm setuptools-rust wheel
    VLLM_VERSION_OVERRIDE=$1 VLLM_TARGET_DEVICE=empty \
        pip download --quiet --no-deps --no-binary vllm --no-build-isolation --dest "$venv/src" "vllm==$1"
    tar -xf "$venv/src/vllm-$1.tar.gz" -C "$venv/src"
    pip install --quiet -r "$venv/src/vllm-$1/requirements/common.txt" "${@:2}"
    pip install --quiet --no-deps "vllm==$1"
}

if [ ! -e "$venv/installed" ]; then
    pip install --quiet torch==2.13.0
    case $engine in
        llama-cpp) pip install --quiet llama-cpp-python==0.3.38 gguf ;;
        vllm-registry) install_vllm 0.35.0 ;;
        vllm)
            install_vllm 0.31.0 transformers==5.17.0 numba==0.65.0
            if [ -z "${CXX:-}" ]; then
                micromamba create --quiet --yes --prefix "$venv/gcc" --channel conda-forge gxx_linux-64=14
                export CXX="$venv/gcc/bin/x86_64-conda-linux-gnu-g++"
            fi
            python scripts/build_vllm_cpu.py "$venv/src/vllm-0.31.0"
            ln -sf "$("$CXX" -print-file-name=libstdc++.so.6)" "$venv/libstdc++.so.6"
            ;;
    esac
    pip install --quiet --editable . hypothesis pytest
    touch "$venv/installed"
fi

# The kernels need their compiler's C++ library, which may be newer than the system's.
if [ -e "$venv/libstdc++.so.6" ]; then export LD_PRELOAD="$venv/libstdc++.so.6"; fi
if [ $# -eq 0 ]; then set -- python -m pytest -m engine "tests/engines/test_${engine//-/_}.py"; fi
exec "$@"
