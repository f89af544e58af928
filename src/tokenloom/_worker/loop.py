"""Takes in messages, runs a step, sends its outputs."""

from typing import NoReturn

import msgspec

from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Abort, StepOutputs, Submit, ToWorker
from tokenloom._worker.commands import Commands
from tokenloom._worker.link import Link
from tokenloom._worker.profiling.profiler import Profiler
from tokenloom._worker.stepper import Stepper

_decode = msgspec.msgpack.Decoder(ToWorker).decode


class _SubmitHeader(msgspec.Struct):
    id: int


def serve(link: Link, stepper: Stepper, commands: Commands, rank: int) -> NoReturn:
    profiler = Profiler(stepper, commands, rank)
    while True:
        while (frame := link.receive()) is not None:
            _handle(frame, link, stepper, commands)
        _send_ended(link, stepper)  # now, since the step ahead may be a long one
        if commands.open:
            for result in commands.finished():
                link.send(result)
        if not stepper.has_work:
            link.wait()
        else:
            # Even with no outputs, it shows progress.
            link.send(StepOutputs(profiler.step(), stepper.weight_version))


def _send_ended(link: Link, stepper: Stepper) -> None:
    if ended := stepper.settle():
        link.send(StepOutputs(ended, stepper.weight_version))


def _handle(frame: bytes, link: Link, stepper: Stepper, commands: Commands) -> None:
    try:
        message = _decode(frame)
    except (msgspec.ValidationError, RecursionError) as error:
        # Only a `Submit` carries a caller's values, such as `custom_params`, whose types may be wrong.
        header = msgspec.msgpack.decode(frame, type=_SubmitHeader)
        stepper.refuse(header.id, RequestError(f"The request is not valid: {error}."))
        return
    if isinstance(message, Submit):
        stepper.submit(message)
    elif isinstance(message, Abort):
        stepper.abort(message.ids)
    else:
        stepper.catch_up()
        _send_ended(link, stepper)  # under the weight version that they were made with
        if result := commands.run(message):
            _send_ended(link, stepper)  # whoever hears the answer has heard of the requests that it ended
            link.send(result)
