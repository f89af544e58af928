"""The requests of soak.py, and clients that bring every kind of reply into one shape."""

import asyncio
import base64
import io
import json
import random
from dataclasses import dataclass, field

import grpc
import httpx
from PIL import Image
from smg_grpc_proto.generated import sglang_scheduler_pb2 as messages
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as stubs

WORDS = "the owl 🦉 saw one two three red blue stones by a river and żaba said 1, 2, 3,".split()  # noqa: SIM905
OPENINGS = ["", "Once upon a time, " * 3, "Repeat after me: one two three, " * 4]  # for the prefix cache
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "name": {"type": "string", "maxLength": 8}},
    "required": ["ok", "name"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1, 2]}}}}}


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


@dataclass
class Choice:
    text: str = ""
    bits: list = field(default_factory=list)  # logprobs, with their tokens and alternatives
    finish: str | None = None
    calls: str = ""


Reply = dict[int, Choice]


@dataclass
class Case:
    kind: str
    body: dict
    expected: Reply = field(default_factory=dict)


def make_cases(rng: random.Random, count: int, adapters: list[str], takes_images: bool) -> list[Case]:
    kinds = ["native", "chat", "native", "completion", "session", "grpc", "tool"] + ["image"] * takes_images
    return [_make_case(rng, kinds[index % len(kinds)], adapters) for index in range(count)]


def _make_case(rng: random.Random, kind: str, adapters: list[str]) -> Case:
    text = rng.choice(OPENINGS) + " ".join(rng.choices(WORDS, k=rng.randint(1, 6))) * rng.choice([1, 3])
    length, seed = rng.choice([1, 8, 24, 48]), rng.randrange(1000)
    sampling = {"temperature": rng.choice([0, 0, 0.8]), "n": rng.choice([1, 1, 1, 3])}
    sampling |= rng.choice([{}, {"top_p": 0.9}, {"top_k": 20}, {"frequency_penalty": 0.5}])
    if kind == "grpc":
        sampling |= {"max_new_tokens": length, "temperature": 0}
        return Case(kind, {"input_ids": [3 + byte for byte in text.encode()], "sampling_params": sampling})
    if kind != "tool":
        grammars = [{"regex": "[a-z ]{3,40}[.]"}, {"regex": f"{seed} (yes|no)"}]
        if kind in ("native", "session"):
            grammars.append({"json_schema": json.dumps(SCHEMA)})
        sampling |= rng.choice([{}, {}, {"stop": ["e ", "a"]}, {"ignore_eos": True}, rng.choice(grammars)])
    adapter = {"lora_path": rng.choice([None, None, *adapters])}
    if kind in ("native", "session"):
        sampling |= {"max_new_tokens": length, "sampling_seed": seed} | (
            {"n": 1} if kind == "session" else {}
        )
        scores = {"return_logprob": True, "top_logprobs_num": rng.choice([0, 20])}
        scores["logprob_start_len"] = rng.choice([-1, -1, 0])
        return Case(kind, {"text": text, "sampling_params": sampling, **scores, **adapter})
    body = {"max_tokens": length, "seed": seed, **sampling, **adapter}
    if kind == "completion":
        return Case(kind, {"prompt": text, "logprobs": 2, **body})
    content: object = text
    if kind == "tool":
        content, body = text[-20:], body | {"tools": [TOOL], "tool_choice": "required", "max_tokens": 64}
    if kind == "image":
        content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": _picture(rng)}]
    return Case(kind, {"messages": [{"role": "user", "content": content}], "logprobs": True, **body})


def _picture(rng: random.Random) -> dict:
    file = io.BytesIO()
    Image.new("RGB", (40, 30), rng.choice(["red", "blue", "green"])).save(file, "PNG")
    return {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", "detail": "low"}


class Client:
    def __init__(self, url: str, grpc_address: str) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
        self.http = httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False)
        self._channel = grpc.aio.insecure_channel(grpc_address, [("grpc.enable_http_proxy", 0)])

    async def aclose(self) -> None:
        await self.http.aclose()
        await self._channel.close()

    async def post(self, path: str, **body: object) -> httpx.Response:
        response = await self.http.post(path, json=body)
        if response.is_error:
            raise Refused(response.status_code, response.json()["error"]["message"])
        return response

    async def run(self, case: Case, stream: bool = False, delay: float = 0) -> Reply:
        """A slow reader waits `delay` seconds before each event."""
        if case.kind == "grpc":
            return await self._grpc(case.body, stream, delay)
        if case.kind == "session":
            return await self._session(case.body, stream, delay)
        if case.kind == "native":
            return await self._native(case.body, stream, delay)
        return await self._openai(case.body, stream, delay)

    async def _events(self, path: str, body: dict, stream: bool, delay: float) -> list:
        if not stream:
            answer = (await self.post(path, **body)).json()
            return answer if isinstance(answer, list) else [answer]
        events = []
        async with self.http.stream("POST", path, json={**body, "stream": True}) as response:
            async for line in response.aiter_lines():
                if "{" in line:
                    events.append(json.loads(line.removeprefix("data: ")))
                    if error := events[-1].get("error"):
                        raise Refused(error["code"], error["message"])
                    await asyncio.sleep(delay)
        return events

    async def _native(self, body: dict, stream: bool, delay: float) -> Reply:
        reply = {}
        for place, event in enumerate(await self._events("/generate", body, stream, delay)):
            meta = event["meta_info"]
            if meta["finish_reason"]:
                tops = meta.get("output_top_logprobs") or [None] * len(event["output_ids"])
                bits = list(zip(meta.get("output_token_logprobs") or [], tops, strict=True))
                bits = [*meta.get("input_token_logprobs", ()), *bits] if bits else []
                index = event.get("index", 0) if stream else place
                reply[index] = Choice(event["text"], bits, meta["finish_reason"]["type"])
        return reply

    async def _session(self, body: dict, stream: bool, delay: float) -> Reply:
        name = f"session-{random.getrandbits(64)}"
        opening = asyncio.create_task(self.post("/open_session", session_id=name))
        try:
            await asyncio.shield(opening)
            turn = body | {"rid": name, "session_params": {"id": name}}
            first = (await self._native(turn, stream, delay))[0]
            if first.finish == "abort":
                return {0: first, 1: Choice(finish="abort")}
            turn = body | {"text": " And then?", "session_params": {"id": name, "rid": name}}
            return {0: first, 1: (await self._native(turn, stream, delay))[0]}
        finally:
            await opening
            await self.post("/close_session", session_id=name)

    async def _openai(self, body: dict, stream: bool, delay: float) -> Reply:
        path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        reply: Reply = {}
        for event in await self._events(path, body, stream, delay):
            for piece in event["choices"]:
                choice, logprobs = reply.setdefault(piece["index"], Choice()), piece.get("logprobs") or {}
                message = piece.get("message") or piece.get("delta") or {}
                choice.text += piece.get("text") or message.get("content") or ""
                for call in message.get("tool_calls") or ():
                    choice.calls += (call["function"].get("name") or "") + call["function"]["arguments"]
                choice.bits += logprobs.get("content") or logprobs.get("token_logprobs") or []
                choice.finish = piece["finish_reason"] or choice.finish
        return reply

    async def _grpc(self, body: dict, stream: bool, delay: float) -> Reply:
        request = messages.GenerateRequest(
            tokenized={"input_ids": body["input_ids"]},
            sampling_params=body["sampling_params"],
            return_logprob=True,
            logprob_start_len=-1,
            stream=stream,
        )
        call, reply = stubs.SglangSchedulerStub(self._channel).Generate(request), {}
        try:
            async for event in call:
                if event.HasField("complete"):
                    whole = event.complete
                    bits = list(zip(whole.output_ids, whole.output_logprobs.token_logprobs, strict=True))
                    reply[whole.index] = Choice("", bits, whole.finish_reason)
                await asyncio.sleep(delay)
        except grpc.aio.AioRpcError as error:
            status = {"RESOURCE_EXHAUSTED": 429, "UNAVAILABLE": 503}.get(error.code().name, 500)
            raise Refused(status, error.details()) from None
        finally:
            call.cancel()
        return reply
