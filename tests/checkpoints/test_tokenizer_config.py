"""Tokens that a checkpoint lists outside tokenizer.json are treated as transformers treats them."""

import json

import pytest
from transformers import AutoTokenizer

from tests.support import copy_model
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._frontend.replies.detokenizer import Detokenizer
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Grammar

SIZE = 49152
LISTED = {
    SIZE: {"content": "<|pause|>", "special": True},
    SIZE + 1: {"content": "zorblax", "special": False, "normalized": False},
    SIZE + 5: {"content": "<|gap|>", "special": True, "rstrip": True},  # not the next free id
    3: {"content": "<repo_name>", "special": True, "lstrip": True},  # tokenizer.json does not strip
}
TEXT = "A<|pause|> zorblax, <|gap|>  then <repo_name>.<|im_end|>"


@pytest.fixture(scope="module", params=["added_tokens_decoder", "added_tokens.json"])
def folder(request, model_dir, tmp_path_factory):
    config = json.loads((model_dir / "tokenizer_config.json").read_text())
    files = {"tokenizer_config.json": config}
    if request.param == "added_tokens_decoder":
        config["added_tokens_decoder"] |= {str(id): token for id, token in LISTED.items()}
    else:
        del config["added_tokens_decoder"]
        config["pad_token"] = "<|pause|>"
        files |= {
            "added_tokens.json": {"<|pause|>": SIZE, "zorblax": SIZE + 1},
            "special_tokens_map.json": {},
        }
    contents = {name: json.dumps(value).encode() for name, value in files.items()}
    return copy_model(model_dir, tmp_path_factory.mktemp("listed"), contents)


def test_prompts_and_replies_match_transformers(folder):
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    ids = theirs.encode(TEXT)
    assert {SIZE, SIZE + 1} <= set(ids) and ours.encode(TEXT) == ids
    for skip in True, False:
        expected = theirs.decode(ids, skip_special_tokens=skip)
        assert "".join(map(Detokenizer(ours, skip).add, ids)) == ours.decode(ids, skip) == expected


def test_grammars_know_the_listed_tokens(folder):
    compiler = GrammarCompiler(str(folder), SIZE + 8, [2])

    def allows(kind, text, token):
        matcher, _ = compiler.matcher(Grammar(kind, text))
        return matcher.try_consume_tokens([token]) == 1 and matcher.is_accepting()

    assert allows("regex", "[a-z]{7}", SIZE + 1) and not allows("regex", "[a-z]{6}", SIZE + 1)
    assert allows("lark", f"start: <[{SIZE}]>", SIZE) and not allows("regex", ".*", SIZE)


def test_a_bad_entry_names_its_file(model_dir, tmp_path):
    files = {"tokenizer_config.json": b'{"added_tokens_decoder": {"7": {"content": 7}}}'}
    with pytest.raises(StartupError, match=r"tokenizer_config\.json has a bad added token"):
        Tokenizer(copy_model(model_dir, tmp_path, files))
