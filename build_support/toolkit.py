"""Chooses the CUDA toolkit: one that can build the kernels, and whose code this machine's driver can run."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from typing import NamedTuple


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Toolkit(NamedTuple):
    nvcc: str
    version: Version
    banner: str  # what `nvcc --version` prints, which names the exact build


OLDEST = Version(12, 5)  # the first with cudaGetDriverEntryPointByVersion
WHEELS = Version(13, 0)  # CUDA 12's compiler wheels hold ptxas but no nvcc
USUAL_HOME = "/usr/local/cuda"


def choose() -> Toolkit | None:
    """None means a build for the CPU alone, which a machine with a driver gets only by asking."""
    wanted = _wanted()
    if wanted is False:
        return None
    driver, found = _driver(), _toolkits()
    limit = None if wanted else driver
    # A later minor version runs too, as native code: the driver can't compile its PTX.
    chosen = _first(found, limit) or (limit and _first(found, Version(limit.major, sys.maxsize)))
    if chosen:
        print(f"grpokern: building with CUDA {chosen.version} ({chosen.nvcc})", file=sys.stderr)
        return chosen
    seen = ", ".join(f"CUDA {toolkit.version} ({toolkit.nvcc})" for toolkit in found) or "no nvcc"
    problem = f"grpokern needs a toolkit of CUDA {OLDEST} or newer, and found {seen}."
    if not wanted and driver is None:
        print(f"{problem} There is no NVIDIA driver either, so this build is for the CPU only.", file=sys.stderr)
        return None
    if limit:
        problem += f" The NVIDIA driver supports CUDA {limit}."
    raise SystemExit(f"{problem}\n{_remedy(limit)}\nOr set GRPOKERN_CUDA=0 to build for the CPU only.")


def wheels_needed() -> list[str]:
    """The build requirements that give `choose` a toolkit where the machine has none that fits."""
    wanted, driver = _wanted(), _driver()
    if wanted is False or not (wanted or (driver and driver >= WHEELS)):
        return []
    return [] if _first(_toolkits(), None if wanted else driver) else [_wheels(driver)]


def _wanted() -> bool | None:
    value = os.environ.get("GRPOKERN_CUDA", "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"GRPOKERN_CUDA must be 0 or 1, not {value!r}")
    return value == "1" if value else None


def driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _driver() -> Version | None:
    """The newest CUDA that the driver supports. Asking opens no device."""
    library, version = driver_library(), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(version)) != 0:  # a toolkit's stub of the driver
        return None
    return Version(version.value // 1000, version.value % 1000 // 10)


def _toolkits() -> list[Toolkit]:
    """In order of preference."""
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", f"{USUAL_HOME}/bin/nvcc"]
    for wheel in distributions(name="nvidia-cuda-nvcc"):
        places.append(str(wheel.locate_file(f"nvidia/cu{WHEELS.major}/bin/nvcc")))
    found = []
    for nvcc in dict.fromkeys(filter(None, map(shutil.which, places))):
        banner = subprocess.run([nvcc, "--version"], stdout=subprocess.PIPE, text=True).stdout
        release = re.search(r"release (\d+)\.(\d+)", banner)
        if release is None:
            raise SystemExit(f"`{nvcc} --version` names no CUDA release: set CUDA_HOME to a toolkit that works")
        found.append(Toolkit(nvcc, Version(int(release[1]), int(release[2])), banner))
    return found


def _first(found: list[Toolkit], limit: Version | None) -> Toolkit | None:
    return next((toolkit for toolkit in found if OLDEST <= toolkit.version <= (limit or toolkit.version)), None)


def _wheels(driver: Version | None) -> str:
    """The newest that the driver runs, since a new system's gcc and glibc need a new nvcc. Else the oldest."""
    newest = max(driver or WHEELS, WHEELS)
    below = Version(newest.major, newest.minor + 1) if newest.major == WHEELS.major else WHEELS.major + 1
    return f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]>={WHEELS},<{below}"


def _remedy(driver: Version | None) -> str:
    if driver is None or driver >= WHEELS:
        return f"A build without isolation can't fetch NVIDIA's compiler itself: pip install '{_wheels(driver)}'"
    update = f"the driver to one for CUDA {WHEELS.major}, and the build will fetch NVIDIA's compiler itself."
    if driver.major < OLDEST.major:
        return f"Update {update}"
    return (
        f"Install a CUDA {driver.major} toolkit and set CUDA_HOME to it. NVIDIA's wheels for it have no nvcc, but "
        f"conda-forge has one: conda install -c conda-forge cuda-nvcc={driver.major}\nOr update {update}"
    )
