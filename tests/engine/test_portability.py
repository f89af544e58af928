"""The engine on a Python that lacks the calls that only Linux has, as macOS's does."""

import os
import subprocess
import sys

HIDING = """
import mmap, os, select

for module, names in {
    os: "sched_getaffinity sched_setaffinity memfd_create eventfd pidfd_open pipe2 posix_fadvise "
    "posix_fallocate fdatasync copy_file_range splice getrandom getxattr O_TMPFILE O_DIRECT O_PATH",
    mmap: "MAP_POPULATE MADV_HUGEPAGE MADV_REMOVE MADV_DONTFORK",
    select: "epoll",
}.items():
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)
"""
PROGRAM = """
import os, sys, tokenloom

assert not hasattr(os, "memfd_create")
with tokenloom.Engine(sys.argv[1], tp_size=2, threads=2, quantization="int8") as engine:
    print(engine.generate("Hi", regex="yes")[0].text)
"""


def test_shards_conversions_and_grammars_need_no_call_of_linux(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDING)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "TOKENLOOM_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", PROGRAM, tiny_model]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "yes\n", result.stderr
