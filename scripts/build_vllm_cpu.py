"""Give an installed vLLM 0.31.0 wheel, which is built for CUDA, just enough CPU kernels to run a Llama.

    CXX=g++-14 python scripts/build_vllm_cpu.py UNPACKED_SOURCE_PACKAGE

For tests only: x86-64 with AVX2, and no oneDNN, whose sources vLLM's own build would fetch.
"""

import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

KERNELS = "utils spec_decode_utils cpu_isa activation layernorm pos_encoding"
LEFT_OUT = "dnn|int8|moe|mla|delta|gdn|conv1d|mamba|selective"
FLAGS = "-O2 -std=c++20 -fPIC -fopenmp -mavx2 -mf16c -w -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED"
FLAGS += " -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=0x03080000"


def main():
    folder = Path(sys.argv[1]).resolve() / "csrc" / "cpu"
    subprocess.run([sys.executable, "generate_cpu_attn_dispatch.py"], cwd=folder, check=True)
    statement = rf'ops\.(def|impl)\(\s*"\w*({LEFT_OUT}).*?\);\n'
    bindings = re.sub(statement, "\n", (folder / "torch_bindings.cpp").read_text(), flags=re.DOTALL)
    (folder / "fewer_bindings.cpp").write_text(bindings)
    # Most of the time goes on torch's headers, so the small files are compiled as one.
    (folder / "together.cpp").write_text("".join(f'#include "{name}.cpp"\n' for name in KERNELS.split()))

    package = Path(importlib.util.find_spec("vllm").origin).parent
    includes = [folder.parent, sysconfig.get_path("include"), *cpp_extension.include_paths()]
    command = [os.environ.get("CXX", "g++"), "-shared", *FLAGS.split(), *(f"-I{path}" for path in includes)]
    command += ["cpu_attn.cpp", "together.cpp", "fewer_bindings.cpp"]
    command += [f"-L{cpp_extension.library_paths()[0]}", "-ltorch_cpu", "-lc10", "-o", package / "_C.abi3.so"]
    subprocess.run(command, cwd=folder, check=True)
    # vLLM picks one of these names by the CPU's features. This build serves for all.
    for name in ("_C_AVX2", "_C_AVX512"):
        (package / f"{name}.abi3.so").unlink(missing_ok=True)
        (package / f"{name}.abi3.so").symlink_to("_C.abi3.so")


if __name__ == "__main__":
    main()
