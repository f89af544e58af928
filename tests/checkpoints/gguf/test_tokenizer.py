import base64
import json
import random

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, trainers

from tests.checkpoints.gguf.files import LLAMA_CPP, needs_llama_cpp, vocabulary, write
from tests.support import PROJECT
from tokenloom._checkpoints.gguf.model import open_gguf
from tokenloom._checkpoints.gguf.splitting import RULES
from tokenloom._checkpoints.gguf.tokenizer import Vocabulary
from tokenloom._checkpoints.gguf.tokenizer_cache import tokenizer_json
from tokenloom._hub import resolve_tokenizer
from tokenloom._protocol.errors import StartupError

PROSE = (PROJECT / "README.md").read_text()
TEXTS = [
    PROSE,
    (PROJECT / "src/tokenloom/_checkpoints/tokenizer.py").read_text(),
    "",
    "  Two spaces,\ttabs \n\n\n and 1234567 ½ don't I'LL e\u0301 Ünïcödé 北京市 русский 🦙 ",
    "<|im_start|>user\n  Hi<|im_end|>\n<|endoftext|> [SEP] [unused5] </s>",
]


def rebuilt(path):
    return tokenizers.Tokenizer.from_str(json.dumps(Vocabulary(open_gguf(path)).definition()))


def written(folder, **keys):
    metadata = {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": keys[key] for key in keys}
    return write(folder / "vocabulary.gguf", metadata, {})


def assert_agree(ours, theirs, texts=TEXTS):
    for text in texts:
        expected = theirs.encode(text).ids
        assert ours.encode(text).ids == expected
        assert ours.decode(expected) == theirs.decode(expected)


def original(model_id):
    tokenizer = tokenizers.Tokenizer.from_file(str(resolve_tokenizer(model_id) / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "bert-bge"),
        *("starcoder", "refact", "command-r", "mpt", "falcon", "deepseek-coder"),
    ],
)
def test_llama_cpps_own_cases(name):
    path = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    between = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(between).split(between)
    expected = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    tokenizer = rebuilt(path)
    if name == "qwen35":  # llama.cpp has added cases with marks that the original tokenizer composes
        tokenizer.normalizer = normalizers.Sequence([])
    assert [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)] == expected


@pytest.mark.parametrize(
    ("model_id", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_a_byte_level_tokenizer_agrees_with_its_original(tmp_path, model_id, pre):
    metadata = vocabulary(resolve_tokenizer(model_id)) | {"tokenizer.ggml.pre": pre}
    path = write(tmp_path / "vocabulary.gguf", {"general.architecture": "llama"} | metadata, {})
    assert_agree(rebuilt(path), original(model_id))


def test_word_pieces_agree_with_their_original(tmp_path):
    theirs = original("sentence-transformers/all-MiniLM-L6-v2")
    words = [theirs.id_to_token(id) for id in range(theirs.get_vocab_size())]
    kinds = [3 if id in theirs.get_added_tokens_decoder() else 1 for id in range(len(words))]
    marked = [
        word if kind == 3 else word[2:] if word.startswith("##") else f"\u2581{word}"
        for word, kind in zip(words, kinds, strict=True)
    ]
    ours = rebuilt(written(tmp_path, model="bert", tokens=marked, token_type=kinds))
    assert_agree(ours, theirs)
    pairs = [each.encode("A query", "a passage") for each in (ours, theirs)]
    assert (pairs[0].ids, pairs[0].type_ids) == (pairs[1].ids, pairs[1].type_ids)


def test_unigrams_agree_with_their_original_and_a_damaged_character_map_is_refused(tmp_path):
    parts = json.loads((resolve_tokenizer("FacebookAI/xlm-roberta-base") / "tokenizer.json").read_text())
    del parts["model"]["vocab"][3000:], parts["added_tokens"][4:]  # the commonest are enough
    tokens, scores = map(list, zip(*parts["model"]["vocab"], strict=True))
    table = base64.b64decode(parts["normalizer"]["precompiled_charsmap"])
    keys = {"model": "t5", "tokens": tokens, "scores": scores, "token_type": [3, 3, 3, 2, *[1] * 2996]}
    keys |= {"bos_token_id": 0, "eos_token_id": 2, "seperator_token_id": 2}
    keys |= dict.fromkeys(("add_bos_token", "add_space_prefix", "remove_extra_whitespaces"), True)
    theirs = tokenizers.Tokenizer.from_str(json.dumps(parts))
    ours = rebuilt(written(tmp_path, **keys, precompiled_charsmap=table))
    assert_agree(ours, theirs)
    assert ours.encode("A query", "a passage").ids == theirs.encode("A query", "a passage").ids

    for at in 0, 4, 1000, len(table) - 100:
        damaged = table[:at] + random.Random(at).randbytes(100) + table[at + 100 :]
        with pytest.raises(StartupError, match="is not a character map"):
            rebuilt(written(tmp_path, **keys, precompiled_charsmap=damaged))


def test_scores_give_the_merges_that_made_a_sentencepiece_vocabulary(tmp_path):
    theirs = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    theirs.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [word for word in PROSE.split() if word.isalpha()]
    theirs.train_from_iterator(words, trainers.BpeTrainer(vocab_size=500, special_tokens=fixed))
    tokens = [theirs.id_to_token(id) for id in range(500)]
    kinds = [2, 3, 3, *[6] * 256, *[1] * 241]
    ours = rebuilt(
        written(
            tmp_path, model="llama", tokens=tokens, token_type=kinds, scores=[-float(id) for id in range(500)]
        )
    )
    for text in " ".join(words), "Zoë's 🦙\n":
        assert ours.encode(text).ids == [1, *theirs.encode(text).ids]
        assert ours.decode(ours.encode(text).ids) == text


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", ["I", "'", "LL", " camelCase", " 12345", "!/", "\n"]),
        ("smollm", ["I", "'", "LL", " camelCase", " ", *"12345", "!/", "\n"]),
        ("llama-bpe", ["I", "'LL", " camelCase", " ", "123", "45", "!/\n"]),
        ("qwen2", ["I", "'LL", " camelCase", " ", *"12345", "!/\n"]),
        ("gpt-4o", ["I'LL", " camel", "Case", " ", "123", "45", "!/\n"]),
        ("tekken", ["I", "'LL", " camel", "Case", " ", *"12345", "!/\n"]),
    ],
)
def test_each_rule_splits_in_its_own_way(tmp_path, pre, pieces):
    tokenizer = rebuilt(written(tmp_path, model="gpt2", pre=pre, tokens=["a"]))
    text = "".join(pieces)
    assert [text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == pieces


def test_every_rule_compiles():
    assert all(tokenizers.Regex(pattern) for rule in RULES.values() for pattern in rule.patterns)


def test_a_reply_ends_at_the_markers_that_the_file_does_not_name(tmp_path):
    tokens = ["<eos>", "<end_of_turn>", "<start_of_turn>", "<|end|>", "</s>"]
    path = written(tmp_path, model="llama", tokens=tokens, token_type=[3, 4, 3, 1, 3], eos_token_id=4)
    assert Vocabulary(open_gguf(path)).end_tokens() == [4, 0, 1, 3]


def test_a_harmony_reply_goes_on_past_the_end_of_its_thought(tmp_path):
    tokens = ["<|end|>", "<|return|>", "<|call|>", "<|endoftext|>"]
    path = written(tmp_path, model="gpt2", tokens=tokens, token_type=[3] * 4, eos_token_id=1)
    assert Vocabulary(open_gguf(path)).end_tokens() == [1, 2, 3]


def test_qwen35_composes_marks_as_its_original_does(tmp_path):
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    theirs = transformers.Qwen3_5Tokenizer({token: id for id, token in enumerate(tokens)}, [])
    ours = rebuilt(written(tmp_path, model="gpt2", pre="qwen35", tokens=tokens))
    assert_agree(ours, theirs.backend_tokenizer, TEXTS[2:4])


def test_gemma4s_listed_merges_agree_with_their_original(tmp_path):
    fixed = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained = tokenizers.Tokenizer(models.BPE())
    trained.train_from_iterator(
        [PROSE[:3000].replace(" ", "\u2581")], trainers.BpeTrainer(vocab_size=500, special_tokens=fixed)
    )
    parts = json.loads(trained.to_str())["model"]
    theirs = transformers.GemmaTokenizer(
        parts["vocab"], list(map(tuple, parts["merges"])), add_bos_token=True
    )
    keys = {
        "tokens": sorted(parts["vocab"], key=parts["vocab"].get),
        "merges": list(map(" ".join, parts["merges"])),
    }
    keys |= {"token_type": [3] * 5 + [6] * 256 + [1] * 239, "bos_token_id": 2, "unknown_token_id": 3}
    assert_agree(rebuilt(written(tmp_path, model="gemma4", **keys)), theirs.backend_tokenizer)


def test_a_vocabulary_may_have_several_empty_tokens(tmp_path):
    ours = rebuilt(written(tmp_path, model="gpt2", pre="gpt-2", tokens=["", "a", "", "b"]))
    assert ours.encode("ab").ids == [1, 3]


def test_derived_merges_are_kept_and_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TOKENLOOM_CACHE_GIB", raising=False)
    model = open_gguf(written(tmp_path, model="llama", tokens=["a", "b", "c", "ab"]))
    text = tokenizer_json(model)
    assert json.loads(text)["model"]["merges"] == [["a", "b"]]
    with monkeypatch.context() as patch:
        patch.delattr(Vocabulary, "definition")
        assert tokenizer_json(model) == text
    [entry] = (tmp_path / "tokenizers").iterdir()
    entry.write_bytes(entry.read_bytes()[:-5])
    assert tokenizer_json(model) == text
    other = open_gguf(written(tmp_path, model="llama", tokens=["a", "b", "c", "bc", "d"]))
    assert json.loads(tokenizer_json(other))["model"]["merges"] == [["b", "c"]]
