"""`python -m tokenloom._worker ADDRESS`, with one line of JSON `EngineConfig` on a stdin that stays open."""

import os
import signal
import sys

if __name__ == "__main__":
    # Ctrl-C reaches the whole process group, and it is the parent that decides what happens then.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # numpy's BLAS would start a thread for each core on import, and the worker never calls it.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"

    from tokenloom._worker.process import main

    main(sys.argv[1])
