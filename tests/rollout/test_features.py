from oddgrid.rollout import JaxModel
from oddgrid.vlm.catalogue import known_config


def test_on_a_card_the_store_of_features_holds_several_of_the_largest_overviews(tiny, monkeypatch):
    monkeypatch.setattr("oddgrid.distributed.chips.memory", lambda device: 22 * 10**9)
    config = known_config("Qwen/Qwen3-VL-8B-Instruct")
    overview = 16_384 * (1 + len(config.vision.deepstack)) * config.decoder.width * 2
    assert JaxModel.load(tiny, "tiny")._features._known.maxsize // overview == 5
