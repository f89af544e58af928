"""`python -m tokenloom._worker ADDRESS`, with one line of JSON `EngineConfig` on a stdin that stays open."""

import gc
import os
import signal
import sys

if __name__ == "__main__":
    # Ctrl-C reaches the whole process group, and it is the parent that decides what happens then.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # numpy's BLAS would start a thread for each core on import, and the worker never calls it.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"

    gc.disable()  # collections would take a tenth of the imports' time, and find next to nothing
    from tokenloom._worker.process import main

    gc.freeze()
    gc.enable()
    main(sys.argv[1])
