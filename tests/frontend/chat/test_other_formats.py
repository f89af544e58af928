"""Families whose thoughts are in channels, or whose tool calls no parser reads."""

import pytest

from tests.frontend.chat.checkpoints import WEATHER, conversation, make_checkpoint, open_chat
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest

PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
HARMONY = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|call|>")
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


def with_signs(model_dir, folder, signs, markers=()):
    return make_checkpoint(model_dir, folder / "model", f"{{# {signs} #}}{PLAIN}", markers=markers)


@pytest.mark.parametrize(
    ("signs", "markers", "replies"),
    [
        (
            ANALYSIS,
            HARMONY,
            {f"{ANALYSIS}Hm.<|end|><|start|>assistant{FINAL}Yes.<|im_end|>": "Hm.", f"{FINAL}Yes.": ""},
        ),
        (
            "<|channel>thought",
            ("<|channel>", "<channel|>"),
            {"<|channel>thought\nHm.\n<channel|>Yes.<|im_end|>": "Hm.", "Yes.": ""},
        ),
    ],
)
def test_a_channel_of_thought_is_split_off_however_it_is_cut(model_dir, tmp_path, signs, markers, replies):
    chat = open_chat(with_signs(model_dir, tmp_path, signs, markers))
    prepared = chat.prepare(conversation(), GenerationRequest())
    assert not prepared.request.sampling.skip_special_tokens
    for text, thought in replies.items():
        for size in 1, 7, len(text):
            parser = prepared.new_parser()
            parts = [
                parser.feed(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)
            ]
            assert "".join(part.reasoning for part in parts) == thought
            assert "".join(part.content for part in parts) == "Yes."


def test_tools_in_a_format_without_a_parser_are_refused_unless_a_grammar_or_a_flag_decides(
    model_dir, tmp_path
):
    folder = with_signs(model_dir, tmp_path, "<tool_call><function=f><parameter=k> <|end|>")
    chat, offered = open_chat(folder, model_type="qwen3_5"), conversation(tools=[WEATHER])
    assert chat.reasoning_closer is None
    with pytest.raises(RequestError, match="in Qwen's XML format, which is not supported"):
        chat.prepare(offered, GenerationRequest())
    assert chat.prepare(
        conversation(tools=[WEATHER], tool_choice="required"), GenerationRequest()
    ).request.grammar
    assert (
        chat.prepare(conversation(tools=[WEATHER], tool_choice="none"), GenerationRequest()).request.text
        == "Hi"
    )
    for settings in {"model_type": "qwen3_5", "tool_call_parser": "hermes"}, {"model_type": "qwen3_moe"}:
        assert "weather" in open_chat(folder, **settings).prepare(offered, GenerationRequest()).request.text
