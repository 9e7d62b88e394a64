"""Writes SmolVLM for llama.cpp, in float32. Its packages come without its converter."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.numpy

from oddgrid.vlm import Pretrained


def write_gguf(smolvlm: Pretrained, model: Path, projector: Path) -> None:
    tensors = {
        name: np.float32(x) for name, x in safetensors.numpy.load_file(smolvlm.folder / "model.safetensors").items()
    }
    of_decoder = {name: x for name, x in tensors.items() if name.startswith(("model.text_model.", "lm_head."))}
    _write_decoder(smolvlm, {name.replace("text_model.", ""): x for name, x in of_decoder.items()}, model)
    _write_tower(smolvlm, {name: x for name, x in tensors.items() if name not in of_decoder}, projector)


def _write_decoder(smolvlm: Pretrained, tensors: dict[str, Any], path: Path) -> None:
    decoder, writer = smolvlm.config.decoder, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_block_count(decoder.layers)
    writer.add_embedding_length(decoder.width)
    writer.add_feed_forward_length(decoder.mlp_width)
    writer.add_head_count(decoder.heads)
    writer.add_head_count_kv(decoder.key_heads)
    writer.add_rope_freq_base(decoder.rope_base)
    writer.add_layer_norm_rms_eps(decoder.norm_epsilon)

    stored = json.loads((smolvlm.folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in stored["added_tokens"]}
    texts = {number: text for text, number in stored["model"]["vocab"].items()} | added
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts[number] for number in range(decoder.vocabulary)])
    writer.add_token_types([gguf.TokenType.CONTROL if n in added else gguf.TokenType.NORMAL for n in range(len(texts))])
    gguf.SpecialVocab(smolvlm.folder, load_merges=True).add_to_gguf(writer)

    for name, x in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its rotary pairs are neighbours, and not halves.
            tensors[name] = x.reshape(-1, 2, decoder.head_width // 2, decoder.width).swapaxes(1, 2).reshape(x.shape)
    _finish(writer, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, decoder.layers), tensors)


def _write_tower(smolvlm: Pretrained, tensors: dict[str, Any], path: Path) -> None:
    vision, writer = smolvlm.config.vision, gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(vision.tile)
    writer.add_vision_patch_size(vision.patch)
    writer.add_vision_embedding_length(vision.width)
    writer.add_vision_feed_forward_length(vision.mlp_width)
    writer.add_vision_projection_dim(smolvlm.config.decoder.width)
    writer.add_vision_block_count(vision.layers)
    writer.add_vision_head_count(vision.heads)
    writer.add_vision_attention_layernorm_eps(vision.norm_epsilon)
    writer.add_vision_projector_scale_factor(vision.merge)
    writer.add_vision_image_mean(list(vision.mean))
    writer.add_vision_image_std(list(vision.std))
    _finish(writer, gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision.layers), tensors)


def _finish(writer: gguf.GGUFWriter, names: Any, tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
