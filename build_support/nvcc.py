"""Compiles the CUDA sources, and keeps their objects for the next build."""

import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_support.chips import architectures
from build_support.toolkit import Toolkit

FLAGS = ["-std=c++17", "-O3", "-Ikernels", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall"]
STRICT = ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warning-as-error"]


def compile_all(toolkit: Toolkit, sources: list[str], headers: list[str], folder: Path, *, strict: bool) -> list[str]:
    """Returns an object file for each source."""
    flags = [*architectures(toolkit), *FLAGS, *(STRICT if strict else [])]
    # Timestamps don't show a change of toolkit or flags, so each pairing has its own objects.
    folder /= f"cuda-{toolkit.version}-" + hashlib.sha256(repr((toolkit.banner, flags)).encode()).hexdigest()[:8]
    folder.mkdir(parents=True, exist_ok=True)

    def compile_one(source: str) -> str:
        target = folder / "-".join(Path(source).with_suffix(".o").parts)
        if not target.exists() or target.stat().st_mtime < max(map(os.path.getmtime, [source, *headers])):
            partial = target.with_suffix(".partial.o")  # an interrupted nvcc must not leave an object that looks new
            if subprocess.run([toolkit.nvcc, "-c", source, "-o", partial, *flags]).returncode != 0:
                raise SystemExit(
                    f"{toolkit.nvcc} (CUDA {toolkit.version}) could not compile {source}; its errors are above. It "
                    "needs a g++ that it supports, which NVCC_CCBIN can name. CUDA_HOME chooses another toolkit, and "
                    "GRPOKERN_CUDA=0 builds for the CPU only."
                )
            partial.replace(target)
        return str(target)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(compile_one, sources))


def static_runtime(toolkit: Toolkit) -> str:
    """By its path where the toolkit has it: Python's own -L flags come first, and may lead to another version."""
    home = Path(toolkit.nvcc).resolve().parent.parent
    return str(min(home.glob("lib*/libcudart_static.a"), default="-lcudart_static"))
