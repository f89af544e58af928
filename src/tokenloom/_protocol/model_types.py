"""The kinds of model that can be served. They are named here so that a download need not come first."""

from typing import Any, NamedTuple

from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.quantization_config import quantization_config, read_scheme


class Family(NamedTuple):
    architecture: str | None  # of the checkpoints that generate; an encoder has none
    describer: str  # FILE:FUNCTION in `_models/families`


FAMILIES = {
    "llama": Family("LlamaForCausalLM", "llama:describe"),
    "mistral": Family("MistralForCausalLM", "mistral:describe"),
    "ministral3": Family("Ministral3ForCausalLM", "mistral:describe_ministral3"),
    "mistral3": Family("Mistral3ForConditionalGeneration", "mistral:describe_text_side"),
    "qwen2": Family("Qwen2ForCausalLM", "qwen:describe_qwen2"),
    "qwen3": Family("Qwen3ForCausalLM", "qwen:describe_qwen3"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "qwen:describe_qwen3_moe"),
    "qwen3_vl": Family("Qwen3VLForConditionalGeneration", "qwen3_vl:describe"),
    "qwen3_vl_moe": Family("Qwen3VLMoeForConditionalGeneration", "qwen3_vl:describe_moe"),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", "qwen3_5:describe"),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", "qwen3_5:describe"),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", "qwen3_5:describe_moe"),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", "qwen3_5:describe_moe"),
    "qwen4_text": Family("Qwen4ForCausalLM", "qwen4:describe"),
    "qwen4": Family("Qwen4ForConditionalGeneration", "qwen4:describe"),
    "qwen4_moe_text": Family("Qwen4MoeForCausalLM", "qwen4:describe_moe"),
    "qwen4_moe": Family("Qwen4MoeForConditionalGeneration", "qwen4:describe_moe"),
    "qwen4_exp_text": Family("Qwen4ExpForCausalLM", "qwen4:describe_moe"),
    "qwen4_exp": Family("Qwen4ExpForConditionalGeneration", "qwen4:describe_moe"),
    "gemma3_text": Family("Gemma3ForCausalLM", "gemma3:describe"),
    "gemma3": Family("Gemma3ForConditionalGeneration", "gemma3:describe"),
    "gemma4_text": Family("Gemma4ForCausalLM", "gemma4:describe"),
    "gemma4": Family("Gemma4ForConditionalGeneration", "gemma4:describe"),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", "gemma4:describe_unified"),
    "gemma4_unified": Family("Gemma4UnifiedForConditionalGeneration", "gemma4:describe_unified"),
    "lfm2": Family("Lfm2ForCausalLM", "lfm:describe_lfm2"),
    "lfm2_vl": Family("Lfm2VlForConditionalGeneration", "lfm:describe_lfm2"),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", "lfm:describe_lfm2_moe"),
    "lfm3": Family("Lfm3ForCausalLM", "lfm:describe_lfm3"),
    "lfm3_vl": Family("Lfm3VlForConditionalGeneration", "lfm:describe_lfm3"),
    "gpt_oss": Family("GptOssForCausalLM", "gpt_oss:describe"),
    "granite": Family("GraniteForCausalLM", "granite:describe"),
    "granitemoe": Family("GraniteMoeForCausalLM", "granite:describe_moe"),
    "granitemoeshared": Family("GraniteMoeSharedForCausalLM", "granite:describe_moe"),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", "granite:describe_hybrid"),
    "phi3": Family("Phi3ForCausalLM", "phi3:describe"),
    "smollm3": Family("SmolLM3ForCausalLM", "smollm3:describe"),
    "olmo2": Family("Olmo2ForCausalLM", "olmo2:describe"),
    "gpt2": Family("GPT2LMHeadModel", "gpt2:describe"),
    "idefics3": Family("Idefics3ForConditionalGeneration", "idefics3:describe"),
    "bert": Family(None, "bert:describe_bert"),
    "roberta": Family(None, "bert:describe_roberta"),
    "xlm-roberta": Family(None, "bert:describe_roberta"),
    "distilbert": Family(None, "bert:describe_distilbert"),
    "mpnet": Family(None, "mpnet:describe"),
    "modernbert": Family(None, "modernbert:describe"),
    "nomic_bert": Family(None, "nomic_bert:describe"),
    "embedding_gemma2_text": Family(None, "gemma4:describe_embedder"),
    "embedding_gemma2": Family(None, "gemma4:describe_embedder"),
}
"""By `model_type`, which a family's embedding and reward models share with it."""

CLASSIFIER = "ForSequenceClassification"


def check_servable(settings: dict[str, Any]) -> None:
    """Refuses a `config.json` of an unknown family, or of weights that cannot be read."""
    kind, known = settings.get("model_type"), tuple(FAMILIES)
    if kind not in known:
        names = settings.get("architectures")
        name = f"architecture {names[0]!r} of " if names and isinstance(names, list) else ""
        raise StartupError(
            f"The {name}model_type {kind!r} is not supported; tokenloom runs {', '.join(known)}."
        )
    if config := quantization_config(settings):
        read_scheme(config)
