"""Asks a server the same things in different circumstances, and compares its answers."""

import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

from tokenloom._bench.client import Client, Prompt, Reply, run_together
from tokenloom._bench.prompts import made_up_prompt
from tokenloom._bench.summary import count_errors, error_lines, total
from tokenloom._protocol.errors import StartupError

_REFERENCE = "alone, cold"
_STAGGER_SECONDS = 0.02  # so that prompts are read beside replies that are already running
_SHOWN_CHARACTERS = 24


@dataclass(frozen=True)
class Answer:
    prompt: int
    circumstance: str
    reply: Reply


class Trial:
    """`fields` go with every request that is compared."""

    def __init__(self, client: Client, prompts: Sequence[Prompt], fields: dict[str, Any]) -> None:
        self.answers: list[Answer] = []
        self.background: list[Reply] = []
        self._client, self._prompts, self._fields = client, prompts, fields
        self._generator = random.Random(fields["seed"])
        self._salt = os.urandom(8).hex()
        brief = {**fields, "max_tokens": 1}
        if error := client.ask("Hi", brief).error:
            raise StartupError(f"The server at {client.url} failed a first request: {error}.")
        # OpenAI's API cannot turn a cache off. These can, and servers ignore or refuse what they lack.
        self._takes_salt = client.ask("Hi", brief | {"cache_salt": self._salt}).error is None
        self._takes_switch = client.ask("Hi", brief | {"cache_prompt": False}).error is None
        self._takes_logprobs = client.ask("Hi", brief, logprobs=True).error is None

    def run(self, crowd: int, rounds: int, on_progress: Callable[[float], None]) -> None:
        steps = len(self._prompts) * (3 + 2 * rounds)
        for index in range(len(self._prompts)):
            for circumstance in (_REFERENCE, "alone, cached", "alone, cold again"):
                on_progress(len(self.answers) / steps)
                self.answers.append(Answer(index, circumstance, self._ask(index, circumstance)))
        for circumstance in ("in a crowd, cached", "in a crowd, cold") * rounds:
            on_progress(len(self.answers) / steps)
            self._ask_in_a_crowd(circumstance, crowd)

    def _ask(self, index: int, circumstance: str) -> Reply:
        fields, cold = dict(self._fields), "cold" in circumstance
        if self._takes_salt:
            fresh = cold and circumstance != _REFERENCE  # the first answer leaves the cache that others use
            fields["cache_salt"] = os.urandom(8).hex() if fresh else f"{self._salt}-{index}"
        if self._takes_switch and cold:
            fields["cache_prompt"] = False
        return self._client.ask(self._prompts[index], fields, self._takes_logprobs)

    def _ask_in_a_crowd(self, circumstance: str, crowd: int) -> None:
        members: list[int | None] = [*range(len(self._prompts)), *[None] * crowd]
        self._generator.shuffle(members)
        calls = [
            self._background_request() if index is None else partial(self._ask, index, circumstance)
            for index in members
        ]
        times = [_STAGGER_SECONDS * place for place in range(len(calls))]
        for index, reply in zip(members, run_together(calls, len(calls), times), strict=True):
            if index is None:
                self.background.append(reply)
            else:
                self.answers.append(Answer(index, circumstance, reply))

    def _background_request(self) -> Callable[[], Reply]:
        most = self._fields["max_tokens"]
        fields = {"max_tokens": self._generator.randint((most + 1) // 2, most), "temperature": 1}
        return partial(
            self._client.ask, made_up_prompt(self._generator, self._generator.randint(10, 80)), fields
        )


def compare(answers: Sequence[Answer], background: Sequence[Reply] = ()) -> dict[str, Any]:
    """Each prompt's answers are held against the first that succeeded."""
    good = [answer for answer in answers if answer.reply.error is None]
    by_prompt: dict[int, list[Answer]] = {}
    for answer in good:
        by_prompt.setdefault(answer.prompt, []).append(answer)
    has_logprobs = any(answer.reply.logprobs for answer in good)
    circumstances = {}
    for name in dict.fromkeys(answer.circumstance for answer in answers):
        pairs = [(one.reply, by_prompt[one.prompt][0].reply) for one in good if one.circumstance == name]
        same_logprobs = sum(reply.logprobs == first.logprobs for reply, first in pairs)
        circumstances[name] = {
            "answers": len(pairs),
            "same_text": sum(reply.text == first.text for reply, first in pairs),
            "same_logprobs": same_logprobs if has_logprobs else None,
            "prompt_tokens": total([reply.prompt_tokens for reply, _ in pairs]),
            "cached_tokens": total([reply.cached_tokens for reply, _ in pairs]),
        }
    prompts = [_compare_prompt(group, has_logprobs) for _, group in sorted(by_prompt.items())]
    errors = count_errors([*(answer.reply for answer in answers), *background])
    differs = any(prompt["text_parts"] or prompt["logprobs_part"] for prompt in prompts)
    return {
        "verdict": "different" if differs else "incomplete" if errors else "same",
        "compared_logprobs": has_logprobs,
        "circumstances": circumstances,
        "prompts": prompts,
        "errors": errors,
    }


def _compare_prompt(answers: list[Answer], has_logprobs: bool) -> dict[str, Any]:
    first = answers[0].reply
    texts: list[dict[str, Any]] = []
    logprobs: list[dict[str, Any]] = []
    for answer in answers:
        reply, where = answer.reply, {"circumstance": answer.circumstance}
        if reply.text != first.text:
            at = _first_difference(first.text, reply.text)
            was, now = (text[at : at + _SHOWN_CHARACTERS] for text in (first.text, reply.text))
            before = first.text[max(at - _SHOWN_CHARACTERS, 0) : at]
            texts.append({**where, "at": at, "after": before, "first": was, "then": now})
        if reply.logprobs != first.logprobs:
            at = _first_difference(first.logprobs, reply.logprobs)
            one, other = (next(iter(each.logprobs[at:]), None) for each in (first, reply))
            logprobs.append({**where, "at": at, "first": one, "then": other})
    return {
        "prompt": answers[0].prompt + 1,
        "answers": len(answers),
        "distinct_texts": len({answer.reply.text for answer in answers}),
        "distinct_logprobs": len({tuple(one.reply.logprobs) for one in answers}) if has_logprobs else None,
        "text_parts": min(texts, key=lambda parting: parting["at"], default=None),
        "logprobs_part": min(logprobs, key=lambda parting: parting["at"], default=None),
    }


def _first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    return next(at for at, (left, right) in enumerate(zip_longest(one, other)) if left != right)


def as_report(result: dict[str, Any]) -> str:
    lines = [f"{'Asked':20}{'Answers':>8}{'Same text':>11}{'Same logprobs':>15}{'Prompt cached':>15}"]
    for name, row in result["circumstances"].items():
        known = row["prompt_tokens"] and row["cached_tokens"] is not None
        cached = f"{row['cached_tokens'] / row['prompt_tokens']:.0%}" if known else "not told"
        text, logprobs = (
            "-" if name == _REFERENCE or row[key] is None else row[key]
            for key in ("same_text", "same_logprobs")
        )
        lines.append(f"{name:20}{row['answers']:>8}{text:>11}{logprobs:>15}{cached:>15}")
    lines.append("")
    for prompt in result["prompts"]:
        counts = f"{prompt['answers']} answers; distinct texts: {prompt['distinct_texts']}"
        if result["compared_logprobs"]:
            counts += f"; distinct logprobs: {prompt['distinct_logprobs']}"
        lines.append(f"Prompt {prompt['prompt']}: {counts}")
        if part := prompt["logprobs_part"]:
            first, then = (
                f"{one[0]!r} {one[1]}" if one else "the end" for one in (part["first"], part["then"])
            )
            lines.append(f"  logprobs part at token {part['at']} ({part['circumstance']}): {first} / {then}")
        if part := prompt["text_parts"]:
            lines.append(f"  texts part at character {part['at']} ({part['circumstance']}):")
            lines += [f"    {part['after'] + part[side]!r}" for side in ("first", "then")]
    lines += error_lines(result["errors"])
    scope = "text and logprobs" if result["compared_logprobs"] else "text; the server gave no logprobs"
    verdicts = {
        "same": f"Same: each prompt had one answer ({scope}).",
        "different": "Different: the same request had more than one answer.",
        "incomplete": "Incomplete: the answers that came agree, but some requests failed.",
    }
    return "\n".join([*lines, "", verdicts[result["verdict"]]])
