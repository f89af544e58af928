import runpy
import sys

from tests.api.dialects.clients import stay_on_loopback

stay_on_loopback()
runpy.run_module(f"tests.api.dialects.clients.with_{sys.argv[1]}")
