"""Sends what a call's sequences have in common once, so that they share it in the worker too."""

from typing import Any

from msgspec.structs import replace

from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Repeat, Submit

# Nothing changes these once they are sent. `custom_params` is not among them, since a processor may.
_OF_SUBMIT: dict[str, Any] = {
    "prompt": [],
    "stop_token_ids": [],
    "logprobs": None,
    "input_embeds": None,
    "prediction": None,
}
_OF_SAMPLING = ("logit_bias", "grammar", "thinking")


class Repeats:
    """Each end of a socket has one, which sees every `Submit` in order."""

    def __init__(self) -> None:
        # Of the latest `Submit`, which is not kept whole, since it may hold pixels.
        self._id = self._call = 0
        self._fields: dict[str, Any] = {}

    def leave_out(self, submit: Submit) -> Submit:
        """Without the fields that are the very objects of the one before it."""
        before, call, earlier = self._id, self._call, self._fields
        self._remember(submit)
        if not call or submit.call != call:
            return submit
        same = [name for name, value in self._fields.items() if value and value is earlier[name]]
        return replace(
            submit,
            repeat=Repeat(before, same),
            sampling=replace(submit.sampling, **{name: None for name in same if name in _OF_SAMPLING}),
            **{name: _OF_SUBMIT[name] for name in same if name in _OF_SUBMIT},
        )

    def fill_in(self, submit: Submit) -> None:
        if (repeat := submit.repeat) is not None:
            if (repeat.of, submit.call) != (self._id, self._call):  # that one could not be decoded
                raise RequestError("an earlier reply of it was refused")
            for name in repeat.fields:
                setattr(submit if name in _OF_SUBMIT else submit.sampling, name, self._fields[name])
            submit.repeat = None
        self._remember(submit)

    def _remember(self, submit: Submit) -> None:
        self._id, self._call = submit.id, submit.call
        self._fields = {name: getattr(submit, name) for name in _OF_SUBMIT}
        self._fields |= {name: getattr(submit.sampling, name) for name in _OF_SAMPLING}
