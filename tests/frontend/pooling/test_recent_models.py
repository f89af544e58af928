"""EmbeddingGemma, ModernBERT, nomic-bert and Qwen3-Reranker. Every window is far shorter than the inputs."""

import json

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoModel, AutoTokenizer
from transformers import AutoModelForSequenceClassification as AutoClassifier

from tests.checkpoints.gguf import files, recent_files
from tests.frontend.pooling.samples import LONG, TEXTS, assert_same_vectors, save_tiny, states_of, unit
from tests.models.tiny import edit_config, load, save_model
from tests.support import start_server
from tokenloom import Engine, RequestError, StartupError
from tokenloom._backends.runner import Span

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"num_key_value_heads": 1, "head_dim": 32, "sliding_window": 12}
GEMMA_1 = GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32, "use_bidirectional_attention": True}
GEMMA_2 = GEMMA | {
    "num_key_value_heads": 2,
    "global_head_dim": 48,
    "hidden_size_per_layer_input": 32,
    "embedding_dim": 80,
}
MODERNBERT = {"num_hidden_layers": 3, "local_attention": 12, "cls_token_id": 101, "sep_token_id": 102}
MODERNBERT |= {"bos_token_id": 101, "eos_token_id": 102, "classifier_pooling": "mean"}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
NOMIC_PUBLISHED = {  # in the words of the publisher's own code
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
    "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
    "vocab_size": 30522,
    "n_embd": 64,
    "n_inner": 96,
    "n_layer": 2,
    "n_head": 2,
    "n_positions": 8192,
    "layer_norm_epsilon": 1e-12,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    "type_vocab_size": 2,
} | dict.fromkeys(
    ("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"), False
)
IDS = np.random.default_rng(0).integers(1000, 30000, 120).tolist()


def start(folder, **settings):
    return Engine(folder, threads=1, **settings)


def save_encoder(folder, auto_class, model_type, **settings):
    model, _ = save_tiny(folder, auto_class, model_type, **settings)
    for name, values in model.state_dict().items():
        if name.endswith("layer_scalar"):
            values += torch.randn_like(values) * 0.2
        elif name.endswith("q_norm.weight") and model_type != "gemma3_text":  # which scales no score
            values *= 0.25
        elif model_type == "modernbert" and name.endswith("Wo.weight"):  # which starts smaller
            values *= 3
    model.save_pretrained(folder)
    return model


def states(path):
    """Of every token, since a mean would hide a window that is one too wide."""
    runner = load(path, threads=1)
    runner.forward([Span(IDS, 0, [])], list(range(len(IDS))))
    return runner.hidden_states(0, len(IDS)).copy()


@pytest.mark.parametrize(
    ("model_type", "settings", "architecture"),
    [
        ("gemma3_text", GEMMA_1, "gemma-embedding"),
        ("embedding_gemma2_text", GEMMA_2, None),
        ("modernbert", MODERNBERT, "modern-bert"),
        (
            "modernbert",
            MODERNBERT | BIASES | {"hidden_activation": "silu", "layer_types": [SLIDING, FULL, SLIDING]},
            None,
        ),
        ("nomic_bert", {}, "nomic-bert"),
    ],
)
def test_every_state_matches_transformers_and_a_gguf_file_gives_the_same_bits(
    tmp_path, model_type, settings, architecture
):
    model = save_encoder(tmp_path, AutoModel, model_type, **settings)
    assert_same_vectors(ours := states(tmp_path), states_of(model, IDS))
    if architecture:
        file = files.write(tmp_path / "model.gguf", *recent_files.contents(tmp_path, architecture))
        assert np.array_equal(states(file), ours)


def test_configs_as_they_were_published_give_the_same_models(tmp_path):
    model = save_encoder(tmp_path / "nomic", AutoModel, "nomic_bert")
    expected = states(tmp_path / "nomic")
    model.save_pretrained(tmp_path / "renamed", save_original_format=False)
    assert np.array_equal(states(tmp_path / "renamed"), expected)
    (tmp_path / "nomic/config.json").write_text(json.dumps(NOMIC_PUBLISHED))
    assert np.array_equal(states(tmp_path / "nomic"), expected)
    edit_config(tmp_path / "nomic", moe_every_n_layers=2)
    with pytest.raises(StartupError, match="moe_every_n_layers"):
        load(tmp_path / "nomic")

    older = {"global_rope_theta": 5e4, "local_rope_theta": 300.0, "global_attn_every_n_layers": 2}
    model = save_encoder(tmp_path / "modern", AutoModel, "modernbert", **MODERNBERT | older)
    edit_config(tmp_path / "modern", "rope_parameters", "layer_types", **older)
    assert_same_vectors(states(tmp_path / "modern"), states_of(model, IDS))


def test_embedding_gemma_keeps_its_dense_layers_in_a_gguf_file_too(tmp_path):
    save_encoder(tmp_path / "plain", AutoModel, "gemma3_text", **GEMMA_1)
    plain = {"bias": False, "activation_function": torch.nn.Identity()}
    later = Pooling(64), Dense(64, 96, **plain), Dense(96, 64, **plain), Normalize()
    reference = SentenceTransformer(modules=[Transformer(str(tmp_path / "plain")), *later], device="cpu")
    reference.save_pretrained(str(folder := tmp_path / "saved"), create_model_card=False)
    metadata, tensors = recent_files.contents(folder, "gemma-embedding")
    tensors |= {
        f"dense_{n}.weight": load_file(folder / f"{n}_Dense/model.safetensors")["linear.weight"].numpy()
        for n in (2, 3)
    }
    file = files.write(tmp_path / "model.gguf", metadata | {"gemma-embedding.pooling_type": 1}, tensors)
    with start(folder) as engine, start(file, tokenizer_path=folder) as from_file:
        assert_same_vectors(ours := engine.embed(TEXTS), reference.encode(TEXTS))
        assert np.array_equal(ours, [from_file.embed(text)[0] for text in TEXTS])


def test_embedding_gemma_2_pools_its_projected_states(tmp_path):
    model = save_encoder(tmp_path, AutoModel, "embedding_gemma2_text", **GEMMA_2)
    with start(tmp_path) as engine:
        assert_same_vectors(engine.embed(IDS), [unit(states_of(model, IDS).mean(0))])


@pytest.mark.parametrize("settings", [{}, BIASES | {"classifier_pooling": "cls"}])
def test_modernbert_reranks_as_sentence_transformers_does(tmp_path, settings):
    save_encoder(tmp_path, AutoClassifier, "modernbert", num_labels=1, **MODERNBERT | settings)
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([(TEXTS[2], text) for text in TEXTS])
    assert np.ptp(expected) > 0.01
    with start(tmp_path) as engine:
        np.testing.assert_allclose(engine.rerank(TEXTS[2], TEXTS), expected, atol=0.003)


INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QUERY = "Is {document} a film?"


def prompt(query, document, instruction=INSTRUCTION):
    return f"{OPENING}<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"


@pytest.fixture(scope="module")
def reranker(tmp_path_factory, model_dir):
    """The folder, and the scores as the model's card computes them."""
    folder = tmp_path_factory.mktemp("judge") / "Qwen3-Reranker-tiny"
    model = save_model(
        folder,
        "qwen3",
        torch.float32,
        vocab_size=49152,
        hidden_size=64,
        head_dim=16,
        tie_word_embeddings=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(model_dir, pad_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    answers, ending = tokenizer.convert_tokens_to_ids(["yes", "no"]), tokenizer.encode(ENDING)

    def score(document, limit=1000, **options):
        ids = tokenizer.encode(prompt(QUERY, document, **options))[: limit - len(ending)] + ending
        return model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1, answers].softmax(-1)[0].item()

    return folder, answers, score


def test_qwen3_reranker_answers_the_rerank_route(reranker):
    folder, _, score = reranker
    body = {"query": QUERY, "documents": [*TEXTS[2:4], LONG], "instruct": "Find reviews"}
    with start_server("--threads", 1, "--context-length", 200, model=folder) as server:
        assert "Input 2 has" in httpx.post(f"{server.url}/v1/rerank", json=body, timeout=60).text
        ranked = httpx.post(f"{server.url}/v1/rerank", json=body | {"truncate": True}, timeout=60).json()
    expected = [score(each["document"], 199, instruction="Find reviews") for each in ranked]
    assert expected == sorted(expected, reverse=True)
    np.testing.assert_allclose([each["score"] for each in ranked], expected, atol=0.003)


def test_its_gguf_file_reranks_by_its_own_template(reranker, tmp_path):
    folder, answers, score = reranker
    metadata, tensors = files.contents(folder, "qwen3")
    metadata |= {
        "qwen3.pooling_type": 4,
        "qwen3.classifier.output_labels": ["yes", "no"],
        "tokenizer.ggml.pre": "smollm",
    }
    metadata["tokenizer.chat_templates"] = ["rerank"]
    metadata["tokenizer.chat_template.rerank"] = prompt("{query}", "{document}") + ENDING
    tensors["cls.output.weight"] = tensors["token_embd.weight"][answers]
    with start(files.write(tmp_path / "model.gguf", metadata, tensors)) as engine:
        np.testing.assert_allclose(engine.rerank(QUERY, TEXTS[2:]), list(map(score, TEXTS[2:])), atol=0.003)


@pytest.mark.parametrize("activation", [torch.nn.Sigmoid(), torch.nn.Identity()])
def test_a_reranker_that_ends_in_logit_score_matches_sentence_transformers(reranker, tmp_path, activation):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}Well?{% endif %}"
    reference = CrossEncoder(
        str(reranker[0]),
        device="cpu",
        prompts={"web": "Find pages", "films": "Find reviews"},
        default_prompt_name="web",
        activation_fn=activation,
        processor_kwargs={"chat_template": template},
    )
    reference[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    reference.save_pretrained(str(tmp_path), create_model_card=False)
    pairs = [(QUERY, text) for text in TEXTS[2:]]
    with start(tmp_path) as engine:
        for name in None, "films":
            expected = reference.predict(pairs, prompt_name=name, batch_size=1)
            np.testing.assert_allclose(engine.rerank(QUERY, TEXTS[2:], prompt_name=name), expected, atol=0.01)
        with pytest.raises(RequestError, match="no prompt named 'other'"):
            engine.rerank(QUERY, TEXTS, prompt_name="other")
