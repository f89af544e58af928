"""One profile, from its start to its files."""

import sys
from collections.abc import Callable
from pathlib import Path

from tokenloom._backends.profiling import Event
from tokenloom._protocol.control import StartProfile
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Output
from tokenloom._worker.profiling.activities import (
    STEP_TRACK,
    TRACK_NAMES,
    make_activities,
    microseconds,
    span,
)
from tokenloom._worker.profiling.trace_file import TraceFile
from tokenloom._worker.stepping.stepper import Stepper


class Recording:
    """A file that cannot be written ends the profile, and harms no request."""

    def __init__(
        self, options: StartProfile, replica: int, stepper: Stepper, on_end: Callable[[], None]
    ) -> None:
        self.has_ended = False
        self.written: list[Path] = []
        self.failure: str | None = None
        self._options = options
        self._stepper = stepper
        self._on_end = on_end
        self._steps_to_skip = options.start_step
        self._activities = make_activities(options)
        name = "-".join(filter(None, [options.profile_prefix, options.profile_id, f"DP-{replica}"]))
        self._stem = Path(options.output_dir, name)
        self._files: dict[str, TraceFile] = {}  # by the ending of the name, while they are open
        try:
            self._open_files(replica)
        except (OSError, ValueError) as error:
            self.end()
            raise RequestError(f"Cannot write the profile: {error}.", param="output_dir") from None

    def step(self) -> list[Output]:
        stepper = self._stepper
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return stepper.step()
        runner = stepper.executor.runner
        replying = {id for id, one in stepper.scheduler.sequences.items() if one.first_output_at is not None}
        for activity in self._activities:
            activity.before_step(runner)
        start = microseconds()
        outputs = stepper.step()
        end = microseconds()
        events = [event for one in reversed(self._activities) for event in one.after_step(runner, start, end)]

        chunks = stepper.last_chunks
        stage = (
            "decode"
            if all(chunk.id in replying and len(chunk.tokens) == 1 for chunk in chunks)
            else "prefill"
        )
        step = span(stage, STEP_TRACK, start, end - start)
        step["args"] = {"sequences": len(chunks), "tokens": sum(len(chunk.tokens) for chunk in chunks)}
        if self._options.record_shapes:
            step["args"]["new_tokens"] = [len(chunk.tokens) for chunk in chunks]
            step["args"]["past_tokens"] = [chunk.start for chunk in chunks]
        try:
            self._write(f"-{stage}" if self._options.profile_by_stage else "", [step, *events])
        except OSError as error:
            self._fail(error)
        return outputs

    def end(self) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        self._on_end()
        try:
            for activity in self._activities:
                self.written += activity.close(self._stem)
            for ending in [ending for ending, file in self._files.items() if file.steps]:
                self._finish(ending)
        except OSError as error:
            self._fail(error)
        for file in self._files.values():
            file.discard()
        self._activities.clear()

    def _open_files(self, replica: int) -> None:
        self._stem.parent.mkdir(parents=True, exist_ok=True)
        for ending in ("-prefill", "-decode") if self._options.profile_by_stage else ("",):
            path = Path(f"{self._stem}{ending}.trace.json.gz")
            if path.exists():
                raise FileExistsError(f"{path} exists, so choose another profile_id")
            file = self._files[ending] = TraceFile(path, f"tokenloom rank {replica}")
            file.write(
                [
                    {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
                    for track, name in TRACK_NAMES.items()
                ]
            )

    def _write(self, ending: str, events: list[Event]) -> None:
        if file := self._files.get(ending):
            file.write(events)
            file.steps += 1
            if file.steps == self._options.num_steps:
                if ending == "-prefill":
                    self._finish(ending)
                else:
                    self.end()  # more prefill steps may never come

    def _finish(self, ending: str) -> None:
        self._files[ending].finish()
        self.written.append(self._files.pop(ending).path)

    def _fail(self, error: OSError) -> None:
        self.failure = f"The profile could not be written: {error}."
        print(self.failure, file=sys.stderr)
        for file in self._files.values():
            file.discard()
        self._files.clear()
        self.end()
