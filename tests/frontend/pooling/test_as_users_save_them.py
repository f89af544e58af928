"""Adapters, rerankers and Dense layers, as people train and publish them."""

import httpx
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, Pooling
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForPreTraining

from tests.frontend.pooling.samples import TEXTS, assert_same_vectors, save_tiny, states_of, unit
from tests.frontend.pooling.test_tiny_models import DECODER, save_modules, start
from tests.models.tiny import edit_tensors
from tests.support import start_server
from tokenloom._checkpoints.revision import Revision
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig


def test_an_adapter_trained_on_the_body_of_a_pretraining_checkpoint(tmp_path):
    """Its names lack `bert.`, and `dense` also matches the pooler, which no embedding reads."""
    _, tokenizer = save_tiny(tmp_path, AutoModelForPreTraining, "bert")
    model, inputs = AutoModel.from_pretrained(tmp_path), tokenizer(TEXTS).input_ids
    adapted = get_peft_model(model, LoraConfig(target_modules=["query", "key", "value", "dense"]))
    adapted(torch.tensor([inputs[2]])).last_hidden_state[0, :, 0].mean().backward()
    torch.optim.Adam([each for each in adapted.parameters() if each.requires_grad], 0.1).step()
    adapted.requires_grad_(False).save_pretrained(tmp_path / "adapter")
    with start_server("--threads", 1, "--lora-paths", f"tuned={tmp_path}/adapter", model=tmp_path) as server:
        url = f"{server.url}/encode"
        plain, tuned = (
            np.array([one["embedding"] for one in httpx.post(url, json=body, timeout=120).json()])
            for body in ({"text": TEXTS, "model": "any"}, {"text": TEXTS, "model": "tuned"})
        )
    assert_same_vectors(tuned, [unit(states_of(model, ids).mean(0)) for ids in inputs])
    assert np.abs(tuned - plain).max() > 0.05


def test_a_reranker_that_reads_the_next_token_is_served_by_score(tmp_path):
    model, tokenizer = save_tiny(tmp_path / "plain", AutoModelForCausalLM, "qwen3", **DECODER)
    CrossEncoder(str(tmp_path / "plain"), device="cpu").save_pretrained(
        str(tmp_path / "saved"), create_model_card=False
    )
    assert "LogitScore" in (tmp_path / "saved/modules.json").read_text()
    labels, ids = tokenizer.convert_tokens_to_ids(["yes", "no"]), tokenizer(TEXTS[2]).input_ids
    with start(tmp_path / "saved") as engine:
        ours = engine.score(ids[:3], [ids[3:]], labels, apply_softmax=True)
    np.testing.assert_allclose(ours, model(torch.tensor([ids])).logits[:, -1, labels].softmax(-1), atol=0.005)


def test_dense_layers_are_part_of_the_weights_identity(tmp_path):
    folder = save_modules(tmp_path, "bert", Pooling(64, "cls"), Dense(64, 50))

    def identity():
        revision = Revision(folder)
        load_model(EngineConfig(model_path=str(folder), threads=1), lambda done, total: None, revision)
        return revision.identity()

    before = identity()
    assert identity() == before
    edit_tensors(folder / "2_Dense/model.safetensors", lambda all: {name: -all[name] for name in all})
    assert identity() != before
