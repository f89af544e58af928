"""Sends what a call's sequences have in common once, so that they share it in the worker too."""

from msgspec.structs import replace

from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Repeat, Submit

# Nothing changes these once they are sent. `custom_params` is not among them, since a processor may.
_OF_SUBMIT = ("prompt", "stop_token_ids", "logprobs", "input_embeds", "prediction")
_OF_SAMPLING = ("logit_bias", "grammar", "thinking")


class Repeats:
    """Each end of a socket has one, which sees every `Submit` in order."""

    def __init__(self) -> None:
        self._last: Submit | None = None

    def leave_out(self, submit: Submit) -> Submit:
        """Without the fields that are the very objects of the one before it."""
        last, self._last = self._last, submit
        if last is None or not submit.call or submit.call != last.call:
            return submit
        own, sampling = _same(submit, last, _OF_SUBMIT), _same(submit.sampling, last.sampling, _OF_SAMPLING)
        return replace(
            submit,
            repeat=Repeat(last.id, own + sampling),
            sampling=replace(submit.sampling, **dict.fromkeys(sampling)),
            **{name: [] if name in ("prompt", "stop_token_ids") else None for name in own},
        )

    def fill_in(self, submit: Submit) -> None:
        if (repeat := submit.repeat) is not None:
            if (last := self._last) is None or last.id != repeat.of:  # that one could not be decoded
                raise RequestError("an earlier reply of it was refused")
            for name in repeat.fields:
                target, source = (submit, last) if name in _OF_SUBMIT else (submit.sampling, last.sampling)
                setattr(target, name, getattr(source, name))
            submit.repeat = None
        self._last = submit


def _same(one: object, other: object, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if (value := getattr(one, name)) and value is getattr(other, name)]
