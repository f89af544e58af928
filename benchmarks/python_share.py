"""The share of a decode step that the worker spends outside the native core, its socket included.

python benchmarks/python_share.py MODEL [--quantization int8]
"""

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import zmq

from tokenloom._hub import resolve_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.placement import Placement
from tokenloom._protocol.worker import Sampling, StepOutputs, Submit
from tokenloom._worker import assembly
from tokenloom._worker.link import Link

_STEPS = 200


class NativeClock:
    def __init__(self) -> None:
        self.seconds = 0.0

    def timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = call(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return wrapper


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    config = EngineConfig(model_path=str(resolve_model(args.model)), quantization=args.quantization)
    model, clock = assembly.load_model(config, lambda done, total: None), NativeClock()
    for name in ("forward", "logits", "sample"):
        setattr(model.runner, name, clock.timed(getattr(model.runner, name)))

    frontend = zmq.Context().socket(zmq.DEALER)
    link = Link(f"tcp://127.0.0.1:{frontend.bind_to_random_port('tcp://127.0.0.1')}")
    with mock.patch.object(assembly, "load_model", return_value=model):
        stepper = assembly.assemble(config, Placement(), link).stepper
    gc.set_threshold(50_000)  # as a worker does

    for streams in (1, 16):
        for index in range(streams):
            sampling = Sampling(seed=index)
            stepper.submit(
                Submit(id=index, prompt=[100 + index] * 8, max_new_tokens=_STEPS, sampling=sampling)
            )
        stepper.step()
        clock.seconds, start = 0.0, time.perf_counter()
        while stepper.has_work:
            link.receive()
            stepper.settle()
            link.send(StepOutputs(stepper.step()))
        total = time.perf_counter() - start
        python = total - clock.seconds
        print(f"{streams:3} streams: {python / _STEPS * 1e6:.0f} us a step in Python, {python / total:.1%}")


if __name__ == "__main__":
    main()
