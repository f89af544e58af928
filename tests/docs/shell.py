"""Runs an example's commands, with free loopback ports in place of those that it shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx

from tests.api.router.launcher import free_ports, grpc_url, start_router
from tests.support import start_server

_ADDRESS = re.compile(r"(?:://|(?=localhost:|\d+\.\d+\.\d+\.\d+:))([\w.-]+)(?::(\d+))?")

# A later flag wins, so these cut a measurement short.
_SHORTENED = {
    "tokenloom bench": "--requests 2 --prompt-words 4 --max-tokens 4",
    "tokenloom verify": "--num-prompts 1 --crowd 1 --rounds 1 --max-tokens 2",
    "tokenloom chat": "--max-tokens 8",
    "tokenloom batch": "--max-tokens 8",
}


def port_of(url):
    return url.rpartition(":")[2]


class Shell:
    def __init__(self, stack, find_port):
        """`find_port` gives the port of a server that the example expects and does not start."""
        self._stack = stack
        self._find_port = find_port
        self._ports = {}  # as shown, to as used
        self._variables = {}

    def redirect(self, text):
        """Points every address at a server of this test, and fails on one that it cannot."""

        def replace(found):
            host, port = found.groups()
            assert host in ("127.0.0.1", "localhost") and port, f"an example may not reach {found[0]}"
            return found[0].replace(port, self._ports.get(port) or self._find_port(port))

        return _ADDRESS.sub(replace, text)

    def run(self, command):
        if assigned := re.fullmatch(r'(\w+)="(.*)"', command):
            self._variables[assigned[1]] = assigned[2]
            return
        command = re.sub(r"\$(\w+)", lambda found: self._variables.get(found[1], found[0]), command)
        if command.startswith("tokenloom serve "):
            self._serve(command)
        elif command.startswith("python -m smg.launch_router "):
            self._route(command)
        else:
            shortened = _SHORTENED.get(" ".join(command.split()[:2]), "")
            command = re.sub(r"^curl ", "curl --fail-with-body --noproxy '*' ", self.redirect(command))
            run_to_end(["bash", "-o", "pipefail", "-c", f"{command} {shortened}"])

    def _serve(self, command):
        flags = shlex.split(command)[2:]
        model = _take(flags, "--model-path") or flags.pop(0)
        shown = _take(flags, "--port") or "30000"
        assert _take(flags, "--host") in (None, "127.0.0.1"), "an example listens only on loopback"
        for index, flag in enumerate(flags):
            if flag.endswith("-port"):
                (free,) = free_ports(1)
                self._ports[flags[index + 1]] = str(free)
                flags[index + 1] = str(free)
            elif flag.endswith("-endpoint"):
                flags[index + 1] = self.redirect(flags[index + 1])
        server = self._stack.enter_context(start_server(*flags, model=model))
        self._ports[shown] = port_of(server.url)
        probe = "health" if "--grpc-mode" in flags else "health_generate"
        httpx.get(f"{server.url}/{probe}", timeout=60, trust_env=False).raise_for_status()

    def _route(self, command):
        flags = shlex.split(self.redirect(command))[3:]
        for own in ("--host", "--port", "--prometheus-host"):  # the launcher keeps these on loopback
            _take(flags, own)
        flags = [self._ports.get(flag, flag) for flag in flags]
        with start_router(*flags, workers=sum("://" in flag for flag in flags)) as router:
            model = httpx.get(f"{router.url}/v1/models", trust_env=False).json()["data"][0]["id"]
            body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
            url = f"{router.url}/v1/chat/completions"
            httpx.post(url, json=body, timeout=60, trust_env=False).raise_for_status()


def run_to_end(arguments):
    """Someone at the keyboard types one line."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        arguments, input="Hello\n", capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"


def ports_of(server):
    return port_of(server.url), port_of(grpc_url(server))


def _take(flags, name):
    """Removes a flag, and returns its value."""
    if name not in flags:
        return None
    index = flags.index(name)
    del flags[index]
    return flags.pop(index)
