"""What the frontend and a worker send each other: token ids and numbers, as msgpack over ZMQ."""

import struct
from typing import Any, Literal

import msgspec

from tokenloom._protocol.images import ImageFormat, Tiles
from tokenloom._protocol.pairing import Fetched, Pairing
from tokenloom._protocol.pooling import PoolerInfo, Pooling
from tokenloom._protocol.sampling import SamplerOptions, ThinkingBudget


class _Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


class Grammar(msgspec.Struct, frozen=True):
    kind: Literal["json_schema", "regex", "ebnf", "lark"]
    text: str


class Sampling(SamplerOptions, kw_only=True):
    """How one sequence picks its tokens. The frontend has validated it and filled in every default."""

    seed: int  # in [0, 2**64)
    sample_index: int = 0
    min_new_tokens: int = 0
    grammar: Grammar | None = None
    logit_processor: str | None = None
    thinking: ThinkingBudget | None = None


class LogprobOptions(msgspec.Struct, omit_defaults=True):
    prompt_start: int | None = None  # first prompt position to report; None reports none
    top: int = 0
    token_ids: list[int] = []
    tempered: bool = False  # a sampled token's logits are first divided by the temperature
    kept_tokens: bool = False  # asks for `TokenLogprob.kept`


class Repeat(msgspec.Struct, array_like=True):
    """Fields of a `Submit` or its sampling that are left empty, since the `Submit` before it had them."""

    of: int
    fields: list[str]


class Submit(_Message, kw_only=True):
    """Start one sequence. The worker answers with `Output`s, of which exactly one has `finish`."""

    id: int
    prompt: list[int]  # with `input_embeds`, one zero for each vector
    max_new_tokens: int  # already clamped, so prompt and reply fit `Ready.max_sequence_tokens`
    sampling: Sampling
    stop_token_ids: list[int] = []  # includes the model's end tokens unless the caller ignores them
    logprobs: LogprobOptions | None = None
    hidden_states: Literal["all", "last"] | None = None
    input_embeds: bytes | None = None  # little-endian float32, prompt length by hidden size
    pooling: Pooling | None = None  # if, and only if, the model has a `Ready.pooler`
    tiles: Tiles | None = None  # of the prompt's images
    cache_salt: str | None = None
    adapter: str | None = None  # the digest of a loaded adapter
    priority: int = 0  # higher runs first
    pairing: Pairing | None = None  # if this is one half of a split request
    reply: list[int] | None = None  # of a sequence that another worker had: the tokens that it delivered
    replica: int | None = None  # the one that the caller asks for
    session: str | None = None  # its sequences stay on one replica
    caller: str = ""  # the name of its key; steps are shared fairly between keys
    call: int = 0  # and then between a key's calls
    prediction: list[int] | None = None  # tokens that the reply is likely to repeat
    audit_start: int | None = None  # the rest of the prompt is a reply, which is picked again
    repeat: Repeat | None = None  # only on the wire: see `repeats.py`


class Abort(_Message):
    """End these sequences. Unknown and finished ids are ignored."""

    ids: list[int]


class Call(_Message):
    """Answered by one `CallResult`."""

    call_id: int
    command: Any  # a `control.Command`. It arrives as a dict: only the worker's features know its type


ToWorker = Submit | Abort | Call


class Finish(msgspec.Struct, omit_defaults=True):
    type: Literal["stop", "length", "abort"]
    matched: int | str | None = None  # the stop token or string
    message: str | None = None  # why it was aborted
    status: int | None = None  # set when the abort is an error rather than the caller's wish


ABORTED = Finish("abort", message="The request was aborted.")


class KeptTokens(msgspec.Struct, array_like=True):
    """What top-k, top-p and min-p left to be drawn from, the likeliest first."""

    ids: bytes  # little-endian int32
    logprobs: bytes  # little-endian float32: after temperature, and normalised over these tokens


_PAIR = struct.Struct("<fi")  # a fifteenth of the memory of a tuple, and nothing to decode


class TokenLogprob(msgspec.Struct, array_like=True, gc=False):
    """Log-softmax of the model's raw logits: before temperature, penalties, bias and grammar."""

    token: int
    logprob: float | None  # None for the first prompt position reported
    packed_top: bytes = b""
    packed_chosen: bytes = b""  # for `LogprobOptions.token_ids`
    kept: KeptTokens | None = None

    @classmethod
    def packed(cls, tokens: list[int], values: list[float], top_count: int) -> "TokenLogprob":
        """The lists hold the token itself, then the top ones, then the chosen ones. Values are float32."""
        pairs = b"".join(map(_PAIR.pack, values[1:], tokens[1:]))
        return cls(tokens[0], values[0], pairs[: _PAIR.size * top_count], pairs[_PAIR.size * top_count :])

    @property
    def top(self) -> list[tuple[float, int]]:
        return list(_PAIR.iter_unpack(self.packed_top))

    @property
    def chosen(self) -> list[tuple[float, int]]:
        return list(_PAIR.iter_unpack(self.packed_chosen))


class Timings(msgspec.Struct):
    """Seconds spent waiting for the first step, until the first token, and after it."""

    queued: float
    prefill: float
    decode: float


class DraftCounts(msgspec.Struct, frozen=True):
    """What speculation did for one reply or many. Every step after a reply's first token is counted."""

    drafted: int
    histogram: list[int]  # entry n is the number of steps that accepted n drafted tokens

    @property
    def steps(self) -> int:
        return sum(self.histogram)

    @property
    def accepted(self) -> int:
        return sum(length * count for length, count in enumerate(self.histogram))

    @property
    def accept_rate(self) -> float:
        return self.accepted / max(self.drafted, 1)

    @property
    def accept_length(self) -> float:
        """The mean number of tokens that a step produced."""
        return 1 + self.accepted / max(self.steps, 1)


class Output(msgspec.Struct, omit_defaults=True):
    """What one sequence gained since its last `Output`."""

    id: int
    tokens: list[int] = []  # a stop token is included
    logprobs: list[TokenLogprob] | None = None  # one for each of `tokens`
    prompt_logprobs: list[TokenLogprob] | None = None  # whole, in the first output
    hidden_states: bytes | None = None  # float32 rows: the prompt's first, then one a step
    embedding: bytes | None = None  # little-endian float32, with `finish`: what `Submit.pooling` asked for
    cached_tokens: int | None = None  # in the first output
    fetched: Fetched | None = None  # with `cached_tokens`, if pages came from outside
    finish: Finish | None = None
    timings: Timings | None = None  # with `finish`
    retractions: int = 0  # with `finish`
    drafts: DraftCounts | None = None  # with `finish`, if speculation is on and a second token was picked
    predicted: list[int] | None = None  # which of `tokens`, by index, came from the prediction


class StepOutputs(_Message):
    outputs: list[Output]
    weight_version: str = "default"
    dp_rank: int | None = None  # filled in on arrival, if there are several
    weights_identity: str = ""


class Loading(_Message):
    """Progress of reading the weights."""

    done_bytes: int
    total_bytes: int


class Ready(_Message, kw_only=True):
    model_type: str
    architectures: list[str]
    vocab_size: int
    hidden_size: int
    context_length: int
    max_total_tokens: int  # the KV pool's size
    max_sequence_tokens: int  # the most that one prompt and its reply may hold: context or pool
    threads: int
    isa: str
    numerics: str
    device: str = "cpu"
    weights_identity: str = ""  # a hash of the weights' content and the config
    file_stamps: list[str] = []  # name the files as they lie on disk, as a batch of format 1 does
    logit_processors: list[str] = []
    takes_embeds: bool = True
    pooler: PoolerInfo | None = None  # if the model gives vectors instead of text
    image_tiling: ImageFormat | None = None  # if the model takes images
    image_refusal: str = ""  # why it takes none, if its family does
    bootstrap_port: int | None = None  # where a prefill worker listens


class Failed(_Message):
    """The worker cannot start or go on, and is about to exit."""

    message: str


class CallResult(_Message):
    call_id: int
    answers: list[Any] = []  # one for each replica
    error: str | None = None  # why the command was refused
    status: int = 400  # with `error`


class ReplicaStates(_Message):
    """From the cluster itself, when a worker is lost or back."""

    outages: list[str | None]  # for each replica, why it does not serve
    lost: str | None = None  # why a worker has just ended


FromWorker = StepOutputs | Loading | Ready | Failed | CallResult | ReplicaStates
