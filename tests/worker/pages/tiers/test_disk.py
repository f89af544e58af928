"""The folder on its own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import PROJECT
from tokenloom._protocol.worker import Sampling, Submit
from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.shares import Shares
from tokenloom._worker.pages.tiers.disk import Disk

IDENTITY = bytes(range(32))
PAGE = b"eight by"
ENTRY_BYTES = 108
# Written by version 1, for the keys -1 to 30 under the cache salt "tenant". Never regenerate these.
VERSION_1_NAME = "aea9a199a62f950067ac620ed2b3eb9ac7dfc5d5a4a4405fd5eac8cb0c8a16aa.kv"
VERSION_1_ENTRY = bytes.fromhex(
    "746f6b656e6c6f6f6d206b76207061676520310a000102030405060708090a0b0c0d0e0f"
    "101112131415161718191a1b1c1d1e1faea9a199a62f950067ac620ed2b3eb9ac7dfc5d5"
    "a4a4405fd5eac8cb0c8a16aa10a8e5d5aebe7df70e4742cfadbfb2846569676874206279"
)


def digest(number):
    return number.to_bytes(32)


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*.kv"))


def test_an_entry_of_version_1_is_found_and_read(tmp_path):
    (tmp_path / IDENTITY.hex()).mkdir()
    (tmp_path / IDENTITY.hex() / VERSION_1_NAME).write_bytes(VERSION_1_ENTRY)
    request = Submit(
        id=0, prompt=[*range(-1, 40)], max_new_tokens=1, sampling=Sampling(seed=0), cache_salt="tenant"
    )
    sequence = Sequence(request, Shares().join(request), 0, 0.0, 0)
    assert Disk(tmp_path, 1000, len(PAGE)).read(IDENTITY, sequence.digest(0)) == PAGE


def test_any_damage_is_a_miss(tmp_path):
    disk = Disk(tmp_path, 1000, len(PAGE))
    disk.write(IDENTITY, digest(1), PAGE)
    [path] = tmp_path.glob("*/*.kv")
    whole = path.read_bytes()
    damaged = [whole[:length] for length in range(len(whole))] + [whole + b"\0", VERSION_1_ENTRY]
    damaged += [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(len(whole))]
    for contents in damaged:
        path.write_bytes(contents)
        assert disk.read(IDENTITY, digest(1)) is None
    os.mkfifo(path)
    assert disk.read(IDENTITY, digest(1)) is None
    assert disk.write(IDENTITY, digest(1), PAGE)
    assert disk.read(IDENTITY, digest(1)) == PAGE


def test_the_least_recent_go_first_and_tails_before_heads(tmp_path):
    disk = Disk(tmp_path, 10 * ENTRY_BYTES, len(PAGE))
    old, used = [digest(n) for n in range(5)], [digest(n) for n in range(5, 10)]
    for one in used + old:
        disk.write(IDENTITY, one, PAGE)
    disk.touch(IDENTITY, old)
    disk.touch(IDENTITY, used)
    disk.write(IDENTITY, digest(10), PAGE)
    assert [one for one in old + used if disk.read(IDENTITY, one) is None] == old[3:]


def test_only_its_own_entries_are_ever_deleted(tmp_path):
    disk, other = Disk(tmp_path, 3 * ENTRY_BYTES, len(PAGE)), bytes(32)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.kv").write_bytes(bytes(1000))
    for identity in (IDENTITY, other):
        disk.write(identity, digest(1), PAGE)
    disk.clear(IDENTITY)
    assert (disk.read(IDENTITY, digest(1)), disk.read(other, digest(1))) == (None, PAGE)
    for number in range(9):
        disk.write(IDENTITY, digest(number), PAGE)
    assert (tmp_path / "notes" / "mine.kv").exists()


def write_and_read(folder, first):
    disk = Disk(Path(folder), 20 * ENTRY_BYTES, len(PAGE))
    print(flush=True)
    sys.stdin.read()  # so that all begin together
    for number in range(first, first + 300):
        assert disk.write(IDENTITY, digest(number), number.to_bytes(8))
        assert disk.read(IDENTITY, digest(number)) in (None, number.to_bytes(8))


def test_processes_that_share_a_folder_keep_to_one_limit(tmp_path):
    def start(first):  # not by a bare fork, which could inherit a lock that another test's thread holds
        call = f"import {__name__} as own; own.write_and_read({str(tmp_path)!r}, {first})"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", call], cwd=PROJECT, **pipes)

    with start(0) as first, start(100) as second, start(200) as third:
        writers = first, second, third
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            writer.stdin.close()
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert 15 * ENTRY_BYTES <= size(tmp_path) <= 20 * ENTRY_BYTES
