import subprocess

from tests.support import TOKENLOOM

KEY = "sésame"


def tokenloom(*words, **options):
    return subprocess.run([*TOKENLOOM, *map(str, words)], capture_output=True, text=True, **options)
