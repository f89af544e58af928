"""A float32 GGUF file holds its checkpoint's very numbers, so a family must give the same bits from both."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import tokenloom
from tests.checkpoints.gguf.files import LLAMA_CPP, contents, convert, needs_llama_cpp, write
from tests.models.tiny import TOKENS, edit_config, load, logits_of, save_model
from tests.support import download_model
from tokenloom._checkpoints.gguf.model import open_gguf
from tokenloom._checkpoints.gguf.tokenizer import Vocabulary
from tokenloom._hub import resolve_tokenizer
from tokenloom._protocol.errors import StartupError

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}
GEMMA = {"num_hidden_layers": 6, "head_dim": 48, "query_pre_attn_scalar": 48, "sliding_window": 20}
FAMILIES = {  # GGUF's architecture, and what transformers is asked for
    "llama": ("llama", "llama", {"rope_theta": 5e4}),
    "llama with biases": ("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("llama", "mistral", {"sliding_window": None, "head_dim": 48}),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 64}),
    "qwen3_moe": ("qwen3moe", "qwen3_moe", EXPERTS),
    "gemma3": ("gemma3", "gemma3_text", GEMMA),
    "olmo2": ("olmo2", "olmo2", {}),
    "phi3": ("phi3", "phi3", {"sliding_window": 30}),
    "gpt2": ("gpt2", "gpt2", {"n_inner": 512, "n_ctx": 1024}),
}

STRETCH = {"factor": 4.0, "original_max_position_embeddings": 256}
SHORT = [1 + index / 4 for index in range(12)]
LONGROPE = {"rope_type": "longrope", "short_factor": SHORT, "long_factor": [9.0] * 12}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCH
SCALED = {
    "llama3": ("llama", "llama", {"rope_scaling": LLAMA3}),
    "yarn": ("qwen3", "qwen3", {"rope_scaling": {"rope_type": "yarn", "beta_fast": 16.0} | STRETCH}),
    "linear": (
        "gemma3",
        "gemma3_text",
        GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 300.0},
    ),
    "longrope": (
        "phi3",
        "phi3",
        {"rope_scaling": LONGROPE, "original_max_position_embeddings": 640, "partial_rotary_factor": 0.75},
    ),
}
TEXTS = ["The cat sat on the mat.", "Ünïcödé, 北京 and  two spaces: 1234 tokenizers don't agree?"]


def save(folder, family, **more):
    _, model_type, settings = (FAMILIES | SCALED)[family]
    save_model(folder, model_type, torch.float32, **json.loads(json.dumps(settings | more)))
    return folder


def logits(path):
    return logits_of(load(path, threads=1), TOKENS[:64])


def assert_close(found, expected):
    """A factor that was rounded to float32 may tip a key to the next bfloat16."""
    assert np.abs(found - expected).max() < 0.01 * np.abs(expected).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_its_checkpoints_bits(tmp_path, family):
    folder = save(tmp_path / "original", family)
    file = write(tmp_path / "model.gguf", *contents(folder, FAMILIES[family][0]))
    assert np.array_equal(logits(file), logits(folder))


def test_the_ropes_divisors_are_read_from_their_tensor(tmp_path):
    folder = save(tmp_path / "original", "llama3")
    scaled = transformers.AutoModel.from_pretrained(folder).rotary_emb.inv_freq.numpy()
    metadata, tensors = contents(folder)
    divisors = (10000.0 ** -(np.arange(16) / 16) / scaled).astype(np.float32)
    assert_close(
        logits(write(tmp_path / "a.gguf", metadata, tensors | {"rope_freqs.weight": divisors})),
        logits(folder),
    )
    with pytest.raises(AssertionError):
        assert_close(logits(write(tmp_path / "b.gguf", metadata, tensors)), logits(folder))


@pytest.mark.parametrize(("name", "gain"), [("attn_factor", 0.875), ("attention_factor", 1.25)])
def test_yarn_keeps_its_gain(tmp_path, name, gain):
    folder = save(tmp_path / "original", "llama")
    metadata, tensors = contents(folder)
    edit_config(folder, rope_scaling={"rope_type": "yarn", name: gain} | STRETCH)
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 256, "yarn_attn_factor": gain}
    metadata |= {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    assert np.array_equal(logits(write(tmp_path / "model.gguf", metadata, tensors)), logits(folder))


def test_a_split_set_is_one_model_by_any_of_its_files(tmp_path):
    folder = save(tmp_path / "original", "llama")
    write(tmp_path / "model.gguf", *contents(folder), split_max_tensors=8, small_first_shard=True)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 4
    assert np.array_equal(logits(parts[2]), logits(folder))
    shutil.copy(parts[1], parts[2])
    with pytest.raises(StartupError, match=r"00003-of-00004\.gguf is not part 3"):
        load(parts[0])
    parts[2].unlink()
    with pytest.raises(StartupError, match=r"00003-of-00004\.gguf, which is in the split set"):
        load(parts[0])
    with pytest.raises(StartupError, match="says that its model is in 4 files"):
        load(parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("number", "pool"), [(1, lambda states: states.mean(0)), (2, lambda states: states[0])]
)
def test_an_encoder_pools_as_its_file_says(tmp_path, number, pool):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=6, initializer_range=0.1, **sizes)
    ).eval()
    model.save_pretrained(tmp_path)
    metadata, tensors = contents(tmp_path, "bert")
    words = {"model": "bert", "tokens": ["[UNK]", "[CLS]", "[SEP]", "\u2581cat", "s", "\u2581sit"]}
    words |= {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in words.items()} | {
        "bert.pooling_type": number
    }
    expected = pool(model(torch.tensor([[1, 3, 4, 5, 0, 2]])).last_hidden_state[0].detach().numpy())
    with tokenloom.Engine(write(tmp_path / "model.gguf", metadata, tensors), threads=1) as engine:
        assert np.allclose(engine.embed("Cats sit here"), expected / np.linalg.norm(expected), atol=2e-3)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, model_dir):
    root = tmp_path_factory.mktemp("converted")
    for family in FAMILIES | SCALED:
        save(root / family, family, vocab_size=151936 if family == "qwen2" else 49152)
        for name in "tokenizer.json", "tokenizer_config.json":
            shutil.copy(model_dir / name, root / family)
    # transformers gives a Qwen2 its own splitting rule, which the converter knows only with Qwen's tokens.
    qwen = Vocabulary(open_gguf(LLAMA_CPP / "models/ggml-vocab-qwen2.gguf"))
    (root / "qwen2/tokenizer.json").write_text(json.dumps(qwen.definition()))
    (root / "qwen2/tokenizer_config.json").write_text(json.dumps(qwen.config()))
    convert(list(root.iterdir()), "--outtype", "f32")
    return root


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES | SCALED)
def test_a_family_from_the_converter(converted, family):
    found, expected = logits(converted / f"{family}.gguf"), logits(converted / family)
    assert_close(found, expected)
    assert family in ("llama3", "longrope") or np.array_equal(found, expected)


TINY_ENCODERS = {"roberta": "FacebookAI/roberta-base", "xlm-roberta": "FacebookAI/xlm-roberta-base"}
REAL_ENCODERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "bert classifier": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    root = tmp_path_factory.mktemp("encoders")
    for name, model_id in REAL_ENCODERS.items():
        (root / name).symlink_to(download_model(model_id))
    for kind, model_id in TINY_ENCODERS.items():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.AutoConfig.from_pretrained(
            model_id, num_labels=1, initializer_range=0.2, **sizes
        )
        transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(root / kind)
        for file in resolve_tokenizer(model_id).glob("tokenizer*.json"):
            shutil.copy(file, root / kind)
    shutil.copy(
        hf_hub_download(TINY_ENCODERS["xlm-roberta"], "sentencepiece.bpe.model"), root / "xlm-roberta"
    )
    convert(list(root.iterdir()), "--outtype", "f32")
    return root


@needs_llama_cpp
@pytest.mark.parametrize("name", ["minilm", "distilbert", *TINY_ENCODERS])
def test_an_encoder_from_the_converter(encoders, name):
    def answers(path):
        with tokenloom.Engine(path, threads=1) as engine:
            if name in TINY_ENCODERS:
                return engine.rerank(TEXTS[0], TEXTS)
            return engine.embed(TEXTS) if name == "minilm" else engine.classify(TEXTS)

    assert np.array_equal(answers(encoders / f"{name}.gguf"), answers(encoders / name))


@needs_llama_cpp
def test_a_classifier_that_the_converter_has_cut_short_is_refused(encoders):
    with pytest.raises(StartupError, match="whose pooler the converter left out"):
        load(encoders / "bert classifier.gguf")
