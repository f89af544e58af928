"""Gives each reply its fingerprint and, on request, its receipt."""

import hashlib
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenloom._frontend.receipts.receipt import VERSION, ImageDigest, Settings, logprobs_digest
from tokenloom._frontend.receipts.receipt import image_digest as image_digest
from tokenloom._frontend.requests.validation import Plan
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta
from tokenloom._protocol.worker import LogprobOptions, Ready


class Receipts:
    def __init__(self, config: EngineConfig, info: Ready) -> None:
        self.latest_identity = info.weights_identity  # for a reply that ends before a worker has seen it
        self._arithmetic = (
            f"{info.numerics}\n{config.dtype}\n{config.quantization or 'none'}\n{config.kv_format}"
        )

    def fingerprint(self, weights_identity: str, adapter: str | None = None) -> str:
        """Receipts hold it, so its recipe never changes."""
        facts = f"tokenloom fingerprint 1\n{weights_identity}\n{self._arithmetic}\n{adapter or 'none'}"
        return "fp_" + hashlib.sha256(facts.encode()).hexdigest()

    def prepare(self, plan: Plan) -> None:
        """Has the worker compute what a receipt or an audit needs."""
        submit, audit = plan.submit, plan.request.audit
        if audit is not None:
            plan.submit = replace(
                submit,
                prompt=submit.prompt + audit.tokens,
                audit_start=len(submit.prompt),
                max_new_tokens=0,
                sampling=audit.sampling,
                logprobs=replace(audit.logprobs, prompt_start=len(submit.prompt) - 1),
            )
        elif plan.request.sampling.return_receipt:
            if submit.input_embeds is not None:
                message = "return_receipt needs a prompt of tokens, not input_embeds."
                raise RequestError(message, param="return_receipt")
            submit.logprobs = submit.logprobs or LogprobOptions()

    def recorder(self, plan: Plan, sample_index: int) -> "Recorder":
        """Call it for a plan's samples in order, since they share what may be large in a receipt."""
        if not plan.request.sampling.return_receipt:
            return Recorder(self, plan.submit.adapter)
        if sample_index == 0:
            self._latest_settings = _settings(plan)
        return _ReceiptRecorder(self, plan, sample_index, self._latest_settings)


class Recorder:
    """Completes the deltas of one reply."""

    def __init__(self, receipts: Receipts, adapter: str | None) -> None:
        self._receipts = receipts
        self._adapter = adapter
        self._identity: str | None = None
        self._fingerprint = ""

    def note(self, delta: Delta, weights_identity: str) -> None:
        """The fingerprint is that of the weights which picked the latest token."""
        if weights_identity != self._identity and (delta.tokens or self._identity is None):
            receipts = self._receipts
            self._identity = receipts.latest_identity = weights_identity or receipts.latest_identity
            self._fingerprint = receipts.fingerprint(self._identity, self._adapter)
        delta.fingerprint = self._fingerprint


class _ReceiptRecorder(Recorder):
    def __init__(self, receipts: Receipts, plan: Plan, sample_index: int, settings: dict[str, Any]) -> None:
        super().__init__(receipts, plan.submit.adapter)
        self._settings = settings
        self._plan = plan
        self._sample_index = sample_index
        self._tokens: list[int] = []
        self._logprobs: list[float | None] = []
        self._fingerprints: set[str] = set()

    def note(self, delta: Delta, weights_identity: str) -> None:
        super().note(delta, weights_identity)
        if delta.tokens:
            self._tokens += delta.tokens
            self._logprobs += [entry.logprob for entry in delta.logprobs or ()]
            self._fingerprints.add(self._fingerprint)
        if self._plan.request.logprobs is None:
            delta.logprobs = None
        if delta.finish is not None and delta.finish.status is None:
            delta.receipt = self._receipt(delta.finish.type)

    def _receipt(self, finish_reason: str) -> dict[str, Any]:
        """A `Receipt` as JSON."""
        request, submit = self._plan.request, self._plan.submit
        optional = {
            "earlier_fingerprints": sorted(self._fingerprints - {self._fingerprint}),
            "adapter": submit.adapter,
            "images": [_as_json(ImageDigest(*image)) for image in request.image_digests],
        }
        return {
            "version": VERSION,
            "fingerprint": self._fingerprint,
            **{name: value for name, value in optional.items() if value},
            "prompt_ids": submit.prompt,
            "settings": self._settings,
            "seed": self._plan.seed,
            "sample_index": self._sample_index,
            "token_ids": self._tokens,
            "finish_reason": finish_reason,
            "logprobs_sha256": logprobs_digest(self._logprobs),
        }


def _settings(plan: Plan) -> dict[str, Any]:
    request, submit = plan.request, plan.submit
    settings = Settings(
        sampling=_as_json(submit.sampling, "seed", "sample_index"),
        max_new_tokens=submit.max_new_tokens,
        stop_token_ids=submit.stop_token_ids,
        stop=plan.stop_strings,
        no_stop_trim=request.sampling.no_stop_trim,
        skip_special_tokens=request.sampling.skip_special_tokens,
        logprobs=_as_json(submit.logprobs, "prompt_start", "top", "token_ids"),
        reading=request.reading,
    )
    settings.sampling.get("thinking", {}).pop("spellings", None)  # many, and the tokenizer gives them again
    return _as_json(settings)


def _as_json(value: object, *without: str) -> dict[str, Any]:
    fields = msgspec.json.decode(msgspec.json.encode(value))
    return {name: each for name, each in fields.items() if name not in without}
