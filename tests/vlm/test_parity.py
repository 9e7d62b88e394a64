"""Our models beside transformers: preprocessing, logits, greedy replies and exports."""

import dataclasses
import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from map_agent.agent import ZoomState, read_contract, zoom_step
from oddgrid.vlm import IMAGE, VLM, ImageOptions, Lora, Message, collate, open_pretrained
from oddgrid.vlm.lora import new_adapters
from oddgrid.vlm.model import part_of
from oddgrid.vlm.peft import write_adapter
from oddgrid.vlm.tensors import write_weights
from oddgrid.vlm.tool_calls import tool_call
from tests.helpers import SMOLVLM, noise_image, noisy_tiny
from tests.vlm.theirs import TURNS, assert_same_model, chat, load_theirs, qwen_inputs, smol_inputs, torch, transformers


def assert_same_qwen(ours, processor, folder):
    prompts = [processor.encode(*turn) for turn in TURNS]
    assert_same_model(ours, prompts, load_theirs(folder), [qwen_inputs(folder, *turn) for turn in TURNS], 8)


@pytest.mark.parametrize("tied", [False, True])
def test_qwen_from_sharded_files_that_transformers_wrote(tmp_path, tied):
    folder = noisy_tiny(tmp_path, tied=tied)
    theirs = load_theirs(folder)
    theirs.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    (folder / "model.safetensors").unlink()
    for file in (tmp_path / "saved").iterdir():
        file.replace(folder / file.name)
    assert len(list(folder.glob("*.safetensors"))) > 2
    pretrained = open_pretrained(folder)
    assert pretrained.config.decoder.tied == tied
    assert_same_qwen(pretrained.model(), pretrained.processor, folder)


def test_a_zoom_by_qwens_tool_in_qwens_own_template(tmp_path):
    trl = importlib.util.find_spec("trl") or pytest.skip("trl has the copy of Qwen3-VL's template")
    folder = noisy_tiny(tmp_path)
    shutil.copy(Path(trl.origin).with_name("chat_templates") / "qwen3_vl.jinja", folder / "chat_template.jinja")
    pretrained, images = open_pretrained(folder), [noise_image(56, 24), noise_image(24, 32, 1)]
    function = {"name": "image_zoom_in_tool", "arguments": {"bbox_2d": [1, 2, 300, 400], "label": "x", "img_idx": 0}}
    state = zoom_step(ZoomState(read_contract("What is there?", (900, 400))), ())[0]
    system, question, said, crop = zoom_step(state, (tool_call(**function),))[1][0].prompt
    messages = [
        {"role": "system", "content": system.text},
        *chat(question.text, images[:1]),
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": [{"type": "image"}]},
    ]
    inputs = qwen_inputs(folder, messages, images, tools=list(map(json.loads, system.tools)))
    sampled = dataclasses.replace(said, tokens=tuple(pretrained.processor.encode_reply(said.text).tolist()))
    prompts = [pretrained.processor.encode((system, question, own, crop), images) for own in (said, sampled)]
    assert_same_model(pretrained.model(), prompts, load_theirs(folder), [inputs] * 2, 4)


@pytest.mark.parametrize("size", [(56, 24), (3, 5), (333, 77), (900, 1201), (12, 20)])
def test_qwen_preprocessing(tiny, size):
    images = [noise_image(*size)]
    theirs = qwen_inputs(tiny.folder, "?", images)["pixel_values"].numpy().reshape(-1, 3, 2, 16)
    ours = collate([tiny.processor.encode("?", images)], tiny.config).images.pixels[0].reshape(-1, 16, 3)
    np.testing.assert_allclose((ours.transpose(0, 2, 1) / 255 - 0.75) / 0.3, theirs[:, :, 0], atol=1e-6)


def test_export_with_merged_adapters_reloads_in_transformers(tiny_folder, tmp_path):
    pretrained = open_pretrained(tiny_folder, ImageOptions(max_pixels=40 * 40))
    config = dataclasses.replace(pretrained.config, lora=Lora(rank=2, alpha=4, vision=True, connector=True))
    random = np.random.default_rng(0)
    adapters = {name: x + np.float32(random.normal(0, 0.05, x.shape)) for name, x in new_adapters(config, 0).items()}
    model = VLM.with_weights(config, pretrained.weights() | adapters)
    pretrained.export(model, tmp_path / "export")
    assert_same_qwen(model, pretrained.processor, tmp_path / "export")


@pytest.mark.parametrize("connector", ["lora", "whole"])
def test_peft_loads_the_adapter(tiny, tmp_path, connector):
    peft = pytest.importorskip("peft")
    config = dataclasses.replace(tiny.config, lora=Lora(rank=2, alpha=4, vision=True, connector=connector == "lora"))
    whole = {
        name: x for name, x in tiny.weights().items() if part_of(name, config) == "connector" and connector == "whole"
    }
    random = np.random.default_rng(0)
    trained = {
        name: x + np.float32(random.normal(0, 0.05, x.shape)) for name, x in (new_adapters(config, 0) | whole).items()
    }
    write_adapter(tmp_path, config, trained, str(tiny.folder))
    theirs = peft.PeftModel.from_pretrained(load_theirs(tiny.folder), tmp_path)
    prompts, inputs = (
        [tiny.processor.encode(*turn) for turn in TURNS],
        [qwen_inputs(tiny.folder, *turn) for turn in TURNS],
    )
    assert_same_model(VLM.with_weights(config, tiny.weights() | trained), prompts, theirs, inputs, 8)


def test_our_sharded_files_reload_in_transformers(tiny, tmp_path):
    tiny.export(tiny.model(), tmp_path / "export")
    (tmp_path / "export" / "model.safetensors").unlink()
    write_weights(tmp_path / "export", tiny.config, tiny.weights(), shard_bytes=200_000)
    assert len(list((tmp_path / "export").glob("*.safetensors"))) > 2
    first, second = (load_theirs(folder).state_dict() for folder in (tiny.folder, tmp_path / "export"))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("size", [(889, 889), (642, 930), (1500, 101)])
def test_smolvlm_preprocessing(size, split):
    pretrained = open_pretrained(SMOLVLM, ImageOptions(split_images=split))
    images = [noise_image(*size)]
    theirs = smol_inputs(pretrained.folder, "Where?", images, do_image_splitting=split)
    ours = pretrained.processor.encode("Where?", images)
    assert ours.tokens.tolist() == theirs["input_ids"][0].tolist()
    pixels = np.stack([tile.pixels for tile in ours.tiles]).transpose(0, 3, 1, 2) / 127.5 - 1
    np.testing.assert_allclose(pixels, theirs["pixel_values"][0], atol=1e-6)


@pytest.mark.parametrize("side", [pytest.param(192, marks=pytest.mark.slow), 256])
def test_smolvlm_holds_a_chat_about_small_images_as_its_export_does_in_transformers(side, tmp_path):
    pretrained = open_pretrained(SMOLVLM, ImageOptions(split_images=False, image_side=side))
    model, images = pretrained.model(), [noise_image(300, 200), noise_image(64, 64, 1)]
    pretrained.export(model, tmp_path / "export")
    assert open_pretrained(tmp_path / "export").config == pretrained.config
    messages = [
        Message("system", "Be brief."),
        Message("user", ("Look at ", IMAGE, " this.")),
        Message("assistant", "Noise."),
        Message("user", (IMAGE, "And this?")),
    ]
    turns = [
        {
            "role": one.role,
            "content": [{"type": "text", "text": p} if p != IMAGE else {"type": "image"} for p in one.parts],
        }
        for one in messages
    ]
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    rendered = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = dict(processor(text=rendered, images=[images], return_tensors="pt"))
    assert inputs["pixel_values"].shape[1:] == (2, 3, side, side)
    prompt = pretrained.processor.encode(messages, images)
    assert_same_model(model, [prompt], load_theirs(tmp_path / "export"), [inputs], 4)


@pytest.mark.slow
def test_smolvlm2_real_weights(shared):
    pretrained = open_pretrained("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", ImageOptions(split_images=False))
    turn = "Describe the image.", [Image.open(shared / "oddgridbench/test_data/image/image_0.png")]
    inputs = smol_inputs(pretrained.folder, *turn, do_image_splitting=False)
    prompt = pretrained.processor.encode(*turn)
    assert_same_model(pretrained.model(), [prompt], load_theirs(pretrained.folder), [inputs], 12)


@pytest.mark.slow
def test_smolvlm_real_weights_and_their_export(shared, tmp_path):
    images = [Image.open(shared / "oddgridbench" / "test_data" / "image" / f"image_{n}.png") for n in (0, 2)]
    turns = [("Which icon differs from the others?", images[:1]), ("Describe the image.", images[1:])]
    pretrained = open_pretrained(SMOLVLM, ImageOptions(split_images=False))
    model, theirs = pretrained.model(), load_theirs(pretrained.folder)
    inputs = [smol_inputs(pretrained.folder, *turn, do_image_splitting=False) for turn in turns]
    assert_same_model(model, [pretrained.processor.encode(*turn) for turn in turns], theirs, inputs, 12)

    pretrained.export(model, tmp_path / "export")
    exported = load_theirs(tmp_path / "export").state_dict()
    assert all(torch.equal(tensor, exported[name]) for name, tensor in theirs.state_dict().items())
    assert smol_inputs(tmp_path / "export", *turns[0])["pixel_values"].shape[1] == 1
