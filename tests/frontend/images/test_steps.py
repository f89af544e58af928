"""Which tiles a worker encodes, and when."""

import copy

import pytest

from tests.executor.harness import Harness
from tests.frontend.images.pictures import EDGE, TILE_TOKENS, noise, shared_pixels
from tokenloom._executor.image_features import ImageReader
from tokenloom._frontend.images.pixel_store import Pixels
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.images import Tiles


@pytest.fixture(scope="module")
def model(tiny):
    config = EngineConfig(model_path=str(tiny.folder), threads=1, max_total_tokens=2048)
    return load_model(config, lambda done, total: None)


def start(model, pages=64, **settings):
    """A worker, and the list of the tiles that it has encoded."""
    encoded = []

    def encode(tile):
        encoded.append(tile.tobytes())
        return model.vision.encode(tile)

    harness = Harness(model.runner, model.vocab_size, pages, **settings)
    tower = copy.copy(model.vision)
    tower.encode = encode
    harness.stepper._executor._images = ImageReader(tower)
    return harness, encoded


def tile(seed):
    return noise(EDGE, EDGE, seed).tobytes()


def prompt_with(*seeds):
    prompt = [5, 6, *[49190] * TILE_TOKENS] * len(seeds) + [7]
    tiles = Tiles(
        starts=list(range(2, len(prompt), TILE_TOKENS + 2)),
        digests=[bytes([seed]) for seed in seeds],
        grids=[(4, 4)] * len(seeds),
        pixels=b"".join(map(tile, seeds)),
    )
    return {"prompt": prompt, "tiles": tiles}


@pytest.mark.parametrize("chunk", [5, 40, -1])
def test_a_stream_waits_for_one_tile_a_step_and_none_is_encoded_twice(model, chunk):
    harness, encoded = start(model, chunked_prefill_size=chunk, long_prefill_token_threshold=40)
    stream = harness.submit([1, 2], 200)
    harness.step()
    replies = [harness.submit(max_new_tokens=1, **prompt_with(*seeds)) for seeds in ((1, 2, 3), (4,), (5, 6))]
    while not all(reply.finish for reply in replies):
        tiles, tokens = len(encoded), len(stream.tokens)
        harness.step()
        assert len(encoded) <= tiles + 1
        assert len(stream.tokens) == tokens + 1
    assert sorted(encoded) == sorted(map(tile, range(1, 7)))


def test_cached_tiles_are_not_encoded(model):
    harness, encoded = start(model)
    for seeds in (1, 2), (1, 2), (1, 3):
        harness.run(max_new_tokens=1, **prompt_with(*seeds))
    assert encoded == [tile(1), tile(2), tile(3)]


def test_tiles_are_encoded_again_after_a_retraction(model):
    expected = start(model)[0].run(max_new_tokens=100, hidden_states="last", **prompt_with(2))
    harness, encoded = start(model, pages=5, disable_radix_cache=True, chunked_prefill_size=9)
    harness.submit(max_new_tokens=100, **prompt_with(1))
    reply = harness.run(max_new_tokens=100, hidden_states="last", **prompt_with(2))
    assert reply == expected
    assert reply.retractions and encoded.count(tile(2)) == 1 + reply.retractions


def test_shared_pixels_equal_inline_ones_and_a_late_worker_reads_nothing_else(model):
    harness, _ = start(model, disable_radix_cache=True)
    expected = harness.run(max_new_tokens=5, **prompt_with(1))

    def shared(pixels):
        request = prompt_with(1)
        request["tiles"].pixels, request["tiles"].shared = None, pixels.shared
        return request

    pixels = Pixels()
    pixels.write(tile(1))
    assert shared(pixels)["tiles"].inline() == prompt_with(1)["tiles"]
    reply = harness.submit(max_new_tokens=5, **shared(pixels))
    pixels.close()
    harness.drain()
    assert reply == expected
    assert shared_pixels("self") == 0

    successors = [Pixels()]
    while successors[-1].shared.path != pixels.shared.path:  # lower descriptors may have been closed too
        successors.append(Pixels())
    successors[-1].write(tile(2))
    assert harness.run(max_new_tokens=5, **shared(pixels)).finish.status == 503
    for successor in successors:
        successor.close()
