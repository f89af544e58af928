"""`pull`, `list`, `remove` and `fit`, against a hub on loopback and caches of the test's own."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from tests.checkpoints.gguf.files import contents, write
from tests.hub.stand_in import serve_hub
from tests.support import TOKENLOOM
from tokenloom._bench.fit import Estimate, recommend
from tokenloom._hub import download, store
from tokenloom._hub.repository import PARTIAL, Repository
from tokenloom._protocol.errors import StartupError

NAME = "owner/model"


@pytest.fixture
def hub(tiny_model, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    with serve_hub(tmp_path / "home", files) as hub:
        hub.variables["TOKENLOOM_CACHE_DIR"] = str(tmp_path / "converted")
        hub.weights = files["model.safetensors"]
        yield hub


def run(hub, *words, status=0):
    ended = subprocess.run([*TOKENLOOM, *words], env=hub.environment(), capture_output=True, text=True)
    assert ended.returncode == status, ended.stderr
    return ended.stderr if status else ended.stdout


def listed(hub):
    return json.loads(run(hub, "list", "--json"))["models"]


def test_an_interrupted_pull_resumes_and_remove_takes_the_converted_weights_too(hub, tmp_path, tiny_model):
    hub.weight_bytes_allowed = half = len(hub.weights) // 2
    assert "model.safetensors failed" in run(hub, "pull", NAME, status=1)
    assert [(row["name"], row["bytes"], row["note"]) for row in listed(hub)] == [(NAME, half, "unfinished")]

    hub.weight_bytes_allowed *= 4
    assert "converted" in run(hub, "pull", NAME, "--quantization", "int8")
    assert hub.weight_bytes_sent == len(hub.weights)
    run(hub, "pull", tiny_model, "--quantization", "int4")
    pulled, own = listed(hub)
    assert Path(pulled["path"], "model.safetensors").read_bytes() == hub.weights
    packed = sum(file.stat().st_size for file in tmp_path.glob("converted/weights/*.packed"))
    assert pulled["converted_bytes"] + own["converted_bytes"] == packed > pulled["converted_bytes"] > 0

    assert "Its own files stay" in run(hub, "remove", NAME, tiny_model)
    assert not [*tmp_path.glob("home/hub/models--*"), *tmp_path.glob("converted/weights/*")]
    assert (tiny_model / "model.safetensors").exists()
    assert "is not here" in run(hub, "remove", NAME, status=1)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_damaged_part_is_never_taken_for_the_file(hub, tmp_path, resumes):
    hub.resumes, blob = resumes, tmp_path / "blobs" / hashlib.sha256(hub.weights).hexdigest()
    blob.parent.mkdir()
    blob.with_suffix(PARTIAL).write_bytes(b"wrong")

    def fetch():
        url = f"{hub.variables['HF_ENDPOINT']}/{NAME}/resolve/main/model.safetensors"
        opener = lambda start: urlopen(Request(url, headers={"Range": f"bytes={start}-"}))  # noqa: E731
        download.download(opener, blob, len(hub.weights), lambda done: None)

    if resumes:
        with pytest.raises(ValueError, match="digest"):
            fetch()
    fetch()
    assert [file.read_bytes() for file in blob.parent.iterdir()] == [hub.weights]


def test_a_full_disk_is_said_before_anything_is_fetched(tmp_path):
    size = shutil.disk_usage(tmp_path).total * 2
    with (
        pytest.raises(
            StartupError, match=r"too full for its a.gguf \(.* MB are needed and .* MB are free\)"
        ) as caught,
        Repository(NAME, None, "model", tmp_path)._asking_for("a.gguf"),
    ):
        download.download(lambda start: pytest.fail("fetched"), tmp_path / "blob", size, print)
    assert "HF_HOME" in str(caught.value)


def test_one_gguf_file_is_removed_and_the_others_stay(tmp_path):
    repository = tmp_path / "models--owner--model"
    names = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "m-Q4_K_M.gguf", "mmproj-m.gguf"]
    for folder in repository / "snapshots/1", repository / "blobs", tmp_path / "blobs":
        folder.mkdir(parents=True)
    for name in names:  # through the store that the hub's library shares between repositories
        (tmp_path / "blobs" / name).write_bytes(bytes(10))
        (repository / "blobs" / name).symlink_to(tmp_path / "blobs" / name)
        (repository / "snapshots/1" / name).symlink_to(repository / "blobs" / name)
    models = dict(store.cached_models(repository))
    assert list(models) == [f"{NAME}:Q4_K_M", f"{NAME}:Q8_0"]
    assert store.remove(repository, models[f"{NAME}:Q8_0"]) == 20
    assert sorted(file.name for file in (tmp_path / "blobs").iterdir()) == names[2:]
    assert store.remove(repository, models[f"{NAME}:Q4_K_M"]) == 20
    assert not repository.exists() and not any((tmp_path / "blobs").iterdir())


def test_fit_fetches_no_weights_keeps_nothing_and_says_what_it_says_of_the_folder(hub, tiny_model, tmp_path):
    def sizes(model):
        answer = json.loads(run(hub, "fit", model, "--json", "--max-memory", "0.2", "--threads", "1"))
        assert all(each.pop("tokens_per_second") > 0 for each in answer["choices"])
        return answer["choices"]

    remote = sizes(NAME)
    assert not hub.weight_bytes_sent and not list(tmp_path.glob("home/hub/models--*"))
    assert [each["choice"] for each in remote] == ["as stored", "int8", "int4"] and remote == sizes(
        tiny_model
    )


def test_a_repository_of_gguf_files_is_sized_pulled_and_removed_by_label(hub, tiny_model, tmp_path):
    whole = write(tmp_path / "m.gguf", *contents(tiny_model)).read_bytes()
    hub.push({"m-F32.gguf": whole, "m-Q8_0.gguf": whole[:-64], "mmproj-m.gguf": b""})
    hub.lists_files = True
    printed = run(hub, "fit", NAME, "--threads", "1")
    assert "Q8_0 cannot be served" in printed and f"tokenloom serve {NAME}:F32" in printed
    assert not hub.weight_bytes_sent
    run(hub, "pull", f"{NAME}:f32")
    assert [(row["name"], row["bytes"]) for row in listed(hub)] == [(f"{NAME}:F32", len(whole))]
    run(hub, "remove", f"{NAME}:f32")
    assert not list(tmp_path.glob("home/hub/models--*"))


@pytest.mark.parametrize(
    ("speeds", "contexts", "best"),
    [
        ((20, 40, 60), (9000, 9000, 9000), "8"),
        ((10, 18, 30), (9000, 9000, 9000), "4.5"),
        ((5, 9, 20), (9000, 9000, 9000), "4.5"),
        ((20, 40, 60), (0, 500, 9000), "2.5"),
        ((20, 40, 60), (0, 0, 0), None),
    ],
)
def test_the_recommendation_puts_room_before_precision_and_precision_before_speed(speeds, contexts, best):
    estimates = [
        Estimate(str(bits), "generate", 0, 0, 0, bits, context, 32768, speed)
        for bits, speed, context in zip((8, 4.5, 2.5), speeds, contexts, strict=True)
    ]
    chosen = recommend(estimates)
    assert (chosen and chosen[0].choice) == best
