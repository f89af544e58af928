"""`python -m tokenloom._worker.survey` sizes models for a serving process, which does not import their code.

It reads a JSON list of `SurveyQuery`. It writes the free memory on a line, and then a line for each answer.
"""

import sys
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from tokenloom._backends.cpu.sizing import open_for_sizing
from tokenloom._backends.registry import available_bytes
from tokenloom._executor.drafting.factory import draft_config
from tokenloom._models.footprint import footprint_of
from tokenloom._models.loader import open_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.footprint import Footprint, SurveyAnswer, SurveyQuery
from tokenloom._protocol.settings import FLAGS

_FOR_GENERATION = ("chat and sampling", "speculative decoding", "second cache tier")  # sections of flags


def answer(query: SurveyQuery) -> SurveyAnswer:
    """A setting that all models share reaches only those that it suits, and a shared context is a ceiling."""
    config = query.config
    for_generation = [name for name in query.shared if FLAGS[name].section in _FOR_GENERATION]
    for_some = [name for name in ("context_length", "image_max_tokens") if name in query.shared]
    plain = _without(config, [*for_generation, *for_some])
    footprint = _measure(plain)
    unsuited = [] if footprint.task == "generate" else for_generation
    if "context_length" in for_some and (config.context_length or 0) >= footprint.context_length:
        unsuited.append("context_length")
    if "image_max_tokens" in for_some and not footprint.takes_images:
        unsuited.append("image_max_tokens")
    config = _without(config, unsuited)
    return SurveyAnswer(config, footprint if config == plain else _measure(config))


def _without(config: EngineConfig, names: Iterable[str]) -> EngineConfig:
    return replace(config, **{name: FLAGS[name].default for name in names})


def _measure(config: EngineConfig) -> Footprint:
    draft = None
    if drafter_needs(config).loads_after_target and config.speculative_draft_model_path:
        draft = open_model(draft_config(config), opener=open_for_sizing, is_draft=True)
    return footprint_of(config, open_model(config, opener=open_for_sizing), draft)


def main() -> None:
    queries = msgspec.json.decode(sys.stdin.buffer.read(), type=list[SurveyQuery])
    print(available_bytes(EngineConfig(model_path="")), flush=True)
    for query in queries:
        try:
            found = answer(query)
        except StartupError as error:
            found = SurveyAnswer(query.config, problem=str(error))
        except Exception as error:  # one model's files must not cost the others their answers
            found = SurveyAnswer(
                query.config, problem=f"Reading it failed with {type(error).__name__}: {error}."
            )
        sys.stdout.buffer.write(msgspec.json.encode(found) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
