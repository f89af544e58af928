"""A model in a worker process, driven from Python through the same frontend as the server."""

import os
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from tokenloom._engine import arrays
from tokenloom._engine.arguments import ChatOptions, Conversations, Options, Prompts, convert
from tokenloom._engine.arrays import InputOptions, ScoreOptions, Text, Texts
from tokenloom._engine.completion import Call, Completion
from tokenloom._engine.runtime import Runtime
from tokenloom._engine.tensors import NamedTensors, raw_tensors
from tokenloom._frontend.control.operations import Control
from tokenloom._frontend.control.trainer.groups import DEFAULT_GROUP, DEFAULT_SECONDS
from tokenloom._frontend.control.trainer.messages import Join
from tokenloom._frontend.monitor import info
from tokenloom._hub import resolve_model
from tokenloom._protocol.control import PauseMode

if TYPE_CHECKING:
    from tokenloom._frontend.receipts.auditing import Verdict


class Engine:
    """Loads `model`, a hub id, folder or GGUF file. `settings` are `tokenloom serve`'s flags, in snake case.

    Any thread and any event loop may call an engine, and calls that overlap are batched together.
    Raises `StartupError`; the methods raise `RequestError`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        settings = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in dict(model_path=model, **settings).items()
        }
        self._runtime = Runtime(settings)
        weakref.finalize(self, self._runtime.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Fails the running requests and ends the worker. Safe to repeat."""
        self._runtime.close()

    def generate(self, prompts: Prompts, **options: Unpack[Options]) -> list[Completion]:
        """`n` replies for each prompt, in order. A prompt is text, token ids or a mapping."""
        return self._runtime.run(Call.for_prompts(self._runtime, prompts, options).results)

    async def agenerate(self, prompts: Prompts, **options: Unpack[Options]) -> list[Completion]:
        """`generate` for an event loop. Cancelling it aborts the replies."""
        return await self._runtime.run_async(Call.for_prompts(self._runtime, prompts, options).results)

    def stream(self, prompts: Prompts, **options: Unpack[Options]) -> Generator[Completion, None, None]:
        """The pieces of `generate`'s replies as they come. Closing the generator aborts the replies."""
        yield from self._runtime.iterate(Call.for_prompts(self._runtime, prompts, options).stream)

    async def astream(self, prompts: Prompts, **options: Unpack[Options]) -> AsyncGenerator[Completion, None]:
        """`stream` for an event loop."""
        call = Call.for_prompts(self._runtime, prompts, options)
        async with aclosing(self._runtime.iterate_async(call.stream)) as pieces:
            async for piece in pieces:
                yield piece

    def chat(self, messages: Conversations, **options: Unpack[ChatOptions]) -> list[Completion]:
        """`n` replies to a conversation, or to each of a list. Messages and tools have OpenAI's shapes."""
        return self._runtime.run(Call.for_chat(self._runtime, messages, options).results)

    async def achat(self, messages: Conversations, **options: Unpack[ChatOptions]) -> list[Completion]:
        """`chat` for an event loop."""
        return await self._runtime.run_async(Call.for_chat(self._runtime, messages, options).results)

    def stream_chat(
        self, messages: Conversations, **options: Unpack[ChatOptions]
    ) -> Generator[Completion, None, None]:
        """The pieces of `chat`'s replies as they come."""
        yield from self._runtime.iterate(Call.for_chat(self._runtime, messages, options).stream)

    async def astream_chat(
        self, messages: Conversations, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Completion, None]:
        """`stream_chat` for an event loop."""
        call = Call.for_chat(self._runtime, messages, options)
        async with aclosing(self._runtime.iterate_async(call.stream)) as pieces:
            async for piece in pieces:
                yield piece

    def audit(self, replies: Any, *, images: Iterable[Any] = ()) -> list["Verdict"]:
        """Checks replies against their receipts, and gives a verdict for each.

        `replies` are `Completion`s, the server's answers, lines of a batch's output or bare receipts.
        `images` are those of their prompts, as paths, data: URLs, bytes or Pillow images.
        """
        return self._runtime.run(self._audit(replies, images))

    async def aaudit(self, replies: Any, *, images: Iterable[Any] = ()) -> list["Verdict"]:
        return await self._runtime.run_async(self._audit(replies, images))

    def embed(
        self, texts: Texts, *, dimensions: int | None = None, **options: Unpack[InputOptions]
    ) -> "arrays.Array":
        """A row for each text, or each list of token ids."""
        return self._runtime.run(arrays.embed(self._runtime.frontend, texts, dimensions, options))

    async def aembed(
        self, texts: Texts, *, dimensions: int | None = None, **options: Unpack[InputOptions]
    ) -> "arrays.Array":
        return await self._runtime.run_async(arrays.embed(self._runtime.frontend, texts, dimensions, options))

    def classify(
        self, texts: Texts, *, logits: bool = False, **options: Unpack[InputOptions]
    ) -> "arrays.Array":
        """A row of class probabilities for each text; with `logits`, the raw scores, such as rewards."""
        return self._runtime.run(arrays.classify(self._runtime.frontend, texts, logits, options))

    async def aclassify(
        self, texts: Texts, *, logits: bool = False, **options: Unpack[InputOptions]
    ) -> "arrays.Array":
        return await self._runtime.run_async(arrays.classify(self._runtime.frontend, texts, logits, options))

    def rerank(self, query: str, documents: Sequence[str], **options: Unpack[InputOptions]) -> "arrays.Array":
        """A cross-encoder's score for each document, in the order given."""
        return self._runtime.run(arrays.rerank(self._runtime.frontend, query, documents, options))

    async def arerank(
        self, query: str, documents: Sequence[str], **options: Unpack[InputOptions]
    ) -> "arrays.Array":
        return await self._runtime.run_async(arrays.rerank(self._runtime.frontend, query, documents, options))

    def score(
        self, query: Text, items: Texts, label_token_ids: Sequence[int], **options: Unpack[ScoreOptions]
    ) -> "arrays.Array":
        """A row for each item: how likely each label is to be the token after the query and the item."""
        return self._runtime.run(arrays.score(self._runtime.frontend, query, items, label_token_ids, options))

    async def ascore(
        self, query: Text, items: Texts, label_token_ids: Sequence[int], **options: Unpack[ScoreOptions]
    ) -> "arrays.Array":
        work = arrays.score(self._runtime.frontend, query, items, label_token_ids, options)
        return await self._runtime.run_async(work)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._runtime.frontend.tokenizer.encode(convert(text, str), add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._runtime.frontend.tokenizer.decode(convert(token_ids, list[int]), skip_special_tokens)

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str]) -> None:
        """Loads a PEFT adapter from a folder or hub id, in place of any of that name."""
        path = os.fspath(lora_path) if isinstance(lora_path, os.PathLike) else lora_path
        name, path = convert(lora_name, str), convert(path, str)
        self._runtime.run(lambda: self._runtime.frontend.adapters.load(name, path))

    def unload_lora_adapter(self, lora_name: str) -> None:
        """The requests that have the adapter finish with it."""
        name = convert(lora_name, str)
        self._runtime.run(lambda: self._runtime.frontend.adapters.unload(name))

    def open_session(
        self, session_id: str | None = None, *, timeout: float | None = None, streaming: bool = False
    ) -> str:
        """Returns the id for `session_params`. If `streaming`, each request continues the latest."""
        frontend = self._runtime.frontend
        return self._runtime.call(
            lambda: frontend.open_session(session_id, timeout=timeout, streaming=streaming)
        )

    def close_session(self, session_id: str) -> None:
        self._runtime.call(lambda: self._runtime.frontend.close_session(session_id))

    def start_profile(self, output_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """Records the steps from now on. `options` are the fields of /start_profile."""
        folder = output_dir and os.fspath(output_dir)
        self._runtime.run(lambda: self._control.start_profile(output_dir=folder, **options))

    def stop_profile(self) -> list[str]:
        """Returns the paths of the profile's files, also if `num_steps` has ended it."""
        return self._runtime.run(self._control.stop_profile)

    def abort(self, rid: str | None = None, *, abort_all: bool = False) -> None:
        """The replies end with what they have, and `finish_reason` "abort". An unknown rid is ignored."""
        self._runtime.call(lambda: self._runtime.frontend.abort(rid, abort_all))

    def flush_cache(self, timeout: float = 0.0) -> None:
        """Empties the prefix cache. Refused if requests run for all of `timeout` seconds."""
        self._runtime.run(partial(self._control.flush_cache, timeout))

    def pause_generation(self, mode: PauseMode = "abort", *, timeout: float | None = None) -> None:
        """New requests wait. Those under way are aborted, waited for, retracted, or frozen in place."""
        self._runtime.run(partial(self._control.pause, mode, timeout))

    def continue_generation(self) -> None:
        self._runtime.run(self._control.continue_generation)

    def is_paused(self) -> bool:
        return self._control.paused is not None

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Gives "weights", "kv_cache" or both back to the system. Requests wait until all is resumed."""
        self._runtime.run(partial(self._control.release_memory, tags))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._runtime.run(partial(self._control.resume_memory, tags))

    def is_sleeping(self) -> bool:
        return bool(self._control.released)

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> None:
        """Serves another checkpoint of the same model. After a refusal the old weights go on serving."""
        locate = partial(resolve_model, os.fspath(model_path))
        self._runtime.run(
            partial(self._control.weights.from_disk, locate, weight_version, abort_all_requests)
        )

    def update_weights_from_tensor(
        self,
        named_tensors: NamedTensors,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> None:
        """Replaces some or all tensors with torch tensors or numpy arrays, such as a `state_dict()`."""
        update = self._control.weights.from_tensors
        self._runtime.run(partial(update, raw_tensors(named_tensors), weight_version, abort_all_requests))

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
        *,
        timeout: float = DEFAULT_SECONDS,
    ) -> None:
        """Joins a trainer's torch.distributed group with `dp_size * tp_size` ranks, once all have come."""
        place = convert([master_address, master_port, rank_offset, world_size], tuple[str, int, int, int])
        join = Join(*place, convert(group_name, str), convert(backend, str), convert(timeout, float))
        self._runtime.run(partial(self._control.trainers.join, join))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[object],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        *,
        load_format: str | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> None:
        """Takes the tensors that the group's rank 0 broadcasts meanwhile, in this order."""
        tensors = convert(names, list[str]), list(map(str, dtypes)), convert(shapes, list[list[int]])
        options = convert(group_name, str), load_format, weight_version, abort_all_requests
        arguments = tensors + options
        self._runtime.run(lambda: self._control.trainers.update(*arguments))

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> None:
        self._runtime.run(partial(self._control.trainers.destroy, convert(group_name, str)))

    def begin_weight_update(self) -> None:
        """Tensors are only collected until `end_weight_update`, which applies them all at once."""
        self._runtime.run(self._control.weights.begin)

    def end_weight_update(self) -> None:
        self._runtime.run(self._control.weights.end)

    def update_weight_version(self, new_version: str, *, abort_all_requests: bool = True) -> None:
        self._runtime.run(partial(self._control.weights.rename, new_version, abort_all_requests))

    def get_model_info(self) -> dict[str, Any]:
        return self._runtime.call(partial(info.model_info, self._runtime.frontend))

    def get_server_info(self) -> dict[str, Any]:
        return self._runtime.run(partial(info.server_info, self._runtime.frontend))

    def get_loads(self, include: Sequence[str] = ("all",)) -> list[dict[str, Any]]:
        """For each replica, the requests and tokens in hand."""
        return self._runtime.run(partial(info.replica_loads, self._runtime.frontend, include))

    def get_internal_state(self) -> list[dict[str, Any]]:
        """For each replica, the settings that `set_internal_state` takes, and its speed and memory."""
        return self._runtime.run(partial(info.internal_states, self._runtime.frontend))

    def set_internal_state(self, **settings: Any) -> None:
        """Changes the scheduler's settings while it runs: all that are given, or none."""
        self._runtime.run(partial(self._control.set_settings, settings))

    def _audit(self, replies: Any, images: Iterable[Any]) -> Callable[[], Awaitable[list["Verdict"]]]:
        from tokenloom._engine.audit import audit  # seldom needed, so no start waits for it

        return audit(self._runtime, replies, images)

    @property
    def _control(self) -> Control:
        return self._runtime.frontend.control
