"""Pixels and tokens against transformers' processor."""

import json

import numpy as np
import pytest

from tests.frontend.images.pictures import SMOLVLM, noise
from tests.support import download_model
from tokenloom._frontend.images.tiling import Layout
from tokenloom._models.image_settings import read_image_settings
from tokenloom._protocol.errors import StartupError

SIZES = [
    (1, 1),
    (1, 300),
    (300, 2),
    (32, 32),
    (33, 64),
    (97, 31),
    (100, 75),
    (75, 100),
    (147, 49),
    (201, 199),
]


def assert_same_as_transformers(tiny, folder, size, edge, low_detail=False):
    processor = tiny.processor
    reference = type(processor.image_processor).from_pretrained(folder)
    picture = noise(*size)
    options = {"do_image_splitting": False} if low_detail else {}
    expected = reference([[picture]], return_row_col_info=True, **options)

    settings = read_image_settings(folder)
    settings.image_seq_len = None
    layout = Layout(size, settings.tiling(0, edge, processor.image_seq_len), low_detail)
    tiles = np.frombuffer(b"".join(layout.tiles(picture)), np.uint8).reshape(len(layout.grids), edge, edge, 3)
    values = np.stack([levels[tiles[..., channel]] for channel, levels in enumerate(settings.levels())], 1)
    np.testing.assert_array_equal(values, expected["pixel_values"][0])
    assert layout.text() == processor.replace_image_token(expected, 0)


def write_settings(folder, **settings):
    settings = {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 128}} | settings
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": {"longest_edge": 75}, "resample": 3},
        {"size": {"longest_edge": 32}, "do_normalize": False},
        {"size": {"width": 70, "height": 40}, "rescale_factor": 0.01},
        {"do_resize": False, "do_rescale": False},
        {"do_image_splitting": False, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.7, 0.8, 0.9]},
    ],
    ids=str,
)
def test_settings_are_honoured(tiny, tmp_path, settings):
    for size in SIZES:
        assert_same_as_transformers(tiny, write_settings(tmp_path, **settings), size, 32)


def test_low_detail_is_the_processor_without_splitting(tiny, tmp_path):
    assert_same_as_transformers(tiny, write_settings(tmp_path), (100, 75), 32, low_detail=True)


def test_the_real_checkpoints_settings(tiny):
    assert_same_as_transformers(tiny, download_model(SMOLVLM), (390, 844), 512)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("do_center_crop", True),
        ("do_convert_rgb", False),
        ("size", {"shortest_edge": 64}),
        ("max_image_size", {"longest_edge": 64}),
        ("resample", 9),
        ("image_mean", float("nan")),
        ("image_std", [1, 0, 1]),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, name, value):
    with pytest.raises(StartupError, match=name):
        settings = read_image_settings(write_settings(tmp_path, **{name: value}))
        settings.tiling(0, 32, 16)
        settings.levels()
