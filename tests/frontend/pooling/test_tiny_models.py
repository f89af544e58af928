"""Tiny random checkpoints of each kind, through `Engine`."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers import AutoModelForSequenceClassification as AutoClassifier

from tests.frontend.pooling.samples import LONG, SST2, TEXTS, assert_same_vectors, save_tiny, states_of, unit
from tests.models.tiny import edit_config, edit_tensors
from tests.support import download_model, wait_until
from tokenloom import Engine, RequestError, StartupError
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig

ALL_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
DECODER = {"num_key_value_heads": 1, "bos_token_id": 101, "eos_token_id": 102}


def start(folder, **settings):
    return Engine(folder, threads=1, **settings)


@pytest.mark.parametrize(
    ("model_type", "auto_class", "settings"),
    [
        ("bert", AutoModelForMaskedLM, {"hidden_act": "gelu_new"}),
        ("roberta", AutoModel, {"pad_token_id": 1, "type_vocab_size": 1}),
        ("distilbert", AutoModelForMaskedLM, {"activation": "relu"}),
        ("mpnet", AutoModelForMaskedLM, {"pad_token_id": 1}),
    ],
)
def test_a_plain_encoder_gives_its_normalised_mean_up_to_its_last_position(
    tmp_path, model_type, auto_class, settings
):
    model, tokenizer = save_tiny(tmp_path, auto_class, model_type, **settings)
    if model_type == "bert":

        def old_name(name):
            return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
                "LayerNorm.bias", "LayerNorm.beta"
            )

        edit_tensors(tmp_path / "model.safetensors", lambda all: {old_name(name): all[name] for name in all})
    limit = 128 if model_type in ("roberta", "mpnet") else 130
    inputs = tokenizer([*TEXTS, LONG], truncation=True, max_length=limit).input_ids
    with start(tmp_path) as engine:
        ours = engine.embed([*TEXTS, LONG], truncate=True)
        assert np.array_equal(ours, [engine.embed(ids)[0] for ids in inputs])
    assert_same_vectors(ours, [unit(states_of(model, ids).mean(0)) for ids in inputs])


def test_a_large_key_bias_costs_no_precision(tmp_path):
    model, tokenizer = save_tiny(tmp_path, AutoModel, "bert")
    for layer in model.encoder.layer:
        layer.attention.self.key.bias += 300
    model.save_pretrained(tmp_path)
    with start(tmp_path) as engine:
        ours = engine.embed(TEXTS)
    assert_same_vectors(ours, [unit(states_of(model, ids).mean(0)) for ids in tokenizer(TEXTS).input_ids])


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("xlm-roberta", {"num_labels": 3, "pad_token_id": 1, "problem_type": "multi_label_classification"}),
        ("mpnet", {"num_labels": 1, "pad_token_id": 1}),
        ("llama", {"num_labels": 1, "pad_token_id": 102, **DECODER}),  # so the last token is passed over
        ("qwen3", {"num_labels": 1, "pad_token_id": None, "head_dim": 32, **DECODER}),
    ],
)
def test_classifiers_and_reward_models_match_transformers(tmp_path, model_type, settings):
    model, tokenizer = save_tiny(tmp_path, AutoClassifier, model_type, **settings)
    logits = torch.cat([model(torch.tensor([ids])).logits for ids in tokenizer(TEXTS).input_ids])
    with start(tmp_path, chunked_prefill_size=9) as engine:
        ours = engine.classify(TEXTS, logits=True)
        np.testing.assert_allclose(ours, logits, atol=0.02)
        assert np.array_equal(ours, [engine.classify(text, logits=True)[0] for text in TEXTS])
        np.testing.assert_allclose(asyncio.run(engine.aclassify(TEXTS)), logits.sigmoid(), atol=0.005)


def test_a_saved_cross_encoder_keeps_its_segments_its_length_and_its_sigmoid(tmp_path):
    save_tiny(tmp_path / "plain", AutoClassifier, "bert", num_labels=1)
    reference = CrossEncoder(str(tmp_path / "plain"), max_length=24, device="cpu")
    reference.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    documents = [*TEXTS, LONG]
    with start(tmp_path / "saved") as engine:
        for query in "cat", TEXTS[3], TEXTS[5], LONG:  # shorter than the document, as long, and longer
            expected = reference.predict([(query, document) for document in documents])
            np.testing.assert_allclose(engine.rerank(query, documents, truncate=True), expected, atol=0.003)


@pytest.mark.parametrize(
    ("model_type", "auto_class", "flag"),
    [("llama", AutoModelForCausalLM, True), ("qwen2", AutoModel, False), ("gpt2", AutoModel, False)],
)
def test_a_decoder_embeds_with_its_last_token(tmp_path, model_type, auto_class, flag):
    model, tokenizer = save_tiny(tmp_path, auto_class, model_type, **DECODER)
    with start(tmp_path, is_embedding=flag) as engine:
        ours = engine.embed(TEXTS)
        assert np.array_equal(engine.embed(TEXTS), ours)  # now from the prefix cache
        with pytest.raises(RequestError, match="does not generate"):
            engine.generate("a")
    assert_same_vectors(ours, [unit(states_of(model, ids)[-1]) for ids in tokenizer(TEXTS).input_ids])


def save_modules(folder, model_type, *later, **settings):
    save_tiny(folder / "plain", AutoModel, model_type, **(DECODER if model_type == "llama" else {}))
    modules = [Transformer(str(folder / "plain"), max_seq_length=48), *later]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save_pretrained(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_every_pooling_mode_matches_and_no_chunk_or_cache_changes_its_bits(tmp_path, model_type):
    prompts = {"query": "Find this: ", "document": "Text: "}
    pooling = Pooling(64, ALL_MODES, include_prompt=False)
    folder = save_modules(tmp_path, model_type, pooling, prompts=prompts, default_prompt_name="document")
    reference, texts = SentenceTransformer(str(folder), device="cpu"), [*TEXTS, LONG]
    with start(folder) as engine, start(folder, chunked_prefill_size=5) as chunked:
        for name in None, "query":
            ours = engine.embed(texts, truncate=True, prompt_name=name)
            expected = reference.encode(texts, prompt_name=name, batch_size=1)
            assert_same_vectors(ours.reshape(-1, 64), expected.reshape(-1, 64))
            for _ in range(2):
                assert np.array_equal(chunked.embed(texts, truncate=True, prompt_name=name), ours)


@pytest.fixture(scope="module")
def dense_folder(tmp_path_factory):
    torch.manual_seed(0)
    later = (
        Pooling(64, "cls"),
        Dense(64, 50),
        Dense(50, 21, bias=False, activation_function=None),
        Normalize(),
    )
    return save_modules(tmp_path_factory.mktemp("dense"), "bert", *later)


def test_dense_layers_and_the_settings_of_old_releases(dense_folder, tmp_path):
    folder = shutil.copytree(dense_folder, tmp_path / "old")
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    pooling = {
        "word_embedding_dimension": 64,
        "pooling_mode_max_tokens": True,
        "pooling_mode_mean_tokens": False,
    }
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    edit_config(folder, file="tokenizer_config.json", do_lower_case=False)
    normalizer = json.loads((folder / "tokenizer.json").read_text())["normalizer"]
    edit_config(folder, file="tokenizer.json", normalizer=normalizer | {"lowercase": False})
    for each in dense_folder, folder:
        with start(each) as engine:
            ours = engine.embed(TEXTS, truncate=True)
            assert engine.embed([]).shape == (0, 21)
        assert_same_vectors(ours, SentenceTransformer(str(each), device="cpu").encode(TEXTS))


def test_an_adapter_changes_only_the_inputs_that_name_it(tmp_path):
    model, tokenizer = save_tiny(tmp_path / "base", AutoModel, "bert")
    inputs = tokenizer(TEXTS).input_ids
    plain = [unit(states_of(model, ids).mean(0)) for ids in inputs]
    settings = LoraConfig(
        r=4, target_modules=["query", "value", "intermediate.dense"], init_lora_weights=False
    )
    get_peft_model(model, settings).requires_grad_(False).save_pretrained(tmp_path / "adapter")
    with start(tmp_path / "base", lora_paths=[f"tuned={tmp_path / 'adapter'}"]) as engine:
        tuned = engine.embed(TEXTS, lora_path="tuned")
        assert_same_vectors(engine.embed(TEXTS), plain)
    assert_same_vectors(tuned, [unit(states_of(model, ids).mean(0)) for ids in inputs])
    assert np.abs(tuned - plain).max() > 0.05


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_act": "mish"}, "mish"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("config.json", {"architectures": ["AlbertModel"], "model_type": "albert"}, "AlbertModel"),
        ("config.json", {"auto_map": {"AutoModel": "own_code.BertModel"}}, "transformers' own"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Softplus"}, "Softplus"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("modules.json", {"type": "sentence_transformers.models.LayerNorm", "path": "5"}, "LayerNorm"),
        (None, {"context_length": 131}, "130 positions"),
        (None, {"speculative_num_steps": 3}, "speculative_num_steps"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(dense_folder, tmp_path, file, changes, words):
    folder = shutil.copytree(dense_folder, tmp_path / "edited")
    if file == "modules.json":
        (folder / file).write_text(json.dumps([*json.loads((folder / file).read_text()), changes]))
    elif file:
        edit_config(folder, file=file, **changes)
    config = EngineConfig(model_path=str(folder), threads=1, **({} if file else changes))
    with pytest.raises(StartupError, match=words):
        load_model(config, lambda done, total: None)


def test_an_encoder_can_be_probed_retuned_paused_and_put_to_sleep(dense_folder):
    with start(dense_folder) as engine, ThreadPoolExecutor(1) as thread:
        frontend = engine._runtime.frontend
        probe = engine._runtime.run(lambda: frontend.generate([frontend.health_probe()]))
        assert engine._runtime.run(probe.results)[0].embedding

        before = engine.embed(TEXTS)
        engine.set_internal_state(chunked_prefill_size=4)  # which must not start to split inputs
        assert np.array_equal(engine.embed(TEXTS), before)
        engine.pause_generation("retract")
        call = thread.submit(engine.embed, TEXTS * 50)
        wait_until(lambda: engine.get_loads()[0]["num_waiting_reqs"], "the inputs wait")
        engine.update_weights_from_disk(dense_folder)
        engine.continue_generation()
        assert np.array_equal(call.result(), np.tile(before, (50, 1)))
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert np.array_equal(engine.embed(TEXTS), before)


def test_a_word_list_tokenizes_as_in_transformers_with_case_and_added_tokens(tmp_path):
    shutil.copy(download_model(SST2) / "vocab.txt", tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<ent>": 30523, "tokenloom": 30522}')
    texts = [*TEXTS, "see <ent> in tokenloom, or Tokenloom [MASK]"]
    for settings in {"do_lower_case": False}, {"strip_accents": False, "tokenize_chinese_chars": False}:
        (tmp_path / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": "BertTokenizer"} | settings)
        )
        ours = Tokenizer(tmp_path)
        assert [ours.encode(text) for text in texts] == AutoTokenizer.from_pretrained(tmp_path)(
            texts
        ).input_ids
    edit_config(tmp_path, file="tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(StartupError, match="BertJapaneseTokenizer"):
        Tokenizer(tmp_path)
