"""A logit processor that gives a small model the words of a capable one, and what those words are."""

from functools import cache

from tokenizers import Tokenizer

THOUGHT = "I should look it up."
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
ANSWER = "It is sunny."
_END_OF_TURN = 2


@cache
def _tokenizer(path):
    return Tokenizer.from_file(path)


@cache
def _words(path, prompt_ids):
    """Each depends on what the client sent, so a lost tool or result changes it."""
    prompt = _tokenizer(path).decode(list(prompt_ids), skip_special_tokens=False)
    if "Zürich" in prompt and "<tool_response>\nsunny\n</tool_response>" in prompt:
        text = ANSWER
    elif "get_weather" in prompt:
        text = f"<think>\n{THOUGHT}\n</think>\n\n{CALL}"
    elif "Which city" in prompt:
        text = '{"city": "Oslo"}'
    elif "Greet me" in prompt:
        text = "Hello."
    else:
        return None
    return _tokenizer(path).encode(text).ids


def speak(logits, prompt_ids, output_ids, params):
    """A request may give the `tokens` itself."""
    tokens = params.get("tokens") or _words(params["tokenizer"], tuple(map(int, prompt_ids)))
    if tokens:
        logits[[*tokens, _END_OF_TURN][min(len(output_ids), len(tokens))]] += 1000
