import runpy

from tests.support import PROJECT

EXAMPLE = PROJECT / "examples" / "rl_loop.py"


def test_two_steps_of_training_match_fresh_engines(model_dir):
    """The example itself asserts that each update changes the answers, to those of a fresh engine."""
    history = runpy.run_path(EXAMPLE)["train"](
        str(model_dir), steps=2, samples=2, tokens=4, learning_rate=5e-4
    )
    assert len(history) == 2 and 0 < history[0] < 1
