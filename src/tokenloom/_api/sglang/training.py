"""The routes with which a trainer updates the weights: from a disk, from tensors, or over its group."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, ClassVar, Literal

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._api.error_replies import Unsuccessful
from tokenloom._api.service import GET, Route, Service, admin_route
from tokenloom._api.sglang import trl
from tokenloom._api.transport.query import Upload
from tokenloom._frontend.control.tensor_staging import split_safetensors
from tokenloom._frontend.control.trainer.groups import DEFAULT_GROUP, DEFAULT_SECONDS
from tokenloom._frontend.control.trainer.messages import Join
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
    with _reporting_failure():
        count = await control.weights.from_disk(
            locate, request.weight_version, request.abort_all_requests, pause
        )
    return Updated(True, "The weights are updated.", control.weight_version, count)


async def update_from_tensor(service: Service, request: TensorUpdateRequest) -> Updated:
    control, tensors = service.frontend.control, split_safetensors(request.content)
    with _reporting_failure():
        count = await control.weights.from_tensors(
            tensors, request.weight_version, request.abort_all_requests
        )
    return _tensors_taken(service, count)


def _tensors_taken(service: Service, count: int) -> Updated:
    control = service.frontend.control
    message = "The weights are updated."
    if control.weights.is_collecting:
        message = "The tensors wait for /end_weight_update."
    elif control.weights.is_deferring:
        message = "The tensors are loaded when generation continues."
    return Updated(True, message, control.weight_version, count)


async def begin_update(service: Service, request: BeginRequest) -> Updated:
    control = service.frontend.control
    with _reporting_failure():
        await control.weights.begin()
    return Updated(True, "The update has begun.", control.weight_version)


async def end_update(service: Service, request: Body) -> Updated:
    control = service.frontend.control
    with _reporting_failure():
        count = await control.weights.end()
    return Updated(True, "The update has ended.", control.weight_version, count)


async def update_version(service: Service, request: VersionRequest) -> Updated:
    version = request.new_version
    with _reporting_failure():
        await service.frontend.control.weights.rename(version, request.abort_all_requests)
    return Updated(True, "The weights are renamed.", version, new_version=version)


class CheckerRequest(Body):
    action: Literal["snapshot", "reset_tensors", "compare"]


async def check_weights(service: Service, request: CheckerRequest) -> Updated:
    weights = service.frontend.control.weights
    action, message = {
        "snapshot": (weights.take_snapshot, "The snapshot is taken."),
        "reset_tensors": (weights.expect_all, "Every tensor must be sent before the comparison."),
        "compare": (weights.compare, "The weights equal the snapshot."),
    }[request.action]
    with _reporting_failure():
        await action()
    return Updated(True, message, weights.version)


async def get_version(service: Service, request: Body) -> dict[str, str]:
    return {"weight_version": service.frontend.control.weight_version}


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise Unsuccessful(str(error), error.status, error.param) from None


class GroupRequest(Body, kw_only=True):
    group_name: str = DEFAULT_GROUP


class InitRequest(GroupRequest, kw_only=True):
    master_address: str
    master_port: int | Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,5}\Z")]  # AReaL sends a string
    rank_offset: int
    world_size: int
    backend: str = "nccl"
    timeout: float = DEFAULT_SECONDS

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"pp_rank": (0,)}


class UpdateRequest(GroupRequest, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    load_format: str | None = None
    weight_version: str | None = None
    abort_all_requests: bool = False

    ignored: ClassVar[frozenset[str]] = _IGNORED


async def init_group(service: Service, request: InitRequest) -> Updated:
    control = service.frontend.control
    address = request.master_address.removeprefix("[").removesuffix("]")  # AReaL writes IPv6 as in a URL
    place = address, int(request.master_port), request.rank_offset, request.world_size
    with _reporting_failure():
        await control.trainers.join(Join(*place, request.group_name, request.backend, request.timeout))
    return Updated(True, "The group is complete.", control.weight_version)


async def update_from_distributed(service: Service, request: UpdateRequest) -> Updated:
    control = service.frontend.control
    with _reporting_failure():
        count = await control.trainers.update(
            request.names,
            request.dtypes,
            request.shapes,
            request.group_name,
            request.load_format,
            request.weight_version,
            request.abort_all_requests,
        )
    return _tensors_taken(service, count)


async def destroy_group(service: Service, request: GroupRequest) -> Updated:
    control = service.frontend.control
    with _reporting_failure():
        await control.trainers.destroy(request.group_name)
    return Updated(True, "The group is destroyed.", control.weight_version)


ROUTES = (
    *trl.ROUTES,
    admin_route("/update_weights_from_disk", update_from_disk, DiskUpdateRequest, "Load weights"),
    admin_route("/update_weights_from_tensor", update_from_tensor, TensorUpdateRequest, "Take tensors"),
    admin_route("/begin_weight_update", begin_update, BeginRequest, "Start to collect tensors"),
    admin_route("/end_weight_update", end_update, Body, "Apply the collected tensors"),
    admin_route("/init_weights_update_group", init_group, InitRequest, "Join a trainer's group"),
    admin_route(
        "/update_weights_from_distributed", update_from_distributed, UpdateRequest, "Take broadcasts"
    ),
    admin_route("/destroy_weights_update_group", destroy_group, GroupRequest, "Leave the group"),
    admin_route("/update_weight_version", update_version, VersionRequest, "Rename the weights"),
    admin_route("/weights_checker", check_weights, CheckerRequest, "Compare the weights with a snapshot"),
    Route(
        ("/get_weight_version", "/weight_version"), GET, get_version, Body, "Name the weights", scope="loaded"
    ),
)
