"""Images whose tokens see each other, in random traffic through a pool that is too small for it."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.executor.fake_runner import GROUPS, HIDDEN_SIZE, VOCAB_SIZE, FakeRunner
from tests.executor.harness import Harness
from tokenloom._backends.runner import Span
from tokenloom._executor.image_features import ImageReader
from tokenloom._protocol.images import Tiles


class WatchingRunner(FakeRunner):
    def forward(self, spans, outputs):
        for span in (Span(*each) for each in spans):
            if span.embeds is not None:
                assert span.mutual_rows == len(span.embeds)
                assert span.embeds[-1, 0] == 1, "a chunk ends inside an image"
        super().forward(spans, outputs)


def encode(tile):
    """The first column counts the rows that are left."""
    rows = np.full((tile.size // 3, HIDDEN_SIZE), tile[0, 0, 0], np.float32)
    rows[:, 0] = np.arange(len(rows), 0, -1)
    return rows


def start(pages, groups, **settings):
    harness = Harness(WatchingRunner(pages, VOCAB_SIZE, groups), VOCAB_SIZE, pages, groups=groups, **settings)
    tiling = SimpleNamespace(pixels_of=lambda grid: grid)
    tower = SimpleNamespace(tiling=tiling, encode=encode, width=HIDDEN_SIZE, filler_id=0, has_rope_axes=False)
    harness.stepper._executor._images = ImageReader(tower)
    return harness


def request(rng):
    prompt, tiles = [], Tiles(starts=[], digests=[], grids=[], are_mutual=True, pixels=b"")
    for _ in range(rng.randint(1, 2)):
        prompt += [7] * rng.choice([0, 3, 40])
        length = rng.choice([1, 33, 130])
        tiles.starts.append(len(prompt))
        tiles.digests.append(bytes([length]))
        tiles.grids.append((length, 1))
        tiles.pixels += bytes([length]) * 3 * length
        prompt += [0] * length
    return {
        "prompt": prompt + [8] * rng.choice([0, 9]),
        "tiles": tiles,
        "max_new_tokens": rng.choice([1, 90]),
    }


@pytest.mark.parametrize("groups", [None, *GROUPS.values()], ids=["full", *GROUPS])
@pytest.mark.parametrize("seed", range(3))
def test_no_chunk_ends_inside_one(groups, seed):
    rng = random.Random(seed)
    requests = [request(rng) for _ in range(16)]
    alone = start(256, groups, disable_radix_cache=True)
    pages = 14 * (1 + groups.window_pages) + groups.state_pages if groups else 14  # for the longest alone
    crowd, replies = start(pages, groups, chunked_prefill_size=rng.choice([5, 50])), []
    for each in requests:
        replies.append(crowd.submit(**each))
        crowd.step()
    crowd.drain()
    assert replies == [alone.run(**each) for each in requests]
    assert all(reply.finish.type == "length" for reply in replies)
