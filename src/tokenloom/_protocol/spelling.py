"""Finds the name that a user meant."""

from collections.abc import Iterable

# vLLM's and llama-server's flags, which likeness alone would match with the wrong one of ours.
_OUR_NAMES = {
    "alias": "served-model-name",
    "chat-template-file": "chat-template",
    "ctx-size": "context-length",
    "enforce-eager": "disable-cuda-graph",
    "gpu-memory-utilization": "mem-fraction-static",
    "lora-modules": "lora-paths",
    "max-model-len": "context-length",
    "max-num-batched-tokens": "chunked-prefill-size",
    "max-num-seqs": "max-running-requests",
    "media-path": "allowed-local-media-path",
    "model-draft": "speculative-draft-model-path",
    "no-cache-prompt": "disable-radix-cache",
    "no-enable-prefix-caching": "disable-radix-cache",
    "parallel": "max-running-requests",
    "ubatch-size": "chunked-prefill-size",
}


def suggestion(typed: str, known: Iterable[str], likeness: float = 0.72) -> str:
    """A question with which to end a refusal, or nothing if no name is close."""
    from difflib import get_close_matches

    names = {_plain(name): name for name in known}
    word = _plain(typed[:100])
    if _OUR_NAMES.get(word) in names:
        word = _OUR_NAMES[word]
    begun = sorted((name for name in names if len(word) > 2 and name.startswith(word)), key=len)
    close = begun or get_close_matches(word, names, n=1, cutoff=likeness)
    return f"; did you mean {names[close[0]]!r}?" if close else ""


def _plain(name: str) -> str:
    return name.lower().replace("_", "-").lstrip("-")
