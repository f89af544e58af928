"""Triton reads TRITON_INTERPRET when it is imported, so each way of running it gets a process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import PROJECT

# What one block may take. Cards of capability 8.6 and 8.9 run sm_80's code with the least, 99 KB.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
INSTRUCTIONS = {80: "mma m16 k16", 90: "wgmma m64 k16"}


@pytest.fixture(scope="module")
def compilations(tmp_path_factory):
    """They run beside the interpreter's checks, from an empty cache."""
    folder, running = tmp_path_factory.mktemp("triton"), {}
    for capability in SHARED_BYTES:
        with (folder / f"{capability}.jsonl").open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.backends.cuda.compile_kernels", str(capability)],
                cwd=PROJECT,
                env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder / str(capability))},
                stdout=output,
            )
        running[capability] = process, Path(output.name)
    yield running
    for process, _ in running.values():
        process.kill()
        process.wait()


def test_the_gpu_command_passes_its_checks_in_the_interpreter(compilations):
    result = subprocess.run(
        [sys.executable, "benchmarks/gpu.py", "--tiny"],
        cwd=PROJECT,
        env=os.environ | {"TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    verdicts = re.findall(r"^(pass|miss): (\w+ \w+)", result.stdout, re.MULTILINE)
    expected = [
        ("pass", "the checks"),
        ("miss", "one stream"),
        ("miss", "prefill reaches"),
        ("pass", "the same"),
    ]
    assert verdicts == expected, result.stdout + result.stderr
    assert result.returncode == 1
    assert "not been shown to keep their bits" in result.stderr


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(compilations, capability):
    process, path = compilations[capability]
    assert process.wait() == 0
    kernels = [json.loads(line) for line in path.read_text().splitlines()]
    sources = "".join(file.read_text() for file in PROJECT.glob("src/tokenloom/_backends/cuda/kernels/*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"device\.launch\(\s*(\w+)", sources))
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert not kernel["carried_bounds"], kernel  # Triton 3.7 takes such a value for a constant
    # Prompts, decoding and accepted drafts run the very same code, and so sum in one order.
    assert [kernel["name"] for kernel in kernels].count("_advance_delta") == 1
    # One instruction for every tile is what keeps a row's bits the same in any batch.
    multiplying = [kernel for kernel in kernels if kernel["name"] in ("_product", "_attend")]
    assert all(kernel["instructions"] == [INSTRUCTIONS[capability]] for kernel in multiplying)
    assert all(kernel["is_pipelined"] for kernel in multiplying if kernel["model"] == "llama_8b_layer")
