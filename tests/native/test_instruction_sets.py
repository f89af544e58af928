"""Every vector path and thread count against one scalar thread: under sanitizers, and in an Arm emulator."""

import os
import platform
import shutil
import subprocess

import pytest

from tests.support import PROJECT
from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.packing import NUMERICS

SANITIZE = (
    "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    " -fexpensive-optimizations"  # or GCC leaves out VZEROUPPER, and the scalar kernels take minutes on Intel
    " --param=asan-instrumentation-with-call-threshold=0"  # this and the next cut the build's time by 40%
    " -fsanitize-undefined-trap-on-error"  # remove it to read what a SIGILL was for
)
SANITIZE_THREADS = "-O2 -fsanitize=thread"  # a program that raced exits with an error
ARM_TOOLS = ["aarch64-linux-gnu-g++", "qemu-aarch64"]

# Servers that report one id must agree, and cached weights are keyed by it. New bits need a new id.
RECORDED_BITS = {
    "cpu-1": "11c179cd33140451 c5395234eb7c6a39 42afb79a1d41a210 3ee4c997b59cd04a 51d82b5bf3c5059e "
    "3da174ef633f961b 746fcb3bfdf3ae9d 3da174ef633f961b 587772a34851abda fc9a97b08c53ba23 "
    "6ee90fe4ec7f3890 3f10a1daf51e991f",
}
RECORDED_MEDLEY_BITS = {"cpu-1": "f1516d56d9bccadf db3bff11ffd48810 3be9ebff24566165 e7732a2f4a638cdd"}
RECORDED_HYBRID_BITS = {"cpu-1": "3ca789eb2c0e07ee"}
# A joined matrix, then each format that comes quantized. A new format adds its digest.
RECORDED_CODED_BITS = {
    "cpu-1": "ed80c36b0f2fb748 5fe40fb8a080828d 09a40c62bebc8f91 36f0f1bea0bf8bc0 1b0d64eb9f0eb38e "
    "6c578d7226669441 4cb6bff27d6b65ce b374cede6de1d405 7f91ffc490c31516 ab8b4dffe0c92c31 80139dc989ed19c8 "
    "60c9705ece054238 f3901b284a4ee4e4 553c19bfeaacfb23 88a8086907c87603 492df21b923a986f 099f83ddfc2711e8 "
    "d85bd0156f2f5493 efa1baa2e13c8008",
}
RECORDED_INT8_KV_BITS = {"cpu-1": "60fa4477b9bf5490 0cb22a71cc8f07ec fac3ff0e687336a0"}
RECORDED = " ".join(
    bits[NUMERICS]
    for bits in (
        RECORDED_BITS,
        RECORDED_MEDLEY_BITS,
        RECORDED_HYBRID_BITS,
        RECORDED_CODED_BITS,
        RECORDED_INT8_KV_BITS,
    )
).split()

# A test's time includes its build, which may share two slow cores with another.
pytestmark = [pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake"), pytest.mark.timeout(1800)]


def build(folder, settings, targets=("kernel_check",)):
    options = [f"-D{name}={value}" for name, value in (settings | {"TOKENLOOM_KERNEL_CHECK": "ON"}).items()]
    subprocess.run(["cmake", "-S", PROJECT, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2", "--target", *targets], check=True)
    return folder


def digests(folder, arguments, emulator=()):
    """{(instruction set, threads): one digest for each format and model}"""
    command = [*emulator, folder / "kernel_check", *map(str, arguments)]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {(isa, int(threads)): rest for isa, threads, *rest in map(str.split, lines)}


@pytest.fixture(scope="module")
def memory_checks(tmp_path_factory):
    """One set of each vector width is sanitized. Its twin differs only in the multiplying instructions."""
    usable = _core.usable_isas()
    settings = {
        "CMAKE_CXX_FLAGS": SANITIZE,
        "TOKENLOOM_AVX512_MODEL": "avx512-vnni" in usable,
        "TOKENLOOM_UNSANITIZED": "avx_vnni;" + ("avx512_vnni" if usable[0] == "avx512" else "avx512"),
    }
    return build(tmp_path_factory.mktemp("sanitized"), settings)


@pytest.fixture(scope="module")
def race_checks(tmp_path_factory):
    """Scalar kernels only: tasks are the same on every instruction set, and masked stores are not watched."""
    settings = {"CMAKE_CXX_FLAGS": SANITIZE_THREADS, "TOKENLOOM_SCALAR_ONLY": "ON"}
    return build(tmp_path_factory.mktemp("races"), settings, ["kernel_check", "thread_check"])


def test_every_instruction_set_gives_the_scalar_bits_under_sanitizers(memory_checks):
    assert digests(memory_checks, ["--isa=scalar", 1]) == {("scalar", 1): RECORDED}
    assert digests(memory_checks, [3]) == {(isa, 3): RECORDED for isa in _core.usable_isas()}


@pytest.mark.parametrize("checks", ["memory_checks", "race_checks"])
def test_16_threads_give_the_bits_of_one_under_sanitizers(request, checks):
    found = digests(request.getfixturevalue(checks), ["--brief", 16])
    assert ("scalar", 16) in found
    for row in found.values():
        pairs = [pair for pair in zip(row, RECORDED, strict=True) if pair[0] != "-"]
        assert len(pairs) >= 4
        assert all(ours == theirs for ours, theirs in pairs), pairs


def test_amx_gives_the_scalar_bits_on_a_model_of_its_instructions(memory_checks):
    assert digests(memory_checks, ["--isa=amx-model", 2]) == {("amx-model", 2): RECORDED}


@pytest.mark.skipif("CLANG" not in os.environ, reason="needs CLANG, the path of clang++ 16 or later")
def test_clang_gives_the_same_bits(tmp_path):
    folder = build(tmp_path, {"CMAKE_CXX_COMPILER": os.environ["CLANG"], "CMAKE_BUILD_TYPE": "Release"})
    assert digests(folder, [2]) == {(isa, 2): RECORDED for isa in _core.usable_isas()}


def test_the_pool_and_the_shards_hand_over_their_work_without_a_race(race_checks):
    subprocess.run([race_checks / "thread_check"], check=True)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, ARM_TOOLS)),
    reason=f"needs {ARM_TOOLS} on x86-64",
)
class TestOnArm:  # a scope of its own, so that another process can take it
    def test_neon_and_i8mm_give_the_bits_of_x86(self, tmp_path):
        settings = {
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": "aarch64",
            "CMAKE_CXX_COMPILER": ARM_TOOLS[0],
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_EXE_LINKER_FLAGS": "-static",
        }
        folder = build(tmp_path, settings)
        without_i8mm, with_i8mm = ([ARM_TOOLS[1], "-cpu", cpu] for cpu in ("neoverse-n1", "max"))
        assert digests(folder, [3], without_i8mm) == {("neon", 3): RECORDED, ("scalar", 3): RECORDED}
        assert digests(folder, ["--isa=i8mm", 2], with_i8mm) == {("i8mm", 2): RECORDED}
