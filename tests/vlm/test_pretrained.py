import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from oddgrid import UserError
from oddgrid.vlm import Lora, TinySize, create_tiny, open_pretrained
from oddgrid.vlm.lora import merge_lora, new_adapters
from oddgrid.vlm.peft import write_adapter


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "my model")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_older_files_keep_rope_settings_elsewhere(folder, tiny):
    def older(config):
        rope = config["text_config"].pop("rope_parameters")
        config["text_config"] |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}

    edit_config(folder, older)
    assert open_pretrained(folder).config == tiny.config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(model_type="qwen3_vl_moe"), "of type 'qwen3_vl_moe'"),
        (lambda config: config.update(quantization_config={}), "quantised"),
        (lambda config: config["text_config"].pop("vocab_size"), "lack the key 'vocab_size'"),
        (lambda config: config["text_config"].update(num_hidden_layers=4), r"lack the tensor .*layers\.3"),
        (lambda config: config["text_config"].update(intermediate_size=7), "does not fit config.json"),
        (lambda config: config["text_config"].update(sliding_window=64), "text_config.sliding_window is a setting"),
        (lambda config: config["vision_config"].update(in_channels=4), "in_channels is 4, and only 3"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused(folder, change, message):
    edit_config(folder, change)
    with pytest.raises(UserError, match=message):
        open_pretrained(folder).weights()


def test_truncated_weights_are_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors: not a readable"):
        open_pretrained(folder).weights()


def test_an_export_never_overwrites(tiny, folder):
    with pytest.raises(UserError, match="not empty"):
        tiny.export(tiny.model(), folder)


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(tensors | change(tensors), folder / "model.safetensors")


def test_a_tensor_that_is_not_used_is_refused(folder):
    edit_tensors(folder, lambda _: {"model.language_model.layers.0.self_attn.q_proj.bias": np.ones(48, np.float32)})
    with pytest.raises(UserError, match=r"1 tensor.s., such as .*q_proj\.bias"):
        open_pretrained(folder)


def test_a_head_of_its_own_unties_a_model_and_its_export(folder, tiny, tmp_path):
    edit_config(folder, lambda config: config.update(tie_word_embeddings=True))
    opened = open_pretrained(folder)
    assert opened.config == tiny.config
    opened.export(opened.model(), tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"] is False
    edit_tensors(folder, lambda own: {"lm_head.weight": own["model.language_model.embed_tokens.weight"]})
    assert open_pretrained(folder).config.decoder.tied


def test_a_stale_index_gives_way_to_a_whole_file_or_is_named(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model-1.safetensors"}}))
    assert open_pretrained(folder).weights()
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"index\.json lists model-1\.safetensors, which is not there"):
        open_pretrained(folder)


@pytest.mark.parametrize("is_beside", [False, True])
def test_an_adapter_is_merged_into_its_base(folder, tiny, tmp_path, is_beside):
    config, random = dataclasses.replace(tiny.config, lora=Lora(2, 6.0, vision=True)), np.random.default_rng(0)
    trained = {name: np.float32(random.normal(size=x.shape)) for name, x in new_adapters(config, 0).items()}
    trained["tower.merger.up.bias"] = np.float32(tiny.weights()["tower.merger.up.bias"]) + 1
    (place := folder if is_beside else tmp_path / "tuned").mkdir(exist_ok=True)
    write_adapter(place, config, trained, "gone" if is_beside else folder.name)
    expected, opened = merge_lora(config, tiny.weights() | trained), open_pretrained(place)
    for name, weight in opened.weights().items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-5, err_msg=name)
    assert opened.fingerprint() != tiny.fingerprint() and "adapter_config.json" not in opened.exported_files()
    stored = json.loads((place / "adapter_config.json").read_text())
    (place / "adapter_config.json").write_text(json.dumps(stored | {"use_dora": True}))
    with pytest.raises(UserError, match="use_dora is True"):
        open_pretrained(place)


def test_an_adapters_embedding_leaves_a_tied_head_alone_and_its_processor_comes_first(tmp_path):
    create_tiny(folder := tmp_path / "base", ["Hi"], TinySize(width=16, layers=1, vision_layers=1, heads=2))
    stored, weights = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    stored["tie_word_embeddings"] = stored["text_config"]["tie_word_embeddings"] = True
    (folder / "config.json").write_text(json.dumps(stored))
    safetensors.numpy.save_file(
        {k: v for k, v in safetensors.numpy.load_file(weights).items() if "lm_head" not in k}, weights
    )
    tiny = open_pretrained(folder)
    config, before = dataclasses.replace(tiny.config, lora=Lora(2, 6.0)), tiny.weights()["decoder.embedding"]
    (place := tmp_path / "tuned").mkdir()
    write_adapter(place, config, new_adapters(config, 0) | {"decoder.embedding": before + 1}, str(folder))
    assert open_pretrained(place).config.decoder.tied
    tensors = safetensors.numpy.load_file(place / "adapter_model.safetensors")
    del tensors["base_model.model.lm_head.weight"]
    safetensors.numpy.save_file(tensors, place / "adapter_model.safetensors")
    template = (folder / "chat_template.jinja").read_text()
    (place / "chat_template.json").write_text(json.dumps({"chat_template": "Well, " * 9 + template}))
    opened = open_pretrained(place)
    assert not opened.config.decoder.tied and np.allclose(opened.weights()["decoder.embedding"], before + 1)
    assert opened.processor.measure("Hi", []).tokens > tiny.processor.measure("Hi", []).tokens
