"""Builds `_grpokern`. docs/install.md describes the switches that it reads from the environment."""

import os
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

from build_support import nvcc, toolkit

WERROR = os.environ.get("GRPOKERN_WERROR") == "1"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
SANITIZE = SANITIZERS if os.environ.get("GRPOKERN_SANITIZE") == "1" else []


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path().glob(pattern))


class Build(build_ext):  # type: ignore[misc]
    def build_extension(self, ext: Extension) -> None:
        ext.extra_compile_args += ["-isystem", str(distribution("apache-tvm-ffi").locate_file("tvm_ffi/include"))]
        ext.extra_compile_args += ["-isystem", np.get_include()]
        if cuda := toolkit.choose():
            sources, headers = files("kernels/cuda/**/*.cu"), files("kernels/*.h", "kernels/cuda/**/*.cuh")
            ext.extra_objects = nvcc.compile_all(cuda, sources, headers, Path(self.build_temp), strict=WERROR)
            ext.extra_objects.append(nvcc.static_runtime(cuda))
            ext.define_macros.append(("GK_WITH_CUDA", "1"))
            ext.libraries += ["stdc++", "dl", "rt"]
        self.force = True  # timestamps don't show that a switch has changed
        super().build_extension(ext)


extension = Extension(
    "_grpokern",
    sources=files("csrc/**/*.c", "kernels/*.c", "kernels/cpu/**/*.c"),
    include_dirs=["csrc", "kernels"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    libraries=["m"],
    extra_compile_args=[
        *["-std=c11", "-O3", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"],
        *["-Wall", "-Wextra", "-Wshadow", *(["-Werror"] if WERROR else [])],
        *([*SANITIZE, "-O1", "-fno-wrapv"] if SANITIZE else ["-g0"]),
    ],
    # Our copy of the CUDA runtime must not be mistaken for torch's.
    extra_link_args=["-fopenmp", "-Wl,--exclude-libs,ALL", *SANITIZE],
)

setup(ext_modules=[extension], cmdclass={"build_ext": Build}, options={"bdist_wheel": {"py_limited_api": "cp311"}})
