"""A loaded model on the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenloom._backends.cpu import _core
from tokenloom._backends.runner import LowRank
from tokenloom._graph.fusion import Heads
from tokenloom._graph.weights import Floats


@dataclass(frozen=True)
class ProfiledProduct:
    """An op's matrices, for profiles."""

    name: str
    matrices: list[_core.Matrix]
    on_all_rows: bool  # else only on those whose results are wanted
    share: float = 1.0  # of the matrices, that one row uses


@dataclass(frozen=True)
class AdapterTarget:
    """Where a named projection lies in the program."""

    layer: int
    first_output: int
    shape: tuple[int, int]
    input_gains: Floats  # what quantizing has multiplied the layer's input by


class CpuRunner:
    """A `Runner` whose methods are the native ones, so that a step passes through no Python wrapper."""

    def __init__(
        self,
        device: _core.Device,
        program: _core.Program,
        products: Sequence[ProfiledProduct],
        layers: Sequence[Heads],
        kv_format: _core.KvFormat,
        targets: Mapping[str, AdapterTarget],
    ) -> None:
        self.device, self.products, self.layers, self.kv_format = device, products, layers, kv_format
        self._program, self._targets = program, targets
        self.forward = program.forward
        self.accept = program.accept
        self.logits = program.logits
        self.hidden_states = program.hidden_states
        self.raw_states = program.raw_states
        self.retained = program.retained
        self.copy_page = program.copy_page
        self.read_pages = program.read_pages
        self.write_pages = program.write_pages
        self.release_kv = program.release
        self.remove_adapter = program.remove_adapter
        self.take_timings = program.take_timings
        self.stop_timings = program.stop_timings
        self.sample = device.sample
        self.log_normalizers = device.log_normalizers

    @property
    def matrices(self) -> dict[str, list[_core.Matrix]]:
        by_name: dict[str, list[_core.Matrix]] = {}
        for product in self.products:
            by_name.setdefault(product.name, []).extend(product.matrices)
        return by_name

    def adapter_targets(self) -> Mapping[str, tuple[int, int]]:
        return {name: target.shape for name, target in self._targets.items()}

    def add_adapter(self, number: int, deltas: Mapping[str, LowRank]) -> None:
        parts = []
        for name, (down, up) in sorted(deltas.items()):
            target = self._targets.get(name)
            if target is None:
                raise ValueError(f"{name!r} is not a projection that takes an adapter.")
            if (up.shape[0], down.shape[1]) != target.shape:
                raise ValueError(
                    f"The adapter's matrices do not fit {name!r}, whose shape is {target.shape}."
                )
            parts.append((target.layer, target.first_output, down / target.input_gains, up))
        self._program.add_adapter(number, parts)
