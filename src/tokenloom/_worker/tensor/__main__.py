"""`python -m tokenloom._worker.tensor DESCRIPTOR`: a follower, whose stdin stays open while shard 0 lives."""

import ctypes
import os
import signal
import sys
import threading

_PR_SET_PDEATHSIG = 1


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    if sys.platform == "linux":  # reaches even a process that is stopped, or stuck with the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_with_parent, name="parent-watch", daemon=True).start()

    from tokenloom._worker.tensor.follower import main

    main(int(sys.argv[1]))
