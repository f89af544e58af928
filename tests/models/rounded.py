"""Runs a transformers model with the noise of our rounding in every place where we round."""

import re

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tests.backends.rounding import Rounding

_ROUTER = re.compile(r"\.(gate|router|router\.proj)\.weight$")
_PRODUCTS = (torch.matmul, torch.Tensor.matmul)


def run_rounded(model, tokens, precision, seed=0, **options):
    model.set_experts_implementation("eager")  # which multiplies by `linear`
    with _Rounded(model, Rounding(precision, seed)):
        return model(torch.tensor([tokens]), **options)


class Routing(TorchFunctionMode):
    """Notes each mixture's scores and the experts that it takes: `fixed`, or as usual but for `swaps`.

    Those mark, for each mixture, the tokens whose last expert gives way to the next best.
    """

    def __init__(self, swaps=None, fixed=None):
        super().__init__()
        self._swaps, self._fixed, self.experts, self.scores = swaps, fixed, [], []

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores, layer, count = arguments[0], len(self.experts), result.indices.shape[-1]
        if self._fixed:
            experts = self._fixed[layer]
        elif self._swaps is None:
            experts = result.indices
        else:
            best = scores.topk(count + 1).indices
            experts = best[:, :count].clone()
            experts[:, -1] = torch.where(self._swaps[layer], best[:, -1], best[:, -2])
        self.experts.append(experts)
        # Noise is even in a softmax's logits, and not in its probabilities.
        is_softmax = scores.min() >= 0 and torch.allclose(scores.sum(-1), torch.ones(1))
        self.scores.append(scores.log() if is_softmax else scores)
        return torch.return_types.topk((scores.gather(-1, experts), experts))


class _Rounded(TorchFunctionMode):
    """It follows the tables in docs/precision.md. A place that it missed would only tighten a bound."""

    def __init__(self, model, rounding):
        super().__init__()
        self._rounding = rounding
        self._names = {_storage(weight): name for name, weight in model.named_parameters()}
        self._head = _storage(model.get_output_embeddings().weight)
        self._tokens = _storage(model.get_input_embeddings().weight)
        self._has_sinks = any(name.endswith(".sinks") for name in self._names.values())
        self._has_indexer = any(".indexer." in name for name in self._names.values())

    def __torch_function__(self, function, types, arguments=(), options=None):
        arguments = list(arguments)
        if function is functional.linear:
            arguments[:2] = self._factors(*arguments[:2])
        elif function is torch.addmm:  # GPT-2's, whose weights have a row for each input
            inputs, weight = self._factors(arguments[1], arguments[2].T)
            arguments[1:] = inputs, weight.T
        elif self._is_attention(function, arguments):
            arguments[:2] = (_apply(self._rounding.bfloat16, each) for each in arguments[:2])
        elif function in _PRODUCTS and _storage(arguments[1]) in self._names:  # gpt-oss's experts
            inputs, weight = self._factors(arguments[0], arguments[1].T)
            arguments[:2] = inputs, weight.T
        elif function is functional.embedding and _storage(arguments[1]) == self._tokens:
            rows = function(*arguments, **options or {})
            return _apply(self._rounding.weights, rows, self._precision(arguments[1]))
        elif function is functional.scaled_dot_product_attention:
            queries, keys, values = (_apply(self._rounding.bfloat16, each) for each in arguments[:3])
            # Rounding a value's share does the harm of rounding the value again.
            arguments[:3] = queries, keys, _apply(self._rounding.bfloat16, values)
        return function(*arguments, **options or {})

    def _is_attention(self, function, arguments):
        """Whether it is a product of attention that is spelled out, or of an indexer."""
        if self._has_indexer:
            return function is torch.matmul
        return function in _PRODUCTS and self._has_sinks and arguments[0].dim() == 4

    def _factors(self, inputs, weight):
        if ".lora_" in self._names[_storage(weight)]:
            return [_apply(self._rounding.bfloat16, each) for each in (inputs, weight)]
        precision = self._precision(weight)
        return _apply(self._rounding.inputs, inputs, precision), _apply(
            self._rounding.weights, weight, precision
        )

    def _precision(self, weight):
        if _ROUTER.search(self._names[_storage(weight)]):
            return "f32"
        precision = self._rounding.precision
        return "int8" if precision == "int4" and _storage(weight) == self._head else precision


def _storage(weight):
    """The same for a parameter and for a view of it, such as one expert."""
    return weight.untyped_storage().data_ptr()


def _apply(rounding, tensor, *options):
    return torch.from_numpy(rounding(tensor.detach().numpy(), *options))
