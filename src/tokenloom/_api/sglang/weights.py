"""Updates of the weights."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import ClassVar

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._api.error_replies import Unsuccessful
from tokenloom._api.service import Service
from tokenloom._api.transport.query import Upload
from tokenloom._frontend.control.tensor_staging import split_safetensors
from tokenloom._hub import resolve_model
from tokenloom._protocol.errors import RequestError

# KV never outlives its weights, whatever `flush_cache` says.
_IGNORED = Body.ignored | {"flush_cache", "torch_empty_cache"}


class DiskUpdateRequest(Body):
    model_path: str
    weight_version: str | None = None
    abort_all_requests: bool = False
    keep_pause: bool = False

    ignored: ClassVar[frozenset[str]] = _IGNORED
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "is_async": (False,),
        "load_format": ("auto", "safetensors"),
        "recapture_cuda_graph": (False,),
    }


class TensorUpdateRequest(Upload):
    weight_version: str | None = None
    abort_all_requests: bool = False

    ignored: ClassVar[frozenset[str]] = _IGNORED


class BeginRequest(Body):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"selector": ("all", "target")}


class VersionRequest(Body):
    new_version: str
    abort_all_requests: bool = True


class Updated(msgspec.Struct, omit_defaults=True):
    success: bool
    message: str
    weight_version: str  # that now serves
    num_paused_requests: int | None = None
    new_version: str | None = None


async def update_from_disk(service: Service, request: DiskUpdateRequest) -> Updated:
    control = service.frontend.control
    pause = partial(control.pause, "retract") if request.keep_pause else None
    locate = partial(resolve_model, request.model_path)
    with reporting_failure():
        count = await control.weights.from_disk(
            locate, request.weight_version, request.abort_all_requests, pause
        )
    return Updated(True, "The weights are updated.", control.weight_version, count)


async def update_from_tensor(service: Service, request: TensorUpdateRequest) -> Updated:
    control, tensors = service.frontend.control, split_safetensors(request.content)
    with reporting_failure():
        count = await control.weights.from_tensors(
            tensors, request.weight_version, request.abort_all_requests
        )
    return tensors_taken(service, count)


def tensors_taken(service: Service, count: int) -> Updated:
    control = service.frontend.control
    waits = control.weights.is_collecting
    message = "The tensors wait for /end_weight_update." if waits else "The weights are updated."
    return Updated(True, message, control.weight_version, count)


async def begin_update(service: Service, request: BeginRequest) -> Updated:
    control = service.frontend.control
    with reporting_failure():
        await control.weights.begin()
    return Updated(True, "The update has begun.", control.weight_version)


async def end_update(service: Service, request: Body) -> Updated:
    control = service.frontend.control
    with reporting_failure():
        count = await control.weights.end()
    return Updated(True, "The update has ended.", control.weight_version, count)


async def update_version(service: Service, request: VersionRequest) -> Updated:
    version = request.new_version
    with reporting_failure():
        await service.frontend.control.weights.rename(version, request.abort_all_requests)
    return Updated(True, "The weights are renamed.", version, new_version=version)


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise Unsuccessful(str(error), error.status, error.param) from None
