"""Updates of the weights over a trainer's torch.distributed group."""

from typing import ClassVar

from tokenloom._api.bodies import Body
from tokenloom._api.service import Service
from tokenloom._api.sglang.weights import TensorUpdateRequest, Updated, reporting_failure, tensors_taken
from tokenloom._frontend.control.trainer.groups import DEFAULT_GROUP, DEFAULT_SECONDS
from tokenloom._frontend.control.trainer.messages import Join


class GroupRequest(Body, kw_only=True):
    group_name: str = DEFAULT_GROUP


class InitRequest(GroupRequest, kw_only=True):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str = "nccl"
    timeout: float = DEFAULT_SECONDS


class UpdateRequest(GroupRequest, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    load_format: str | None = None
    weight_version: str | None = None
    abort_all_requests: bool = False

    ignored: ClassVar[frozenset[str]] = TensorUpdateRequest.ignored


async def init_group(service: Service, request: InitRequest) -> Updated:
    control = service.frontend.control
    place = request.master_address, request.master_port, request.rank_offset, request.world_size
    with reporting_failure():
        await control.trainers.join(Join(*place, request.group_name, request.backend, request.timeout))
    return Updated(True, "The group is complete.", control.weight_version)


async def update(service: Service, request: UpdateRequest) -> Updated:
    control = service.frontend.control
    with reporting_failure():
        count = await control.trainers.update(
            request.names,
            request.dtypes,
            request.shapes,
            request.group_name,
            request.load_format,
            request.weight_version,
            request.abort_all_requests,
        )
    return tensors_taken(service, count)


async def destroy_group(service: Service, request: GroupRequest) -> Updated:
    control = service.frontend.control
    with reporting_failure():
        await control.trainers.destroy(request.group_name)
    return Updated(True, "The group is destroyed.", control.weight_version)
