"""Tokens to text: characters, special tokens and stop strings."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tests.frontend.scripted import END, VOCABULARY, ScriptedWorker, in_loop, request
from tests.support import copy_model
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.replies.detokenizer import Detokenizer
from tokenloom._frontend.replies.reply_stream import join_deltas
from tokenloom._frontend.replies.stop_strings import StopAutomaton, StopStrings
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.worker import Finish, Timings

FRAGMENTS = ["a", "b", "the", " ", "  ", "\n", "🦉", "ż", "語", "é", "\ufffd", "1,", " the"]


def pieces(tokenizer, ids, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens)
    return [detokenizer.add(id) for id in ids]


def sentencepiece(folder, metaspace):
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abthe", "▁a", "▁t", "he", "▁the"]
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    built = tokenizers.Tokenizer(
        models.BPE({name: id for id, name in enumerate(names)}, merges, byte_fallback=True)
    )
    built.add_special_tokens(["<s>"])
    if metaspace:
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        built.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    else:
        built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
        built.decoder = decoders.Sequence(steps)
    built.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.fixture(params=["byte level", "sentencepiece", "metaspace"])
def any_tokenizer(request, tokenizer, tmp_path):
    return (
        tokenizer if request.param == "byte level" else sentencepiece(tmp_path, request.param == "metaspace")
    )


def test_a_reply_cut_anywhere_continues_its_prompt_in_whole_characters(any_tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(12)))
        prompt, *reply = any_tokenizer.encode("a" + text, False)
        expected = ("a" + text).removeprefix(any_tokenizer.decode([prompt]))
        streamed = pieces(any_tokenizer, reply)
        assert "".join(streamed) == expected
        assert all(expected.startswith("".join(streamed[:cut])) for cut in range(len(streamed)))


@pytest.mark.parametrize("skip_special_tokens", [True, False])
def test_random_tokens_stream_as_the_library_decodes_them(tokenizer, skip_special_tokens):
    rng = random.Random(1)
    period = tokenizer.encode(".")
    for _ in range(500):
        # Low ids are the special tokens and single bytes; the highest are not in the vocabulary.
        ids = [rng.randrange(rng.choice([300, VOCABULARY + 500])) for _ in range(20)] + period
        assert "".join(pieces(tokenizer, ids, skip_special_tokens)) == tokenizer.decode(
            ids, skip_special_tokens
        )


def test_stop_strings_agree_with_a_search_of_the_whole_text():
    rng = random.Random(2)
    for _ in range(3000):
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        parts = ["".join(rng.choices("abc", k=rng.randrange(4))) for _ in range(6)]
        text, keep = "".join(parts), rng.random() < 0.5
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        end, start = min(matches, default=(len(text), len(text)))

        finder, shown = StopStrings(StopAutomaton(stops), keep), ""
        for part in parts:
            if finder.matched is None:
                shown += finder.add(part)
        assert shown + finder.flush() == text[: end if keep else start]
        assert finder.matched == (text[start:end] or None)


def test_replies_that_share_stop_strings_hold_back_just_what_may_begin_one():
    rng = random.Random(3)
    for _ in range(300):
        stops = ["".join(rng.choices("ab", k=rng.randint(1, 7))) for _ in range(rng.randint(1, 6))]
        automaton = StopAutomaton(stops)
        for _ in range(3):
            finder, text, shown = StopStrings(automaton, False), "", ""
            for _ in range(10):
                part = "".join(rng.choices("aab", k=rng.randrange(5)))
                text, shown = text + part, shown + finder.add(part, may_stop=False)
                held = max(size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size]))
                assert shown == text[: len(text) - held]


def test_stop_strings_that_nearly_match_cost_a_few_steps_a_character():
    class Counted(list):
        def __getitem__(self, index):
            steps.append(index)
            return super().__getitem__(index)

    steps = []
    automaton = StopAutomaton(["-" * (1023 - index) + "x" + "-" * index for index in range(64)])
    automaton._children = Counted(automaton._children)
    finder = StopStrings(automaton, False)
    assert "".join(finder.add("-" * 64) for _ in range(100)) == "-" * (6400 - 1023)
    assert len(steps) < 5 * 6400


def test_only_a_possible_stop_string_is_held_back():
    finder = StopStrings(StopAutomaton(["8, 9"]), keep_match=False)
    assert [finder.add(part) for part in ["7,", " 8", ",", " 10"]] == ["7,", " ", "", "8, 10"]


@pytest.mark.parametrize("tokens_a_step", [1, 2, 100])
@pytest.mark.parametrize(
    ("no_stop_trim", "text"), [(False, "The capital is P"), (True, "The capital is Pari")]
)
@in_loop
async def test_a_stop_inside_a_token_cuts_everything_after_it(tokenizer, tokens_a_step, no_stop_trim, text):
    asked = request(stop="ari", no_stop_trim=no_stop_trim)
    written = tokenizer.encode("The capital is Paris. And so on")
    result = join_deltas(await ScriptedWorker(tokenizer).reply(asked, written, tokens_a_step))
    assert (result.text, result.finish) == (text, Finish("stop", matched="ari"))
    assert (
        result.tokens
        == [entry.token for entry in result.logprobs]
        == tokenizer.encode("The capital is Paris")
    )


@in_loop
async def test_a_stop_string_aborts_the_sequence_and_keeps_its_timings(tokenizer):
    worker = ScriptedWorker(tokenizer)
    generation = await worker.frontend.generate([request(stop="b")])
    worker.say(tokenizer.encode("a b"))
    assert worker.aborted == [worker.submits[0].id]
    worker.say([], Finish("abort"), timings=Timings(1, 2, 3))
    (result,) = await generation.results()
    assert (result.text, result.finish.type, result.timings) == ("a ", "stop", Timings(1, 2, 3))


@in_loop
async def test_held_text_is_released_when_the_reply_ends(tokenizer):
    worker, written = ScriptedWorker(tokenizer), tokenizer.encode(" 6, 7, 8, 9")
    for length in range(1, len(written) + 1):
        for ending in ([], [END]):
            deltas = await worker.reply(request(stop=[", 8x", ""]), written[:length] + ending)
            assert join_deltas(deltas).text == tokenizer.decode(written[:length])


@in_loop
async def test_a_stop_string_waits_for_min_new_tokens(tokenizer):
    asked = request(stop=" b", min_new_tokens=3)
    deltas = await ScriptedWorker(tokenizer).reply(asked, tokenizer.encode("a b c b d"))
    assert join_deltas(deltas).text == "a b c"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "a"),
        ({"no_stop_trim": True}, "a"),
        ({"skip_special_tokens": False}, "<|im_start|>a"),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "<|im_start|>a<|im_end|>"),
    ],
)
@in_loop
async def test_special_and_stop_tokens_show_only_on_request(tokenizer, fields, text):
    written = tokenizer.encode("<|im_start|>a<|im_end|>")
    result = join_deltas(await ScriptedWorker(tokenizer).reply(request(**fields), written))
    assert (result.text, result.tokens) == (text, written)


def test_files_with_a_byte_order_mark_and_crlf_read_like_clean_ones(tokenizer, model_dir, tmp_path):
    def from_windows(name):
        text = json.dumps(json.loads((model_dir / name).read_bytes()), indent=1)
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    names = ["tokenizer.json", "tokenizer_config.json"]
    other = Tokenizer(copy_model(model_dir, tmp_path, {name: from_windows(name) for name in names}))
    assert other.config == tokenizer.config
    assert other.encode("Hello, 語") == tokenizer.encode("Hello, 語")


@pytest.mark.parametrize("content", [None, b'{"model": ', b"\xff"])
def test_a_missing_or_damaged_tokenizer_is_named(model_dir, tmp_path, content):
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Tokenizer(copy_model(model_dir, tmp_path, {"tokenizer.json": content}))


@pytest.mark.parametrize("id", [-1, 2**70])
def test_an_impossible_id_is_not_decoded(tokenizer, id):
    with pytest.raises(RequestError, match=str(id)):
        tokenizer.decode([5, id])
