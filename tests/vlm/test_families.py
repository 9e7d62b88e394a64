"""Qwen3.5, Qwen2.5-VL and InternVL3.5 beside transformers, from checkpoints that it wrote with random weights."""

import dataclasses
import functools
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from oddgrid import UserError
from oddgrid.vlm import IMAGE, VLM, Lora, Message, open_pretrained
from oddgrid.vlm.lora import new_adapters
from oddgrid.vlm.peft import write_adapter
from oddgrid.vlm.tool_calls import read_tool_call, tool_call
from tests.helpers import noise_image
from tests.vlm.theirs import TURNS, assert_same_model, chat, load_theirs, qwen_inputs, torch, transformers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
SPECIAL += ["<|video_pad|>", "<img>", "</img>", "<IMG_CONTEXT>"]
IDS = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}
TEXT = {"vocab_size": 288, "hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 4, "eos_token_id": 0}
TEXT |= {"num_key_value_heads": 2}
VISION = {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 48, "num_heads": 2}
INTERN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<IMG_CONTEXT>\n' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FAMILIES = ["qwen3.5-0.8b", "qwen2.5-vl", "internvl"]


def shrunk(name, published):
    """The config, the image settings and the chat template."""
    if name == "internvl":  # None of its files could be had.
        vision = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "num_hidden_layers": 2}
        vision |= {"image_size": [56, 56], "attention_bias": True}
        text = TEXT | {"model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 16}
        config = {"model_type": name, "text_config": text, "vision_config": vision, "image_token_id": 9}
        images = transformers.GotOcr2ImageProcessorPil(size={"height": 56, "width": 56}).to_dict()
        return config | {"tie_word_embeddings": False}, images, INTERN_TEMPLATE
    config, images = (json.loads((published / name / f"{own}config.json").read_text()) for own in ("", "preprocessor_"))
    if name == "qwen2.5-vl":
        config |= TEXT | {"num_hidden_layers": 2, "rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}
        config["vision_config"] |= VISION | {"depth": 3, "fullatt_block_indexes": [1]}
        template = json.loads((published / name / "chat_template.json").read_text())["chat_template"]
        return config | IDS | {"bos_token_id": 0}, images, template
    text = config["text_config"]
    text |= TEXT | {"num_hidden_layers": 8, "layer_types": text["layer_types"][:8], "head_dim": 32}
    text |= {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    text["rope_parameters"]["mrope_section"] = [2, 1, 1]
    config["vision_config"] |= VISION | {"depth": 2, "num_position_embeddings": 25}
    images["size"]["shortest_edge"] = 4096
    return config | IDS, images, (published / name / "chat_template.jinja").read_text()


@pytest.fixture(scope="module")
def checkpoint(shared, tmp_path_factory):
    @functools.cache
    def write(name):
        folder, (config, images, template) = tmp_path_factory.mktemp("family"), shrunk(name, shared / "checkpoints")
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**config))
        for key, parameter in model.float().named_parameters():
            parameter.data += 0.1 * torch.randn_like(parameter) - 4 * key.endswith("A_log")  # A long memory.
        model.generation_config = transformers.GenerationConfig(eos_token_id=[2, 0], pad_token_id=0)
        model.save_pretrained(folder)
        if name != "internvl":  # Transformers rewrites it in its newest form, which the export's test covers.
            shutil.copy(folder / "config.json", folder / "rewritten.json")
            (folder / "config.json").write_text(json.dumps(config))
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({own: n for n, own in enumerate(SPECIAL + sorted(alphabet))}, [])
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(SPECIAL)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
        return folder

    return write


def intern_inputs(folder, text, images):
    """What InternVLProcessor does; it cannot be loaded without torchvision."""
    tokenizer, inputs = transformers.AutoTokenizer.from_pretrained(folder), {}
    rendered = tokenizer.apply_chat_template(chat(text, images), tokenize=False, add_generation_prompt=True)
    if images:
        processor = transformers.GotOcr2ImageProcessorPil.from_pretrained(folder)
        inputs = dict(processor(images, crop_to_patches=True, return_tensors="pt"))
        for tiles in inputs.pop("num_patches"):
            rendered = rendered.replace("<IMG_CONTEXT>", f"<img>{'@' * 4 * int(tiles)}</img>", 1)
    ids = tokenizer(rendered.replace("@", "<IMG_CONTEXT>"), return_tensors="pt").input_ids
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def assert_same(name, ours, processor, theirs, folder):
    inputs = [(intern_inputs if name == "internvl" else qwen_inputs)(folder, *turn) for turn in TURNS]
    assert_same_model(ours, [processor.encode(*turn) for turn in TURNS], theirs, inputs, 8)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_same_tokens_logits_and_replies(checkpoint, name):
    pretrained = open_pretrained(folder := checkpoint(name))
    assert_same(name, pretrained.model(), pretrained.processor, load_theirs(folder), folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_and_an_adapter_hold_the_same_weights_there_and_here(checkpoint, name, tmp_path):
    peft, pretrained = pytest.importorskip("peft"), open_pretrained(folder := checkpoint(name))
    config = dataclasses.replace(pretrained.config, lora=Lora(rank=2, alpha=4, vision=True, connector=True))
    random = np.random.default_rng(0)
    trained = {key: x + np.float32(random.normal(0, 0.05, x.shape)) for key, x in new_adapters(config, 0).items()}
    pretrained.export(VLM.with_weights(config, pretrained.weights() | trained), tmp_path / "export")
    write_adapter(tmp_path, config, trained, str(folder))
    merged = peft.PeftModel.from_pretrained(load_theirs(folder), tmp_path).merge_and_unload()
    torch.testing.assert_close(load_theirs(tmp_path / "export").state_dict(), merged.state_dict())
    if name != "internvl":
        shutil.copy(folder / "rewritten.json", tmp_path / "export/config.json")
    exported, adapted = open_pretrained(tmp_path / "export"), open_pretrained(tmp_path).weights()
    assert exported.config == pretrained.config
    assert all(np.allclose(weight, adapted[key], atol=1e-6) for key, weight in exported.weights().items())


@pytest.mark.slow
def test_qwen3_5_has_its_own_tool_calls_and_keeps_the_thoughts_that_were_sampled(checkpoint):
    folder, images = checkpoint("qwen3.5-0.8b"), [noise_image(56, 24), noise_image(24, 32, 1)]
    pretrained, tool = open_pretrained(folder), {"type": "function", "function": {"name": "zoom"}}
    function = {"name": "zoom", "arguments": {"bbox_2d": [1, 2, 300, 400], "label": "a car", "img_idx": 0}}
    opening = Message("system", "Look.", tools=(json.dumps(tool),)), Message("user", (IMAGE, "What?"))
    messages = [{"role": "system", "content": "Look."}, *chat("What?", images[:1])]
    messages += [{"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}]
    inputs = qwen_inputs(folder, [*messages, {"role": "tool", "content": [{"type": "image"}]}], images, tools=[tool])
    tokens = pretrained.processor.encode_reply(tool_call(**function))
    assert read_tool_call(pretrained.processor.decode(tokens)) == tuple(function.values())
    for own in ((), tuple(tokens.tolist())):
        prompt = pretrained.processor.encode(
            (*opening, Message("assistant", tool_call(**function), own), Message("tool", (IMAGE,))), images
        )
        assert prompt.tokens.tolist() == inputs["input_ids"][0].tolist()
    assert_same_model(pretrained.model(), [prompt], load_theirs(folder), [inputs], 4)

    with pytest.raises(UserError, match="thinking is off"):
        pretrained.processor.encode_reply("<think>Hm.</think>So.")
    processor, question = pretrained.thinking(True).processor, Message("user", "Why?")
    thought = processor.encode_reply("<think>\nHm.\n</think>\n\nSo.")
    later = processor.encode((question, Message("assistant", "So.", tuple(thought.tolist())), Message("user", "And?")))
    assert (
        processor.decode(later.tokens)
        == "user\nWhy?\nassistant\n<think>\nHm.\n</think>\n\nSo.\nuser\nAnd?\nassistant\n<think>\n"
    )


def test_qwen3_5s_export_keeps_its_draft_layers_and_its_choice_of_thinking(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3.5-0.8b"), tmp_path / "base")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors") | {"mtp.fc.weight": np.float32([[1, 2]])}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    pretrained = open_pretrained(folder).thinking(True)
    pretrained.export(pretrained.model(), tmp_path / "export")
    assert safetensors.numpy.load_file(tmp_path / "export/model.safetensors")["mtp.fc.weight"].tolist() == [[1, 2]]
    exported = open_pretrained(tmp_path / "export")
    assert (exported.processor.prefill, exported.thinking(False).processor.prefill) == ("<think>\n", "")
    assert exported.config.stop_tokens == (2, 0)
    with pytest.raises(UserError, match="no switch for thinking"):
        open_pretrained(checkpoint("internvl")).thinking(True)
