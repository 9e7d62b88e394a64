"""Qwen3.5, 3.6 and 3.8, dense sizes: Qwen3-VL's tower without DeepStack, and a decoder that is mostly DeltaNet."""

import dataclasses

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.vlm import qwen3_vl
from oddgrid.vlm.config import DeltaConfig, ModelConfig
from oddgrid.vlm.family import Bare, read_decoder, rope_settings
from oddgrid.vlm.known_settings import Known
from oddgrid.vlm.qwen3_vl import QWEN3_VL

_OWN_KEYS = Known(
    {"layer_types", "full_attention_interval", "partial_rotary_factor", "mamba_ssm_dtype", "linear_conv_kernel_dim"}
    | {"linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads"}
    | {"mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"},
    {"attn_output_gate": True, "mlp_only_layers": [], "output_gate_type": "swish"},
)


def _read_config(stored: Json) -> ModelConfig:
    text = stored["text_config"]
    Known({"text_config", "vision_config"}, {"language_model_only": False}).check(stored, "")
    rope, layers = dict(rope_settings(text)), text["num_hidden_layers"]
    rotated = rope.pop("partial_rotary_factor", text.get("partial_rotary_factor", 0.25))
    kinds = text.get("layer_types") or []
    run = kinds.index("full_attention") if "full_attention" in kinds else text.get("full_attention_interval", 4) - 1
    in_turn = [*["linear_attention"] * run, "full_attention"] * (layers // (run + 1))
    require(
        run and len(in_turn) == layers and kinds in ([], in_turn),
        "text_config.layer_types must repeat some linear_attention layers and then one full_attention",
    )
    delta = DeltaConfig(
        run=run,
        heads=text["linear_num_value_heads"],
        key_heads=text["linear_num_key_heads"],
        key_width=text["linear_key_head_dim"],
        value_width=text["linear_value_head_dim"],
        taps=text["linear_conv_kernel_dim"],
    )
    decoder = read_decoder(
        _OWN_KEYS.others(text, "text_config.") | {"rope_parameters": rope},
        tied=stored.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        default_rope_base=10_000,
        qk_norm=True,
        mrope_sections=tuple(rope.get("mrope_section", (11, 11, 10))),
        rotated_share=rotated,
        gated_attention=True,
        norms_add_one=True,
        delta=delta,
    )
    vision = qwen3_vl.read_vision(stored["vision_config"] | {"deepstack_visual_indexes": []})
    return ModelConfig("qwen3_5", decoder, vision, placeholders=(stored["image_token_id"], stored["video_token_id"]))


_LAYER = "model.language_model.layers.{}"
_DELTA = {"qkv": "in_proj_qkv", "gate": "in_proj_z", "forget": "in_proj_a", "write": "in_proj_b", "out": "out_proj"}
_DELTA |= {"convolution": "conv1d", "norm": "norm"}

QWEN3_5 = dataclasses.replace(
    QWEN3_VL,
    read_config=_read_config,
    turn_end="<|im_end|>",
    untrained=("mtp.",),
    names={
        **QWEN3_VL.names,
        **{f"decoder.delta_layers.delta.{ours}": f"{_LAYER}.linear_attn.{theirs}" for ours, theirs in _DELTA.items()},
        "decoder.delta_layers.delta.log_rate": Bare(f"{_LAYER}.linear_attn.A_log"),
        "decoder.delta_layers.delta.forget_bias": Bare(f"{_LAYER}.linear_attn.dt_bias"),
        **{
            f"decoder.delta_layers.{name}": QWEN3_VL.names[f"decoder.layers.{name}"]
            for name in ("attention_norm", "mlp_norm", "gate", "up", "down")
        },
    },
)
