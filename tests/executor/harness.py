"""Drives a scheduler and an executor in this process."""

import threading
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tokenloom._backends.runner import Runner
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.executor import Executor
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import DraftCounts, Finish, Output, Sampling, Submit, TokenLogprob
from tokenloom._scheduler.scheduler import Scheduler
from tokenloom._scheduler.settings import Settings
from tokenloom._worker.stepping.stepper import Stepper


@dataclass
class Reply:
    """Replies are equal when their bits are, however they were scheduled."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] | None = None
    hidden_states: bytes = b""
    finish: Finish | None = None
    id: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    retractions: int = field(default=0, compare=False)
    drafts: DraftCounts | None = field(default=None, compare=False)

    def add(self, output: Output) -> None:
        assert self.finish is None
        self.tokens += output.tokens
        self.logprobs += output.logprobs or []
        if output.prompt_logprobs is not None:
            assert self.prompt_logprobs is None
            self.prompt_logprobs = output.prompt_logprobs
        self.hidden_states += output.hidden_states or b""
        self.cached_tokens += output.cached_tokens or 0
        self.finish, self.retractions = output.finish, output.retractions
        self.drafts = output.drafts


class Harness:
    def __init__(
        self,
        runner: Runner,
        vocab_size: int,
        page_count: int,
        compiler: GrammarCompiler | None = None,
        processors: dict[str, Any] | None = None,
        speculator: Speculator | None = None,
        stepper: type[Stepper] = Stepper,
        groups: CacheGroups | None = None,
        **config: Any,
    ) -> None:
        settings = Settings.from_config(EngineConfig(model_path="", **config))
        self._scheduler = Scheduler(settings, page_count, groups)
        self._compiled = threading.Semaphore(0)
        self.stepper = stepper(
            self._scheduler,
            Executor(runner, vocab_size, processors or {}, speculator),
            compiler or GrammarCompiler("", vocab_size, []),
            self._compiled.release,
        )
        self._ids = count()
        self._open: dict[int, Reply] = {}

    def submit(self, prompt: list[int], max_new_tokens: int, **options: Any) -> Reply:
        """`options` are fields of `Sampling` or of `Submit`. Sampling is greedy unless they say otherwise."""
        sampling = {"seed": 0, "temperature": 0.0}
        sampling |= {name: options.pop(name) for name in Sampling.__struct_fields__ if name in options}
        reply = Reply(id=next(self._ids))
        self._open[reply.id] = reply
        self.stepper.submit(
            Submit(
                id=reply.id,
                prompt=prompt,
                max_new_tokens=max_new_tokens,
                sampling=Sampling(**sampling),
                **options,
            )
        )
        return reply

    def step(self) -> None:
        outputs = self.stepper.settle()
        if self.stepper.has_work:
            outputs += self.stepper.step()
        elif not outputs:
            assert self._compiled.acquire(timeout=120), "requests are open and nothing is working on them"
        for output in outputs:
            self._open[output.id].add(output)
            if output.finish:
                del self._open[output.id]

    def drain(self) -> None:
        while self._open:
            self.step()
        self._scheduler.audit()

    def run(self, prompt: list[int], max_new_tokens: int, **options: Any) -> Reply:
        reply = self.submit(prompt, max_new_tokens, **options)
        self.drain()
        return reply
