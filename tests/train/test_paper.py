"""The `paper` preset, on Qwen3-VL-4B's own config, tokenizer and template with its widths and depths shrunk."""

import json
import shutil

import pytest

from oddgrid.bench import Generated, prompts
from oddgrid.cli import train
from oddgrid.io.image_file import decode_image
from oddgrid.rollout import JaxModel, Request
from oddgrid.vlm import open_pretrained
from tests.helpers import read_rows, write_icons
from tests.vlm.test_parity import load_theirs, qwen_inputs, torch, transformers


def shrunken(published, folder):
    shutil.copytree(published, folder)
    stored = json.loads((folder / "config.json").read_text())
    stored["text_config"] |= {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "initializer_range": 0.3,
    }
    stored["text_config"] |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    stored["vision_config"] |= {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 16, "num_heads": 1}
    stored["vision_config"] |= {"depth": 2, "deepstack_visual_indexes": [0]}
    generation = (folder / "generation_config.json").read_text()
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(transformers.Qwen3VLConfig(**stored))
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").write_text(generation)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.slow
def test_it_trains_and_transformers_gives_the_exports_replies(shared, tmp_path):
    base, icons = shrunken(shared / "checkpoints/qwen3-vl-4b", tmp_path / "base"), write_icons(tmp_path / "icons")
    keys = {"model.name": base, "grpo.prompts": 8, "grpo.steps": 1, "grpo.max_reply_tokens": 4, "parallel.buckets": 1}
    keys |= {"task.icons": icons, "task.train_images": 14, "task.validation_images": 4}
    keys |= {"task.ranges.grid": (5, 5)}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    train.main(["--config=configs/grpo_curriculum.py:paper", f"--workdir={tmp_path}/run", *flags])
    row = read_rows(tmp_path / "run/metrics.jsonl")[0]
    assert row["cut_off"] == 1 and row["sampler_gap"] < 0.05 and row["skipped_updates"] == 0

    export = tmp_path / "run/export"
    theirs, before = load_theirs(export), load_theirs(base).state_dict()
    assert any(not torch.equal(weight, before[name]) for name, weight in theirs.state_dict().items())
    samples = [Generated(icons=icons, counts={"test": 2}).sample("test", index) for index in range(2)]
    asked = [(prompts.question(record, prompts.template("short")), [decode_image(png)]) for record, png in samples]
    ours = JaxModel.load(open_pretrained(export), "").answer([Request(text, tuple(own), 12) for text, own in asked])
    for reply, (text, images) in zip(ours, asked, strict=True):
        inputs = qwen_inputs(export, text, images)
        out = theirs.generate(**inputs, max_new_tokens=12, do_sample=False, repetition_penalty=1.0)
        assert reply.prompt_tokens == inputs["input_ids"].shape[1] > 256
        assert list(reply.tokens) == out[0, reply.prompt_tokens :].tolist()
