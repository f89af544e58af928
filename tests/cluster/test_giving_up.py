"""What a server does when a model's worker cannot be restarted."""

from tests.cluster.helpers import serving, workers_of
from tests.support import copy_model, wait_until

ASK = {"prompt": "Hi", "max_tokens": 1}


def test_a_server_that_can_never_serve_again_exits_with_the_cause(model, loading):
    with serving(model) as (server, http):
        (loading / "refuse").touch()
        workers_of(server)[0].kill()
        assert http.post("/v1/completions", json=ASK).status_code == 503
        assert server.process.wait(60) == 1
        assert "cannot go on. No worker can be restarted" in server.log().splitlines()[-1]


def test_with_several_models_it_exits_only_when_all_have_failed(model, loading, tmp_path):
    other = copy_model(model, tmp_path / "other", {})
    with serving(model, "--port", 0, other) as (server, http):
        (loading / "refuse").touch()
        first, second = workers_of(server)
        first.kill()
        wait_until(lambda: f"{model}: failed" in http.get("/health").text, "it is given up")
        assert http.post("/v1/completions", json=ASK).json()["model"] == str(other)
        second.kill()
        assert server.process.wait(60) == 1 and "No model can be served" in server.log().splitlines()[-1]
