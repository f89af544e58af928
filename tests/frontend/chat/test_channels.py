"""Families whose thoughts are in channels."""

import pytest

from tests.frontend.chat.checkpoints import conversation, make_checkpoint, open_chat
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
