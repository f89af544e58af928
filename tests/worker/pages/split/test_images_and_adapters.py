from tests.frontend.control.helpers import answer, load, open_engine
from tests.frontend.images.pictures import noise, save_tiny
from tests.models.adapters import save_adapter
from tests.worker.pages.split.helpers import new_prompt


def transferred(engine):
    return load(engine)["disaggregation"]["transferred_tokens"]


def test_an_adapters_pages_travel_and_stay_its_own(model, tmp_path):
    save_adapter(model, tmp_path)
    prompt, adapters = new_prompt(), {"lora_paths": {"one": str(tmp_path)}}
    with (
        open_engine(model, **adapters) as plain,
        open_engine(model, disaggregation_mode="both", **adapters) as both,
    ):
        replies = [answer(both, prompt, lora_path=name) for name in ("one", None)]
        assert replies == [answer(plain, prompt, lora_path=name) for name in ("one", None)]
        assert replies[0] != replies[1]
        assert transferred(both) == 2 * 192


def test_the_pages_of_an_image_travel(tmp_path):
    save_tiny(tmp_path)
    prompt, options = "<image>" + "What is this? " * 10, {"image_data": noise(64, 20)}
    settings = {"max_total_tokens": 2048}
    with (
        open_engine(tmp_path, **settings) as plain,
        open_engine(tmp_path, disaggregation_mode="both", **settings) as both,
    ):
        assert answer(both, prompt, **options) == answer(plain, prompt, **options)
        assert transferred(both) >= 64
        assert load(both)["disaggregation"]["recomputed_reqs"] == 0
