"""Rerankers such as Qwen3-Reranker, which are asked in a prompt whether a document answers a query.

The score is how likely the model is to say yes rather than no.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from tokenloom._checkpoints.folder import model_folder
from tokenloom._files import read_optional_json, read_text
from tokenloom._frontend.chat.template import Template, checkpoint_templates, override_templates
from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.errors import RequestError, StartupError

_T = TypeVar("_T")

_QWEN_NAME = "qwen3-reranker"
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    f"<Instruct>: {_QWEN_INSTRUCTION}\n<Query>: {{query}}\n<Document>: {{document}}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_PROBE = "tokenloom0document"

Writer = Callable[[str | None, str, str], str]
"""From an instruction, a query and a document to the prompt."""


@dataclass(frozen=True)
class Judge:
    write: Writer
    answers: list[int] | None  # the ids of yes and no; a GGUF file keeps just their logits, as two labels
    gives_logit: bool = False  # and not a probability
    instructions: dict[str, str] = field(default_factory=dict)  # by name
    default_instruction: str | None = None

    def instruction(self, given: str | None, name: str | None) -> str | None:
        if name is None:
            return given or self.default_instruction
        if given:
            raise RequestError("Give instruct or prompt_name, not both.", param="instruct")
        if name not in self.instructions:
            known = ", ".join(self.instructions) or "none"
            message = f"The model has no prompt named {name[:80]!r} (it has: {known})."
            raise RequestError(message, param="prompt_name")
        return self.instructions[name]

    def ending(self, instruction: str | None, query: str) -> str:
        """What follows the document, and must stay when it is cut."""
        _, found, ending = self.write(instruction, query, _PROBE).rpartition(_PROBE)
        if not found:
            raise RequestError("The model's template leaves out a message with the role of document.")
        return ending


class _Module(msgspec.Struct):
    type: str
    path: str


class _LogitScore(msgspec.Struct):
    true_token_id: int
    false_token_id: int


class _CrossEncoder(msgspec.Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Transformer(msgspec.Struct):
    processing_kwargs: dict[str, dict[str, Any]] = {}
    modality_config: dict[str, dict[str, Any]] = {}


_found: WeakKeyDictionary[Frontend, Judge | None] = WeakKeyDictionary()


def judge_of(frontend: Frontend) -> Judge | None:
    """None for any other kind of model. Its files are read at the first call."""
    if frontend not in _found:
        try:
            _found[frontend] = _find_judge(frontend)
        except (StartupError, msgspec.ValidationError, ValueError) as error:
            raise RequestError(f"This model cannot rerank: {str(error).rstrip('.')}.") from None
    return _found[frontend]


def _find_judge(frontend: Frontend) -> Judge | None:
    tokenizer, pooler, config = frontend.tokenizer, frontend.info.pooler, frontend.config
    folder = model_folder(config.model_path)
    templates = checkpoint_templates(tokenizer.folder, tokenizer.config)
    if pooler:
        is_judge = pooler.labels == ["yes", "no"] and "rerank" in templates
        return Judge(_filler(templates["rerank"]), None) if is_judge else None
    if (folder / "modules.json").exists():
        for module in msgspec.convert(json.loads(read_text(folder / "modules.json")), list[_Module]):
            if module.type.endswith(".LogitScore"):
                if config.chat_template is not None:
                    templates = override_templates(config.chat_template, templates)
                template = Template(templates.get("default", ""), tokenizer.named_tokens())
                return _from_modules(folder, Path(module.path).name, template)
    # The checkpoint as it was first published differs from Qwen3's own in nothing but its name.
    answers = [id for word in ("yes", "no") if (id := tokenizer.token_id(word)) is not None]
    if _QWEN_NAME in f"{config.model_path} {frontend.model_name}".lower() and len(answers) == 2:
        return Judge(_filler(_QWEN_PROMPT), answers)
    return None


def _filler(prompt: str) -> Writer:
    """For a prompt with {query} and {document} in it. Braces in the texts themselves stay as they are."""
    start, _, rest = prompt.partition("{query}")
    middle, found, ending = rest.partition("{document}")
    if not found:
        raise ValueError("its rerank template does not have {query} and then {document}")

    def write(instruction: str | None, query: str, document: str) -> str:
        if instruction and _QWEN_INSTRUCTION not in start:
            raise RequestError("The model's rerank template has no place for instruct.", param="instruct")
        opening = start.replace(_QWEN_INSTRUCTION, instruction or _QWEN_INSTRUCTION)
        return opening + query + middle + document + ending

    return write


def _from_modules(folder: Path, module: str, template: Template) -> Judge:
    """As sentence-transformers does it: the query and the document are messages with those roles."""
    score = _read(folder / module / "config.json", _LogitScore)
    model = _read(folder / "config_sentence_transformers.json", _CrossEncoder)
    transformer = _read(folder / "sentence_bert_config.json", _Transformer)
    activation = (model.activation_fn or "Sigmoid").rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise ValueError(f"its activation_fn {model.activation_fn!r} is not supported")
    takes_parts = transformer.modality_config.get("message", {}).get("format") == "structured"

    def write(instruction: str | None, query: str, document: str) -> str:
        texts = ({"system": instruction} if instruction else {}) | {"query": query, "document": document}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if takes_parts else text}
            for role, text in texts.items()
        ]
        return template.render(messages, transformer.processing_kwargs.get("chat_template", {}))

    answers, default = [score.true_token_id, score.false_token_id], model.default_prompt_name or ""
    return Judge(write, answers, activation == "Identity", model.prompts, model.prompts.get(default))


def _read(path: Path, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(read_optional_json(path), kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path.parent.name}/{path.name} is not supported: {error}") from None
