"""The test model with other families' markers and templates, written in their manner."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from tests.support import copy_model
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.chat import Chat, Conversation
from tokenloom._protocol.config import EngineConfig

HERMES_TEMPLATE = """\
{% if tools %}
<|im_start|>system
Call these inside <tool_call> tags:
  {% for tool in tools %}
{{ tool | tojson }}
  {% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
  {% if message.role == 'system' and not message.content %}{% continue %}{% endif %}
<|im_start|>{{ message.role }}
  {% generation %}
    {% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}
  {%- endgeneration %}
  {% for call in message.tool_calls or [] %}
<tool_call>{{ call.function | tojson(indent=1) }}</tool_call>
  {% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
  {% if enable_thinking %}
<think>
  {% endif %}
{% endif %}
"""

LLAMA_TEMPLATE = """\
{{ bos_token }}{% if tools is not none %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
[{{ 'ipython' if message.role == 'tool' else message.role }}]
{% if 'tool_calls' in message %}{{ message.tool_calls[0].function | tojson }}
{%- else %}{{ message.content | trim }}{% endif %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""

MISTRAL_TEMPLATE = """\
{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for message in messages %}
{% if message.tool_calls is defined %}[TOOL_CALLS]
{{- message.tool_calls | map(attribute='function') | list | tojson }}
{% elif message.role == 'user' %}[INST]{{ message.content }}[/INST]
{% elif message.role == 'system' %}{{ raise_exception('No system messages, please') }}
{% else %}{{ message.content }}{{ eos_token }}{% endif %}
{% endfor %}
"""

PARTS_TEMPLATE = """\
{% for message in messages %}{{ message.role }}:
{% for part in message.content %}{% if part.type == 'text' %}({{ part.text }}){% endif %}{% endfor %}
{% endfor %}
"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells <the> weather in Łódź & elsewhere",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 8}, "unit": {"enum": ["C", "F"]}},
            "required": ["city"],
        },
    },
}
NOW = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}

_SPARE_TOKENS = ["<repo_name>", "<reponame>", "<file_sep>", "<filename>", "<gh_stars>"]


def make_checkpoint(
    source: Path,
    folder: Path,
    template: object,
    *,
    markers: tuple[str, ...] = (),
    special: bool = True,
    adds_bos: bool = False,
) -> Path:
    """`markers` take the place of special tokens that the test model has no use for."""
    tokenizer_text = (source / "tokenizer.json").read_text("utf-8")
    for spare, marker in zip(_SPARE_TOKENS, markers, strict=False):
        tokenizer_text = tokenizer_text.replace(json.dumps(spare), json.dumps(marker))
    tokenizer = json.loads(tokenizer_text)
    for token in tokenizer["added_tokens"]:
        if token["content"] in markers:
            token["special"] = special
    if adds_bos:
        bos, text = {"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"bos": {"id": "bos", "ids": [1], "tokens": ["<|im_start|>"]}},
        }
    config = json.loads((source / "tokenizer_config.json").read_text("utf-8"))
    del config["added_tokens_decoder"]
    config |= {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": config}
    return copy_model(source, folder, {name: json.dumps(value).encode() for name, value in files.items()})


def open_chat(folder: Path, image_tiling: object = None, model_type: str = "", **settings: Any) -> Chat:
    frontend: Any = SimpleNamespace(
        config=EngineConfig(model_path=str(folder), **settings),
        info=SimpleNamespace(
            context_length=512,
            image_tiling=image_tiling,
            image_refusal="",
            vocab_size=49152,
            model_type=model_type,
        ),
        tokenizer=Tokenizer(folder),
        require_generation=lambda: None,
    )
    return Chat(frontend)


def conversation(*messages: dict[str, Any], **options: Any) -> Conversation:
    return msgspec.convert({"messages": messages or [user("Hi")], **options}, Conversation)


def user(content: object) -> dict[str, Any]:
    return {"role": "user", "content": content}
