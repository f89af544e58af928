"""The worker as its parent sees it: a subprocess with a socket and a pipe."""

import contextlib
import signal
import subprocess
import sys
import tempfile

import msgspec
import pytest
import zmq

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import FlushCache
from tokenloom._protocol.worker import (
    Abort,
    Call,
    CallResult,
    Failed,
    FromWorker,
    Grammar,
    Loading,
    Ready,
    Sampling,
    Submit,
)

PATIENCE_SECONDS = 120  # only turns a hang into a failure


class Worker:
    def __init__(self, process, socket):
        self.process = process
        self._socket = socket

    def send(self, message):
        self._socket.send(msgspec.msgpack.encode(message))

    def submit(self, id, max_new_tokens, **sampling):
        sampling = Sampling(seed=0, **sampling)
        self.send(Submit(id=id, prompt=[10, 11, 12], max_new_tokens=max_new_tokens, sampling=sampling))

    def receive(self):
        assert self._socket.poll(PATIENCE_SECONDS * 1000)
        return msgspec.msgpack.decode(self._socket.recv(), type=FromWorker)

    def wait_for(self, kind):
        while not isinstance(message := self.receive(), kind):
            assert not isinstance(message, Failed), message
        return message

    def outputs_until_finish(self):
        outputs = self.receive().outputs
        while not outputs[-1].finish:
            outputs += self.receive().outputs
        return outputs


@contextlib.contextmanager
def start_worker(model_path, **config):
    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        address = f"ipc://{folder}/worker"
        socket.setsockopt(zmq.LINGER, 0)
        socket.bind(address)
        process = subprocess.Popen(
            [sys.executable, "-m", "tokenloom._worker", address], stdin=subprocess.PIPE
        )
        try:
            process.stdin.write(
                msgspec.json.encode(EngineConfig(model_path=str(model_path), **config)) + b"\n"
            )
            process.stdin.flush()
            yield Worker(process, socket)
        finally:
            process.stdin.close()
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def worker(model_dir):
    with start_worker(model_dir, max_total_tokens=4096) as started:
        assert started.wait_for(Ready).max_sequence_tokens == 4096
        yield started


def test_it_streams_a_token_a_step_and_ignores_ctrl_c(worker):
    worker.process.send_signal(signal.SIGINT)
    worker.submit(1, 3)
    outputs = worker.outputs_until_finish()
    assert [len(output.tokens) for output in outputs] == [1, 1, 1]
    assert [output.cached_tokens is not None for output in outputs] == [True, False, False]
    assert outputs[-1].timings.decode > 0


def test_flush_is_refused_until_the_running_request_is_aborted(worker):
    worker.submit(2, 4000)
    worker.send(Call(1, FlushCache()))
    assert "not flushed" in worker.wait_for(CallResult).error
    worker.send(Abort([2]))
    assert worker.outputs_until_finish()[-1].finish.type == "abort"
    worker.send(Call(2, FlushCache()))
    assert worker.receive() == CallResult(2, [None])


def test_a_compiled_grammar_wakes_it(worker):
    worker.submit(3, 9, grammar=Grammar("regex", "yes|no"))
    assert worker.outputs_until_finish()[-1].finish.type == "stop"


def test_a_value_of_the_wrong_type_fails_only_its_request(worker):
    worker.submit(4, 1, custom_params={1: 2})
    [output] = worker.outputs_until_finish()
    assert (output.id, output.finish.status) == (4, 400)
    worker.submit(5, 1)
    assert worker.outputs_until_finish()[-1].finish.type == "length"


@pytest.mark.parametrize("moment", [Loading, Ready])
def test_it_exits_when_its_parent_lets_go(model_dir, moment):
    with start_worker(model_dir) as worker:
        worker.wait_for(moment)
        worker.process.stdin.close()
        assert worker.process.wait(PATIENCE_SECONDS) == 0


def test_it_says_why_it_cannot_start(model_dir):
    with start_worker(model_dir, chunked_prefill_size=0) as worker:
        assert "chunked_prefill_size" in worker.wait_for(Failed).message
        assert worker.process.wait(PATIENCE_SECONDS) == 1


def test_its_start_waits_for_no_module_that_only_a_feature_needs():
    code = "import sys, tokenloom._worker.process; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"hashlib", "logging", "llguidance", "tokenloom._worker.pages.transfers"} & set(imported)
