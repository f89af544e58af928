"""The kinds of model that can be served. They are named here so that a download need not come first."""

from typing import Any, NamedTuple

from tokenloom._protocol.errors import StartupError


class Family(NamedTuple):
    architecture: str  # of the checkpoints that generate
    module: str  # in `_models`
    class_name: str


DECODERS = {
    "llama": Family("LlamaForCausalLM", "llama", "Llama"),
    "mistral": Family("MistralForCausalLM", "mistral", "Mistral"),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2", "Qwen2"),
    "qwen3": Family("Qwen3ForCausalLM", "qwen3", "Qwen3"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "qwen3_moe", "Qwen3Moe"),
    "gemma3_text": Family("Gemma3ForCausalLM", "gemma3", "Gemma3"),
    "gemma3": Family("Gemma3ForConditionalGeneration", "gemma3", "Gemma3WithoutVision"),
    "phi3": Family("Phi3ForCausalLM", "phi3", "Phi3"),
    "gpt2": Family("GPT2LMHeadModel", "gpt2", "Gpt2"),
    "idefics3": Family("Idefics3ForConditionalGeneration", "idefics3", "Idefics3"),
}
"""By `model_type`, which a family's embedding and reward models share with it."""

ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert")


def check_servable(settings: dict[str, Any]) -> None:
    """Refuses a `config.json` of an unknown family, or of weights that cannot be read."""
    kind, known = settings.get("model_type"), (*DECODERS, *ENCODERS)
    if kind not in known:
        names = settings.get("architectures")
        name = f"architecture {names[0]!r} of " if names and isinstance(names, list) else ""
        raise StartupError(
            f"The {name}model_type {kind!r} is not supported; tokenloom runs {', '.join(known)}."
        )
    if settings.get("quantization_config"):
        raise StartupError(
            "A checkpoint with a quantization_config is not supported; load the original with --quantization."
        )
