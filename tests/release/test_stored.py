"""The files that 813c91a stored are found and used.

The weight cache's keys and a batch's ids hold a checkpoint's path and change time, which no copy can keep.
They are spelled out here as that release spelled them, and made anew for the checkpoint at hand.
"""

import json
import shutil
import subprocess
import zipfile

import pytest
import xxhash

from tests.release import checkpoints, replies
from tests.release.replies import RECORDED, open_engine, recorded
from tests.support import TOKENLOOM

MAGIC = b"tokenloom packed weights 1\n"
PAGE = checkpoints.tokens("page", 40)


def stamp(folder):
    path = folder / "model.safetensors"
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def cache_key(entry, folder):
    return entry["key"].replace("STAMP", stamp(folder)).encode() + bytes.fromhex(entry["input sizes"])


def cache_name(key):
    return f"{xxhash.xxh3_128_hexdigest(MAGIC + key)}.packed"


def batch_model_id(folder):
    config = json.dumps(json.loads((folder / "config.json").read_text()), sort_keys=True)
    tensors = (folder / "model.safetensors").read_bytes()
    names = json.loads(tensors[8 : 8 + int.from_bytes(tensors[:8], "little")])
    stamps = sorted(f"{stamp(folder)} {name}" for name in names)
    weights = xxhash.xxh3_128_hexdigest("\n".join([config, *stamps]).encode())
    facts = [weights, "cpu-1", 512, "checkpoint precision", False, str(folder.resolve()), None, {}]
    facts += [None, None, "model", [], "tiny", None]
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, separators=(",", ":"), ensure_ascii=False).encode())


def run(*arguments):
    command = [*TOKENLOOM, *map(str, arguments), "--threads", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_weight_cache_is_read(cache, precision, tmp_path):
    dtype, settings = replies.PRECISIONS[precision]
    folder = checkpoints.save(tmp_path / "qwen2", "qwen2", dtype)
    cache.mkdir(parents=True)
    with zipfile.ZipFile(RECORDED / "weight-cache-1.zip") as stored:
        for entry in recorded("weight-cache-1")[f"qwen2 {precision}"]:
            key, arrays = cache_key(entry, folder), stored.read(entry["file"])[len(MAGIC) + 16 :]
            (cache / cache_name(key)).write_bytes(MAGIC + xxhash.xxh3_128_digest(key + arrays) + arrays)
    before = inodes(cache)
    with open_engine(folder, **settings) as engine:
        assert replies.generated(engine) == recorded("bits")[f"qwen2 {precision}"]
    assert inodes(cache) == before, "a miss writes its entry again"


@pytest.mark.parametrize("case", ["gpt2", "phi3", "qwen3_moe", "gemma3", "bert", "llama in shards"])
def test_the_weight_cache_has_the_same_keys_and_contents(cache, case, tmp_path):
    """These take their matrices transposed, in parts, stacked, under a prefix and sharded."""
    family, *sharded = case.split()
    folder, shards = checkpoints.save(tmp_path / family, family), 2 if sharded else 1
    open_engine(folder, quantization="int8", tp_size=shards, threads=shards).shutdown()
    written = {path.name: replies.digest(path.read_bytes()[len(MAGIC) + 16 :]) for path in cache.iterdir()}
    entries = recorded("weight-cache-1")[case]
    assert written == {cache_name(cache_key(entry, folder)): entry["arrays"] for entry in entries}


@pytest.mark.parametrize("case", ["plain", "int8 with an adapter and a salt"])
def test_the_disk_tier_is_read(llama, adapter, case, tmp_path):
    """An engine has measured nothing before its first request, so it loads whatever it finds."""
    pages = shutil.copytree(RECORDED / "kv-tier-1", tmp_path / "pages")
    reply = through_the_tier(llama, adapter, case, pages)
    assert reply.cached_tokens == 32
    assert replies.summary(reply) == recorded("bits")["tier"][case]


def through_the_tier(llama, adapter, case, pages):
    settings = {"enable_hierarchical_cache": True, "hicache_ratio": 0, "hicache_storage_dir": pages}
    options = {}
    if case != "plain":
        settings |= {"quantization": "int8", "lora_paths": {"tuned": str(adapter)}}
        options = {"lora_path": "tuned", "cache_salt": "ours"}
    with open_engine(llama, **settings) as engine:
        return engine.generate(PAGE, **replies.REPLY, temperature=0, **options)[0]


def test_a_crash_dump_is_replayed(llama):
    said = run("replay", RECORDED / "crash-dump-1.jsonl", "--model-path", llama)
    assert "4 of 4 requests gave the same tokens." in said and "The arithmetic was" not in said


def test_a_batch_is_continued(llama, tmp_path):
    stored = (RECORDED / "batch-output-1.jsonl").read_text()
    then = json.loads(stored.splitlines()[0])["id"].split("_")[4]
    lines = stored.replace(then, batch_model_id(llama)).splitlines(keepends=True)
    output = tmp_path / "out.jsonl"
    output.write_text("".join(lines[:2]))
    flags = "--served-model-name", "tiny", "--max-total-tokens", 2048
    said = run("batch", llama, RECORDED / "batch-input.jsonl", "-o", output, *flags)
    *kept, added = output.read_text().splitlines(keepends=True)
    assert "2 of 3 lines are already answered" in said and kept == lines[:2]
    now, released = json.loads(added), json.loads(lines[2])
    assert now.keys() >= released.keys() and now["id"] == released["id"]
    assert now["response"]["body"]["choices"][0]["text"] == released["response"]["body"]["choices"][0]["text"]
