"""Which toolkit a build takes, beside mock drivers and toolkits, and what it refuses to compile."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import _grpokern

ROOT = Path(__file__).parents[2]
WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]>=13.0,<"
MOCK_NVCC = """#!/bin/sh
if [ "$1" = --version ]; then echo "Cuda compilation tools, release {0}, V{0}.1"; exit; fi
if [ "$1" = --list-gpu-code ]; then printf 'sm_%s\\n' 75 80 86 89 90 100 120; exit; fi
echo "$2" >>compiled
echo {0} >"$4"
[ ! -e broken ]
"""
SPILLING = """
// 1,024 threads in two blocks leave each 32 registers, for LIVE values that all stay live.
extern "C" __global__ void __launch_bounds__(1024, 2) greedy(float *x, int rounds) {
    float v[LIVE];
#pragma unroll
    for (int i = 0; i < LIVE; i++) v[i] = x[threadIdx.x + 1024 * i];
    while (rounds--) {
#pragma unroll
        for (int i = 0; i < LIVE; i++) v[i] *= v[(i + 1) % LIVE];
    }
#pragma unroll
    for (int i = 0; i < LIVE; i++) x[threadIdx.x + 1024 * i] = v[i];
}
"""


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    """Gives a folder for LD_LIBRARY_PATH. With None, its library can't be loaded, which hides a real driver too."""

    @functools.cache
    def make(version, chips=()):
        library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
        library.touch()
        if version is not None:
            major, minor = (0, 0) if version == "stub" else map(int, version.split("."))
            flags = ["-shared", "-fPIC", f"-DVERSION={1000 * major + 10 * minor}", f"-DCHIPS={str([*chips, 0])[1:-1]}"]
            subprocess.run(["gcc", *flags, ROOT / "tests/support/mock_driver.c", "-o", library], check=True)
        return str(library.parent)

    return make


def mock_toolkit(home, version):
    nvcc = home / "bin/nvcc"
    nvcc.parent.mkdir(parents=True, exist_ok=True)
    nvcc.write_text(MOCK_NVCC.format(version))
    nvcc.chmod(0o755)
    os.utime(nvcc, (0, 0))  # packages keep their files' times


@pytest.fixture
def machine(drivers, tmp_path):
    """Runs Python on a machine with this driver, this toolkit in CUDA_HOME, and this compiler wheel."""

    def run(code, driver=None, toolkit=None, wheel=None, chips=(), **variables):
        if toolkit:
            mock_toolkit(tmp_path / "cuda home", toolkit)
        if wheel:
            mock_toolkit(tmp_path / "nvidia/cu13", wheel)
            (tmp_path / f"nvidia_cuda_nvcc-{wheel}.dist-info").mkdir()
        env = {"PYTHONPATH": f"{ROOT}:{tmp_path}", "CUDA_HOME": str(tmp_path / "cuda home"), "PATH": os.defpath}
        env |= {"LD_LIBRARY_PATH": f"{drivers(driver, chips)}:{os.environ.get('LD_LIBRARY_PATH', '')}", **variables}
        command = [sys.executable, "-S", "-c", f"from build_support import chips, nvcc, toolkit\n{code}"]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


CHOOSE = "chosen = toolkit.choose(); print(chosen and chosen.version)"
NEEDS = "print(*toolkit.wheels_needed())"


@pytest.mark.parametrize(
    ("driver", "toolkit", "switch", "chosen"),
    [
        (None, None, "", None),
        ("stub", None, "", None),
        (None, "11.8", "", None),
        (None, "13.0", "", "13.0"),
        ("stub", "13.0", "", "13.0"),
        ("13.0", "13.0", "", "13.0"),
        ("13.2", "12.6", "", "12.6"),
        ("12.4", "12.8", "", "12.8"),
        ("12.10", "12.9", "", "12.9"),
        ("12.8", "13.0", "1", "13.0"),
        ("13.0", "13.2", "1", "13.2"),
        ("13.0", "13.0", "0", None),
        ("13.0", None, "0", None),
        ("11.4", None, "0", None),
    ],
)
def test_a_machine_that_needs_no_wheels_gets_none(machine, driver, toolkit, switch, chosen):
    result = machine(f"{NEEDS}\n{CHOOSE}", driver, toolkit, GRPOKERN_CUDA=switch)
    assert result.stdout == f"\n{chosen}\n", result.stderr
    assert ("for the CPU only" in result.stderr) == (chosen is None and switch != "0")


@pytest.mark.parametrize(
    ("driver", "toolkit", "switch", "below"),
    [
        ("13.0", None, "", "13.1"),
        ("13.3", None, "", "13.4"),
        ("14.0", None, "", "14"),
        ("13.0", "11.8", "", "13.1"),
        ("13.0", "12.4", "", "13.1"),
        ("13.0", "13.2", "", "13.1"),
        ("13.1", "14.0", "", "13.2"),
        (None, None, "1", "13.1"),
        ("12.8", "12.4", "1", "13.1"),
    ],
)
def test_wheels_are_asked_for_and_then_used(machine, driver, toolkit, switch, below):
    assert machine(NEEDS, driver, toolkit, GRPOKERN_CUDA=switch).stdout == f"{WHEELS}{below}\n"
    assert machine(f"{NEEDS}\n{CHOOSE}", driver, toolkit, "13.0", GRPOKERN_CUDA=switch).stdout == "\n13.0\n"


@pytest.mark.parametrize(
    ("driver", "toolkit", "switch", "words"),
    [
        ("12.8", None, "", ["found no nvcc", "driver supports CUDA 12.8", "cuda-nvcc=12"]),
        ("12.8", "13.0", "", ["found CUDA 13.0", "driver supports CUDA 12.8", "cuda-nvcc=12"]),
        ("12.8", "12.4", "", ["12.5 or newer, and found CUDA 12.4", "cuda-nvcc=12"]),
        ("11.4", "12.8", "", ["driver supports CUDA 11.4", "Update the driver"]),
        ("13.1", None, "", ["without isolation", f"pip install '{WHEELS}13.2'"]),
        (None, None, "1", ["without isolation", f"pip install '{WHEELS}13.1'"]),
    ],
)
def test_a_gpu_is_never_left_out_unasked(machine, driver, toolkit, switch, words):
    result = machine(CHOOSE, driver, toolkit, GRPOKERN_CUDA=switch)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    for expected in [*words, "GRPOKERN_CUDA=0"]:
        assert expected in result.stderr


def test_the_toolkit_on_path_serves_without_cuda_home(machine, tmp_path):
    mock_toolkit(tmp_path / "other", "12.6")
    assert machine(CHOOSE, "13.0", CUDA_HOME="", PATH=str(tmp_path / "other/bin")).stdout == "12.6\n"


def test_bad_settings_are_named(machine):
    assert "GRPOKERN_CUDA must be 0 or 1, not 'off'" in machine(CHOOSE, GRPOKERN_CUDA="off").stderr
    assert "cuda home/bin/nvcc --version` names no CUDA release" in machine(CHOOSE, toolkit="unknown").stderr


CODE = "print(*chips.architectures(toolkit.choose()))"


@pytest.mark.parametrize(
    ("present", "asked", "native"),
    [
        ((), "", "sm_80"),
        ((90, 90), "", "sm_80"),
        ((100,), "", "sm_80,sm_100"),
        ((120, 75, 89, 120), "", "sm_80,sm_89,sm_120"),
        ((130,), "", "sm_80"),
        ((120,), "sm_100, sm_86", "sm_80,sm_86,sm_100"),
    ],
)
def test_chips_that_the_toolkit_knows_get_native_code(machine, present, asked, native):
    result = machine(CODE, "12.8", "12.9", chips=present, GRPOKERN_GPUS=asked)
    expected = f"-gencode=arch=compute_80,code=[{native},compute_80] -gencode=arch=compute_90a,code=sm_90a\n"
    assert result.stdout == expected, result.stderr
    assert ("does not know sm_130" in result.stderr) == (130 in present)


@pytest.mark.parametrize("asked", ["sm_130", "12.0", "sm_75"])
def test_a_chip_that_is_asked_for_is_never_left_out(machine, asked):
    result = machine(CODE, "12.8", "12.9", GRPOKERN_GPUS=asked)
    assert result.returncode == 1
    assert f"GRPOKERN_GPUS names {asked}, and CUDA 12.9 can build grpokern for sm_80, sm_86" in result.stderr


def compiling(strict):
    arguments = f"toolkit.choose(), ['a.cu'], ['a.h'], nvcc.Path('objects'), strict={strict}"
    return f"print(*nvcc.compile_all({arguments}))"


def test_objects_are_kept_until_a_source_the_toolkit_or_a_flag_changes(machine, tmp_path):
    def build(toolkit, strict=False):
        (tmp_path / "compiled").unlink(missing_ok=True)
        result = machine(compiling(strict), toolkit=toolkit)
        assert (tmp_path / result.stdout.strip()).read_text() == f"{toolkit}\n"
        return (tmp_path / "compiled").exists()

    for name in ("a.cu", "a.h"):
        (tmp_path / name).touch()
    assert [build("13.0"), build("13.0"), build("12.8"), build("13.0", strict=True)] == [True, False, True, True]
    (tmp_path / "a.h").touch()
    (tmp_path / "broken").touch()
    assert "could not compile a.cu" in machine(compiling(False), toolkit="13.0").stderr
    (tmp_path / "broken").unlink()
    assert [build("13.0"), build("13.0")] == [True, False]


def test_a_driver_older_than_the_build_is_explained(drivers):
    if "cuda" not in _grpokern.backends():
        pytest.skip("grpokern was built without CUDA")
    env = os.environ | {"LD_LIBRARY_PATH": f"{drivers('11.8')}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    code = "import _grpokern; _grpokern.describe('cuda', 0, (0, 1))"
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "the NVIDIA driver supports CUDA 11.8, and grpokern was built with CUDA 1" in result.stderr


@pytest.mark.parametrize(
    ("live", "only_on", "strict", "passes"),
    [(48, 800, True, False), (48, 900, True, False), (8, 800, True, True), (48, 800, False, True)],
)
@pytest.mark.slow
def test_a_strict_build_refuses_a_kernel_that_spills(machine, tmp_path, live, only_on, strict, passes):
    home = os.environ.get("CUDA_HOME", "")
    if not shutil.which(f"{home}/bin/nvcc" if home else "nvcc"):
        pytest.skip("there is no nvcc")
    (tmp_path / "a.h").touch()
    (tmp_path / "a.cu").write_text(f"#if __CUDA_ARCH__ == {only_on}\n#define LIVE {live}\n{SPILLING}\n#endif\n")
    result = machine(compiling(strict), CUDA_HOME=home, PATH=os.environ["PATH"])
    assert (result.returncode == 0) == passes, result.stderr
    assert ("Registers are spilled" in result.stderr and "greedy" in result.stderr) == (not passes)
