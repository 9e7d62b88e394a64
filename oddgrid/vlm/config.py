"""The shape of a model, and how it is computed. Hashable, so that it can be static under `jit`."""

from collections.abc import Sequence
from dataclasses import dataclass

PARTS = ("encoder", "connector", "decoder")  # The first two make the vision tower.


@dataclass(frozen=True)
class DeltaConfig:
    """Of Gated DeltaNet layers."""

    run: int  # So many come before each layer of attention.
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    taps: int = 4  # Of the convolution.

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.value_width


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    rope_base: float
    norm_epsilon: float
    tied: bool
    qk_norm: bool = False
    mrope_sections: tuple[int, ...] = ()  # Frequencies for time, row and column; empty for 1-D RoPE.
    mrope_in_turn: bool = True  # Or else each of the three has its frequencies side by side.
    rotated_share: float = 1.0  # Of a head's channels.
    qkv_bias: bool = False
    gated_attention: bool = False
    norms_add_one: bool = False  # They scale by 1 + their weight.
    delta: DeltaConfig | None = None

    @property
    def attention_layers(self) -> int:
        return self.layers // (self.delta.run + 1) if self.delta else self.layers

    @property
    def delta_layers(self) -> int:
        return self.layers - self.attention_layers

    def numbers(self, *, of_delta: bool) -> list[int]:
        """The places of one kind of layer among all."""
        period = self.layers // self.attention_layers
        return [number for number in range(self.layers) if bool((number + 1) % period) == of_delta]

    @property
    def mixer_parameters(self) -> tuple[int, int]:
        """Of the matrices of one attention, and of one DeltaNet."""
        heads, delta = (2 + self.gated_attention) * self.heads + 2 * self.key_heads, self.delta
        recurrent = delta.channels + 2 * delta.heads * (delta.value_width + 1) if delta else 0
        return self.width * heads * self.head_width, self.width * recurrent


@dataclass(frozen=True)
class VisionConfig:
    width: int
    mlp_width: int
    layers: int
    heads: int
    patch: int  # Pixels per side of a patch.
    merge: int  # Patches per side of the square that becomes one token.
    position_side: int  # The learned positions form a square with this side.
    norm_epsilon: float = 1e-6
    temporal_patch: int = 1
    deepstack: tuple[int, ...] = ()  # Blocks whose output also joins the decoder's first layers.
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    tile: int = 0  # Pixels per side of every tile, where the processor makes them all alike.
    window: int = 0  # Patches per side of the squares within which attention stays, if it does...
    unwindowed: tuple[int, ...] = ()  # ...except in these blocks.

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch * self.merge

    @property
    def tile_tokens(self) -> int:
        """0 if tiles differ in size."""
        return self.tokens((self.tile, self.tile))

    def tokens(self, shape: Sequence[int]) -> int:
        """Of a tile whose two sides come first in `shape`."""
        return shape[0] * shape[1] // self.token_side**2


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters on the matrices of the parts that are named. `vision` is the vision encoder."""

    rank: int
    alpha: float
    vision: bool = False
    connector: bool = False
    decoder: bool = True


@dataclass(frozen=True)
class Compute:
    """Choices that trade precision, memory and speed, and leave the weights as they are."""

    dtype: str = "float32"
    remat: bool = False
    attention: str = "plain"  # Or a flash kernel: "splash" (TPU), "cudnn" (GPU) or "interpret" (splash, emulated).
    shards: int = 1  # The devices among which the decoder's heads and MLP columns are divided, for inference.


@dataclass(frozen=True)
class ModelConfig:
    family: str
    decoder: DecoderConfig
    vision: VisionConfig
    placeholders: tuple[int, ...]  # Tokens that stand for pixels, the image token first. Never generated.
    stop_tokens: tuple[int, ...] = ()
    lora: Lora | None = None
    compute: Compute = Compute()

    @property
    def levels(self) -> int:
        """Of an image token's features: the one that takes its place, and DeepStack's."""
        return 1 + len(self.vision.deepstack)

    def adapters(self, part: str) -> Lora | None:
        """Those of one of `PARTS`, if it has any."""
        return self.lora if self.lora and getattr(self.lora, "vision" if part == "encoder" else part) else None
