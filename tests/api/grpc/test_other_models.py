"""Vectors, scores, adapters and images: each reply is compared with that of the HTTP route."""

import base64
import contextlib
import io
import json
import shutil

import PIL.Image

from tests.api.grpc.clients import COUNT, connect, failure
from tests.frontend.images.pictures import save_tiny
from tests.frontend.pooling.samples import CROSS_ENCODER, MINILM
from tests.models.adapters import save_adapter
from tests.models.tiny import save_llama
from tests.support import download_model, start_server


@contextlib.contextmanager
def serving(model, *flags):
    with (
        start_server("--grpc-port", 0, "--threads", 1, *flags, model=model) as server,
        connect(server) as rpc,
    ):
        yield rpc


def through_json(method, **body):
    reply = method(json_body=json.dumps(body).encode())
    assert reply.status_code == 200, reply.json_body
    return json.loads(reply.json_body)


def test_an_embedding_model():
    with serving(download_model(MINILM)) as rpc:
        ids, expected = (
            rpc.runtime.Tokenize(text="A sky").tokens,
            rpc.post("/encode", text="A sky")["embedding"],
        )
        by_text = rpc.runtime.TextEmbed(text="A sky", rid="mine", routing_key="k")
        assert (by_text.embedding, by_text.meta_info["id"]) == (expected, '"mine"')
        assert rpc.runtime.Embed(input_ids=ids).embedding == expected
        assert through_json(rpc.runtime.OpenAIEmbed, input="A sky")["data"][0]["embedding"] == expected
        reply = rpc.scheduler.Embed(tokenized={"input_ids": ids}, sampling_params={"max_new_tokens": 0})
        assert (reply.embedding, reply.embedding_dim, reply.prompt_tokens) == (expected, 384, len(ids))
        assert (
            "token_type_ids"
            in failure(rpc.scheduler.Embed, tokenized={"input_ids": [1]}, token_type_ids=[1])[1]
        )
        assert not rpc.scheduler.GetModelInfo().is_generation and rpc.scheduler.HealthCheck().healthy
        assert rpc.scheduler.GetServerInfo().server_args["is_embedding"]


def test_a_classifier():
    with serving(download_model(CROSS_ENCODER)) as rpc:
        assert rpc.runtime.Classify(text="Good").embedding == rpc.post("/classify", text="Good")["embedding"]
        assert (
            through_json(rpc.runtime.OpenAIClassify, input="Good")["data"]
            == rpc.post("/v1/classify", input="Good")["data"]
        )
        body = {"query": "Sky colour?", "documents": ["Cats purr.", "The sky is blue."]}
        rankings = through_json(rpc.runtime.Rerank, **body), rpc.post("/v1/rerank", **body)
        ours, theirs = ([(one["index"], one["score"]) for one in ranking] for ranking in rankings)
        assert ours == theirs and ours[0][0] == 1
        info = rpc.scheduler.GetModelInfo()
        assert info.num_labels == 1 and json.loads(info.id2label_json).keys() == {"0"}


def test_a_generative_model_scores_labels_and_refuses_to_embed(rpc):
    body = {"query": COUNT, "items": [" 6,", " 9,"], "label_token_ids": [216, 28]}
    assert through_json(rpc.runtime.Score, **body)["scores"] == rpc.post("/v1/score", **body)["scores"]
    assert failure(rpc.runtime.TextEmbed, text="a")[0] == "INVALID_ARGUMENT"


def test_an_adapter_goes_by_the_id_that_its_caller_gave_it(tmp_path, model_dir):
    base, path = tmp_path / "base", str(tmp_path / "adapter")
    save_llama(base, vocab_size=49152, hidden_size=64, tie_word_embeddings=True)
    for file in model_dir.glob("tokenizer*"):
        shutil.copy(file, base)
    save_adapter(base, path)
    sampling = {"max_new_tokens": 8, "temperature": 0}
    request = {"tokenized": {"input_ids": [5, 6, 7]}, "sampling_params": sampling}
    with serving(base, "--enable-lora") as rpc:
        described = {"lora_id": "id-1", "lora_name": "a", "lora_path": path, "pinned": True}
        loaded = rpc.scheduler.LoadLoRAAdapter(**described)
        assert (loaded.success, loaded.loaded_lora_ids) == (True, ["id-1"])
        assert not rpc.scheduler.LoadLoRAAdapter(**described | {"lora_name": "b"}).success
        assert not rpc.scheduler.LoadLoRAAdapter(lora_name="b", lora_path=str(base)).success
        (listed,) = rpc.scheduler.ListLoadedLoRAAdapters().loaded_adapters
        assert {name: getattr(listed, name) for name in described} == described
        assert [card.HasField("parent") for card in rpc.runtime.ListModels().models] == [False, True]

        expected = rpc.post("/generate", input_ids=[5, 6, 7], sampling_params=sampling, lora_path="a")[
            "output_ids"
        ]
        (adapted,), (plain,) = (
            rpc.scheduler.Generate(lora_id="id-1", **request),
            rpc.scheduler.Generate(**request),
        )
        (by_name,) = rpc.runtime.Generate(input_ids=[5, 6, 7], sampling_params=sampling, lora_path="a")
        assert adapted.complete.output_ids == by_name.output_ids == expected != plain.complete.output_ids

        assert not rpc.scheduler.UnloadLoRAAdapter(lora_name="a", lora_id="id-2").success
        unloaded = rpc.scheduler.UnloadLoRAAdapter(lora_name="a", lora_id="id-1")
        assert (unloaded.success, unloaded.loaded_lora_ids) == (True, [])
        assert "id-1" in failure(rpc.scheduler.Generate, lora_id="id-1", **request)[1]


def test_an_image(tmp_path):
    save_tiny(tmp_path)
    PIL.Image.new("RGB", (20, 20), "red").save(file := io.BytesIO(), "PNG")
    images = [base64.b64encode(file.getvalue()).decode()]
    options = {"sampling_params": {"max_new_tokens": 3, "temperature": 0}, "return_logprob": True}
    options["logprob_start_len"] = -1
    with serving(tmp_path) as rpc:
        ids = list(rpc.runtime.Tokenize(text="<image>What?").tokens)
        meta = rpc.post("/generate", input_ids=ids, image_data=images, **options)["meta_info"]
        (reply,) = rpc.runtime.Generate(input_ids=ids, image_data=images, **options)
        assert json.loads(reply.meta_info["output_token_logprobs"]) == meta["output_token_logprobs"]
        media = {"image_data": [file.getvalue()], "modalities": ["image"]}
        (reply,) = rpc.scheduler.Generate(tokenized={"input_ids": ids}, mm_inputs=media, **options)
        assert reply.complete.output_logprobs.token_logprobs == [
            one[0] for one in meta["output_token_logprobs"]
        ]
        assert reply.complete.prompt_tokens == meta["prompt_tokens"] > len(ids)
