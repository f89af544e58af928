"""Chooses between the GPU and Triton's interpreter."""

import torch
import triton

from tokenloom._backends.cuda import profiling
from tokenloom._backends.cuda.device import Device, Gpu


def open_gpu(threads: int | None) -> Device:
    torch.set_num_threads(threads or 1)  # the host only copies
    if triton.knobs.runtime.interpret:
        from tokenloom._backends.cuda.interpreter import InterpretedDevice

        profiling.offer_activities(has_gpu=False)
        return InterpretedDevice()
    profiling.offer_activities(has_gpu=True)
    return Gpu()
