"""Refuses a checkpoint whose config has a setting that we would not follow, since the model would silently differ."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from oddgrid.io.errors import require
from oddgrid.io.files import Json

# These describe the file, training or generation. None changes what the layers compute.
_INERT = {
    *("architectures", "auto_map", "model_type", "transformers_version", "transformers.js_config", "unsloth_fixed"),
    *("unsloth_version", "dtype", "torch_dtype", "use_bfloat16", "use_cache", "torchscript", "tf_legacy_loss"),
    *("initializer_range", "attention_dropout", "neftune_noise_alpha", "pretraining_tp", "gradient_checkpointing"),
    *("id2label", "label2id", "problem_type", "is_decoder", "chunk_size_feed_forward", "return_dict", "model_name"),
    *("output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate", "tie_encoder_decoder"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "max_length", "min_length", "early_stopping"),
    *("num_beams", "num_beam_groups", "num_return_sequences", "diversity_penalty", "length_penalty"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "remove_invalid_values"),
    *("max_position_embeddings", "tie_word_embeddings", "vocab_size", "hidden_size", "attn_implementation"),
    *("keys_to_ignore_at_inference", "processor_class", "image_processor_type", "do_pad", "data_format", "device"),
    *("use_reentrant_checkpointing", "debug", "ep_size", "micro_forward", "skip_checkpoint"),
}
_FIXED = {"add_cross_attention": False, "is_encoder_decoder": False, "pruned_heads": {}}


@dataclass(frozen=True)
class Known:
    """The keys of one section of a config."""

    any_value: Collection[str] = ()  # Those that are read, or that transformers ignores too.
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Those for which only one value is supported.

    def check(self, stored: Json, place: str) -> None:
        """`place` opens each key in messages."""
        for key, value in stored.items():
            if value is None or key in self.any_value or key in _INERT or key.startswith("_"):
                continue
            if key in (fixed := _FIXED | dict(self.fixed)):
                require(value == fixed[key], f"{place}{key} is {value!r:.60}, and only {fixed[key]!r} is supported")
            else:
                require(
                    key.endswith(("_token_id", "_token_index")),
                    f"{place}{key} is a setting that oddgrid does not know. If it does not change the model, delete it",
                )

    def others(self, stored: Json, place: str) -> Json:
        """Checks the keys that are named here, and leaves the rest for another check."""
        others = {key: value for key, value in stored.items() if key not in self.any_value and key not in self.fixed}
        self.check({key: value for key, value in stored.items() if key not in others}, place)
        return others


DECODER = Known(
    {"intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"}
    | {"rms_norm_eps", "rope_parameters", "rope_scaling", "rope_theta", "is_llama_config", "perceiver_config"}
    | {"pixel_shuffle_factor", "layer_types", "max_window_layers"},
    {"hidden_act": "silu"}
    | dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window", "qk_layer_norms", "use_resampler"), False)
    | {"rope_interleaved": False, "partial_rotary_factor": 1},
)
ROPE = Known(
    {"rope_type", "type", "rope_theta", "mrope_section"}, {"mrope_interleaved": True, "partial_rotary_factor": 1}
)
IMAGES = Known(
    {"image_mean", "image_std", "size", "resample", "min_pixels", "max_pixels", "max_image_size", "do_image_splitting"}
    | {"patch_size", "merge_size", "temporal_patch_size", "do_convert_rgb", "default_to_square", "return_row_col_info"}
    | {"video_sampling", "crop_to_patches", "min_patches", "max_patches"},
    dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True)
    | {"rescale_factor": 1 / 255, "do_center_crop": False},
)
