import numpy as np
import pytest

from tests.models.tiny import TOKENS, edit_tensors, load, logits_of, save_llama


@pytest.mark.parametrize(
    "rename",
    [lambda name: f"_orig_mod.{name}", lambda name: name.replace(".mlp.", "._orig_mod.mlp.")],
    ids=["the model", "each layer"],
)
def test_a_model_that_was_saved_while_compiled_loads(tmp_path, rename):
    save_llama(tmp_path)
    expected = logits_of(load(tmp_path), TOKENS[:20])
    edit_tensors(tmp_path / "model.safetensors", lambda found: {rename(name): found[name] for name in found})
    assert np.array_equal(logits_of(load(tmp_path), TOKENS[:20]), expected)
