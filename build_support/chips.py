"""Chooses the GPUs that get native code. A driver can't compile the PTX of a toolkit newer than itself."""

import ctypes
import os
import re
import subprocess
import sys

from build_support.toolkit import Toolkit, driver_library

_OLDEST, _HOPPER = 80, 90
_MAJOR, _MINOR = 75, 76  # the driver's attributes for a compute capability


def architectures(toolkit: Toolkit) -> list[str]:
    """nvcc's flags. All chips but Hopper run the portable code, so theirs is made from sm_80's PTX."""
    listed = subprocess.run([toolkit.nvcc, "--list-gpu-code"], stdout=subprocess.PIPE, text=True, check=True).stdout
    known = {f"sm_{chip}": chip for chip in sorted(map(int, re.findall(r"sm_(\d+)", listed))) if chip >= _OLDEST}
    asked = os.environ.get("GRPOKERN_GPUS", "").replace(",", " ").split()
    if unknown := [name for name in asked if name not in known]:
        raise SystemExit(
            f"GRPOKERN_GPUS names {unknown[0]}, and CUDA {toolkit.version} can build grpokern for {', '.join(known)}"
        )
    wanted = {known[name] for name in asked} or {chip for chip in _present() if chip >= _OLDEST}
    for chip in sorted(wanted - set(known.values())):
        print(f"grpokern: CUDA {toolkit.version} does not know sm_{chip}, which will run PTX", file=sys.stderr)
    native = ",".join(name for name, chip in known.items() if chip == _OLDEST or chip in wanted - {_HOPPER})
    return [f"-gencode=arch=compute_80,code=[{native},compute_80]", "-gencode=arch=compute_90a,code=sm_90a"]


def _present() -> list[int]:
    library, count = driver_library(), ctypes.c_int()
    if library is None or library.cuInit(0) != 0 or library.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []

    def read(attribute: int, device: int) -> int:
        value = ctypes.c_int()
        library.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        return value.value

    return [10 * read(_MAJOR, device) + read(_MINOR, device) for device in range(count.value)]
