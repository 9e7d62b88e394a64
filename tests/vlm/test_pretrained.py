import json
import shutil

import pytest

from oddgrid import UserError
from oddgrid.vlm import open_pretrained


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
