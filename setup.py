"""Builds `_grpokern`. Switches, from the environment:

GRPOKERN_CUDA=0 or 1   leave the CUDA back end out, or insist on it (default: build it if nvcc is found)
GRPOKERN_WERROR=1      treat warnings as errors
GRPOKERN_SANITIZE=1    build the C code with ASan and UBSan
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# sm_80 code runs on every Ampere and Ada chip, and its PTX on chips after Hopper.
ARCHITECTURES = ["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90a,code=sm_90a"]
WERROR = os.environ.get("GRPOKERN_WERROR") == "1"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
SANITIZE = SANITIZERS if os.environ.get("GRPOKERN_SANITIZE") == "1" else []


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path().glob(pattern))


def find_nvcc() -> str | None:
    wanted = os.environ.get("GRPOKERN_CUDA")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    if wanted == "1" and nvcc is None:
        raise SystemExit("GRPOKERN_CUDA=1, but there is no nvcc: put it on PATH or set CUDA_HOME")
    return nvcc


class Build(build_ext):  # type: ignore[misc]
    def build_extension(self, ext: Extension) -> None:
        ext.extra_compile_args += ["-isystem", str(distribution("apache-tvm-ffi").locate_file("tvm_ffi/include"))]
        if nvcc := find_nvcc():
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                ext.extra_objects = list(pool.map(lambda cu: self.compile_cuda(nvcc, cu), files("kernels/cuda/*.cu")))
            toolkit = Path(nvcc).resolve().parent.parent
            ext.define_macros.append(("GK_WITH_CUDA", "1"))
            ext.library_dirs += [str(toolkit / "lib64"), str(toolkit / "lib")]
            ext.libraries += ["cudart_static", "stdc++", "dl", "rt"]
        self.force = True  # timestamps don't show that a switch has changed
        super().build_extension(ext)

    def compile_cuda(self, nvcc: str, source: str) -> str:
        target = Path(self.build_temp, source).with_suffix(".o")
        inputs = [source, __file__, nvcc, *files("kernels/*.h", "kernels/cuda/*.cuh")]
        if not target.exists() or target.stat().st_mtime < max(map(os.path.getmtime, inputs)):
            target.parent.mkdir(parents=True, exist_ok=True)
            flags = ["-std=c++17", "-O3", "-Ikernels", "-Ikernels/cuda", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall"]
            flags += ["-Werror=all-warnings"] if WERROR else []
            subprocess.run([nvcc, "-c", source, "-o", target, *ARCHITECTURES, *flags], check=True)
        return str(target)


extension = Extension(
    "_grpokern",
    sources=files("csrc/*/*.c", "kernels/*.c", "kernels/cpu/*.c"),
    include_dirs=["csrc", "kernels"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    libraries=["m"],
    extra_compile_args=[
        *["-std=c11", "-O3", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"],
        *["-Wall", "-Wextra", "-Wshadow", *(["-Werror"] if WERROR else [])],
        *([*SANITIZE, "-fno-wrapv"] if SANITIZE else ["-g0"]),
    ],
    # Our copy of the CUDA runtime must not be mistaken for torch's.
    extra_link_args=["-fopenmp", "-Wl,--exclude-libs,ALL", *SANITIZE],
)

setup(ext_modules=[extension], cmdclass={"build_ext": Build}, options={"bdist_wheel": {"py_limited_api": "cp311"}})
