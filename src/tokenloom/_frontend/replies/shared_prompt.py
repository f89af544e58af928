"""Lets the samples of one prompt share its logprobs and hidden states, which the prefix cache cannot."""

from msgspec.structs import replace

from tokenloom._protocol.worker import Output, Submit


class SharedPrompt:
    """Only the first sample asks for them. The outputs of the others wait for its first, and get a copy."""

    def __init__(self, submit: Submit, first_id: int, hidden_size: int) -> None:
        self._submit = submit
        self._first_id = first_id
        self._state_bytes = 4 * hidden_size * (len(submit.prompt) - 1)  # each sample runs the last token
        self._source: Output | None = None
        self._held: list[Output] = []
        self._served: set[int] = set()

    @staticmethod
    def applies_to(submit: Submit) -> bool:
        scores = submit.logprobs is not None and submit.logprobs.prompt_start is not None
        return scores or submit.hidden_states == "all"

    def later_sample(self) -> Submit:
        submit = self._submit
        return replace(
            submit,
            logprobs=submit.logprobs and replace(submit.logprobs, prompt_start=None),
            hidden_states=submit.hidden_states and "last",
        )

    def pass_on(self, output: Output) -> list[Output]:
        """The outputs that may be delivered now. If the first sample ends unread, the others end likewise."""
        if self._source is not None:
            return [output if output.id == self._first_id else self._complete(output, self._source)]
        if output.id != self._first_id:
            self._held.append(output)
            return []
        self._source = output
        held, self._held = self._held, []
        return [output, *(self._complete(other, output) for other in held)]

    def _complete(self, output: Output, source: Output) -> Output:
        if output.id in self._served or _ended_unread(output):
            return output
        self._served.add(output.id)
        if _ended_unread(source):
            return Output(output.id, finish=source.finish)
        output.prompt_logprobs = source.prompt_logprobs
        if self._submit.hidden_states == "all" and source.hidden_states and output.hidden_states:
            output.hidden_states = source.hidden_states[: self._state_bytes] + output.hidden_states
        return output


def _ended_unread(output: Output) -> bool:
    return not output.tokens and output.finish is not None and output.finish.type == "abort"
