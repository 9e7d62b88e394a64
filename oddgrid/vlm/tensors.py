"""Our weights to and from Hugging Face safetensors, one weight at a time."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import describe_contents, read_object, usual_mode, write_json
from oddgrid.io.threads import cores, map_ahead
from oddgrid.vlm.adapters import PREFIX, Adapter
from oddgrid.vlm.adapters import WEIGHTS as ADAPTER_WEIGHTS
from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.family import Bare
from oddgrid.vlm.model import FAMILIES, VLM

_INDEX = "model.safetensors.index.json"
_PATCH_KERNEL = "tower.patches.kernel"
HEAD = "lm_head.weight"
_EMBEDDING = "embed_tokens.weight"
_BUFFERS = (".inv_freq", ".position_ids")  # Older versions of transformers stored these, and none reads them.
# Released checkpoints and older adapters have the names that transformers' modules had before its version 4.52.
_EARLIER_NAMES = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^(?:model|(?:model\.)?language_model(?:\.model)?)\.(layers|embed_tokens|norm)\.": r"model.language_model.\1.",
    r"^(visual|vision_tower|multi_modal_projector)\.": r"model.\1.",
}
_SHARD_BYTES = 4 * 2**30
_STRIP = 64  # Columns of a matrix that are transposed at a time, so that they stay in the CPU's cache.


def _their_names(config: ModelConfig, name: str, shape: tuple[int, ...]) -> list[list[str]]:
    """For each layer of a weight (one, if it is not stacked), the tensors that are concatenated into it."""
    names = FAMILIES[config.family].names
    module, _, leaf = name.rpartition(".")
    entry = names.get(name) or names[module]
    ending = "" if isinstance(entry, Bare) else ".bias" if leaf == "bias" else ".weight"
    parts = [part + ending for part in ([entry] if isinstance(entry, str) else entry)]
    numbers: Sequence[int] = range(shape[0] if "{}" in parts[0] else 1)
    if name.startswith("decoder.") and "{}" in parts[0]:
        numbers = config.decoder.numbers(of_delta=name.startswith("decoder.delta_layers."))
    return [[part.format(number) for part in parts] for number in numbers]


def _present_name(key: str) -> str:
    for pattern, replacement in _EARLIER_NAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _to_ours(config: ModelConfig, name: str, tensor: np.ndarray) -> np.ndarray:
    if name == _PATCH_KERNEL:  # [out, channel, (frame,) y, x] -> [frame, y * x * channel, out]
        frames = tensor.reshape(len(tensor), 3, config.vision.temporal_patch, -1)
        return frames.transpose(2, 3, 1, 0).reshape(config.vision.temporal_patch, -1, len(tensor))
    return tensor.T if name.endswith(".kernel") else tensor


def _to_theirs(config: ModelConfig, name: str, tensor: np.ndarray) -> np.ndarray:
    if name == _PATCH_KERNEL:
        frames = tensor.reshape(len(tensor), config.vision.patch, config.vision.patch, 3, -1)
        kernel = frames.transpose(4, 3, 0, 1, 2)
        return kernel if FAMILIES[config.family].has_frames else kernel[:, :, 0]
    return tensor.T if name.endswith(".kernel") else tensor


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, one whole file comes before an index."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    require(
        (folder / _INDEX).exists(), f"{folder}: no model.safetensors or {_INDEX}. Found {describe_contents(folder)}."
    )
    listed = read_object(folder / _INDEX).get("weight_map")
    require(isinstance(listed, dict), f"{folder / _INDEX} has no weight_map.")
    for name in (names := sorted(set(map(str, (listed or {}).values())))):
        require(
            (folder / name).exists(),
            f"{folder / _INDEX} lists {name}, which is not there, so the index is stale or the download did not "
            f"finish. Found {describe_contents(folder)}.",
        )
    return [folder / name for name in names]


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path}: not a readable safetensors file ({first_line(error)}).") from error


class Tensors:
    """A checkpoint's tensors by their names in transformers, with any adapters merged. Making it reads only headers."""

    def __init__(self, folder: Path, adapters: Sequence[Adapter] = ()) -> None:
        self._folder = folder
        self.files = [*weight_files(folder), *(adapter.folder / ADAPTER_WEIGHTS for adapter in adapters)]
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, list[int]] = {}
        self._updates = collections.defaultdict[str, list[tuple[Adapter, str]]](list)  # With the module's name there.
        for path in weight_files(folder):
            for stored_key, shape in _shapes(path).items():
                key = _present_name(stored_key)
                self._places[key], self._shapes[key] = (path, stored_key), shape
        for adapter in adapters:
            self._add(adapter)

    def fit(self, config: ModelConfig) -> ModelConfig:
        """Refuses files that hold less or more than the model. As in transformers, a head of its own unties it."""
        if config.decoder.tied and HEAD in self._places:
            ((embedding,),) = _their_names(config, "decoder.embedding", ())
            is_tied = embedding in self._places and np.array_equal(self.read(HEAD), self.read(embedding))
            config = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, tied=is_tied))
        used = {HEAD, *self._untrained_keys(config)}
        for name, wanted in VLM(config).weights().items():
            used.update(keys := [key for layer in _their_names(config, name, wanted.shape) for key in layer])
            for key in keys:
                require(key in self._places, f"{self._folder}: the weights lack the tensor {key}.")
                fits = math.prod(self._shapes[key]) * len(keys) == wanted.size
                require(fits, f"{self._places[key][0]}: {key} does not fit config.json.")
        for key in (unused := [key for key in self._places if key not in used and not key.endswith(_BUFFERS)]):
            raise UserError(
                f"{self._places[key][0]} has {len(unused)} tensor(s), such as {key}, that the model in config.json has "
                "no place for. Without them it would be another model."
            )
        return config

    def untrained(self, config: ModelConfig) -> dict[str, np.ndarray]:
        """What the model does not run, but others expect of its checkpoints."""
        return {key: self.read(key).astype(np.float32) for key in self._untrained_keys(config)}

    def _untrained_keys(self, config: ModelConfig) -> list[str]:
        return [key for key in self._places if key.startswith(FAMILIES[config.family].untrained)]

    def read(self, key: str) -> np.ndarray:
        # Reopened for each tensor: a mapping that stayed open would keep all that was read resident.
        path, stored_key = self._places[key]
        tensor = _open(path).get_tensor(stored_key)
        for adapter, module in self._updates.get(key, ()):
            opened = _open(adapter.folder / ADAPTER_WEIGHTS)
            a, b = (opened.get_tensor(f"{PREFIX}{module}.lora_{letter}.weight") for letter in "AB")
            tensor = tensor.astype(np.float32) + adapter.update(module, a, b)
        return tensor

    def _add(self, adapter: Adapter) -> None:
        shapes = _shapes(path := adapter.folder / ADAPTER_WEIGHTS)
        for stored_key, shape in shapes.items():
            key, count = re.subn(r"\.lora_[AB]\.", ".", stored_key.removeprefix(PREFIX).replace(".base_layer.", "."))
            key, module = _present_name(key), key.removesuffix(".weight")
            if not count:  # A weight that was trained whole.
                if key.endswith(_EMBEDDING) and key in self._places and not adapter.settings.get("ensure_weight_tying"):
                    # PEFT replaces the embedding alone, so a tied head stays the base model's.
                    self._places.setdefault(HEAD, self._places[key])
                    self._shapes.setdefault(HEAD, shape)
                self._places[key], self._shapes[key] = (path, stored_key), shape
            elif ".lora_B." in stored_key:
                a = shapes.get(stored_key.replace(".lora_B.", ".lora_A."), [0, 0])
                fits = len(a) == 2 and a[0] == shape[1] and self._shapes.get(key) == [shape[0], a[1]]
                require(fits, f"{path}: {stored_key} fits no matrix of the base model in {self._folder}.")
                self._updates[key].append((adapter, module))
            else:
                require(stored_key.replace(".lora_A.", ".lora_B.") in shapes, f"{path}: {stored_key} has no lora_B.")


def _shapes(path: Path) -> dict[str, list[int]]:
    opened = _open(path)
    return {key: opened.get_slice(key).get_shape() for key in opened.keys()}  # noqa: SIM118


def read_weights(tensors: Tensors, config: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each weight of the model, in the dtype that it was stored in. One with an adapter is in float32."""
    for name, wanted in VLM(config).weights().items():
        layers = _their_names(config, name, wanted.shape)
        read = functools.partial(_read_layer, config, name, tensors)
        yield name, np.stack(list(map_ahead(read, layers, workers=cores(), ahead=len(layers)))).reshape(wanted.shape)


def _read_layer(config: ModelConfig, name: str, tensors: Tensors, keys: Sequence[str]) -> np.ndarray:
    tensor = _to_ours(config, name, np.concatenate(list(map(tensors.read, keys))))
    return _contiguous(tensor) if name.endswith(".kernel") else tensor


def _contiguous(tensor: np.ndarray) -> np.ndarray:
    """It is copied as whole numbers, which NumPy does quickly and without the GIL. It has no such loop for bfloat16."""
    bits = tensor.view(f"u{tensor.itemsize}")
    ours = np.empty(bits.shape, bits.dtype)
    for start in range(0, bits.shape[-1], _STRIP):
        ours[..., start : start + _STRIP] = bits[..., start : start + _STRIP]
    return ours.view(tensor.dtype)


def as_theirs(config: ModelConfig, name: str, weight: Any, *, is_shared: bool = False) -> dict[str, np.ndarray]:
    """One weight as float32 tensors. Those that we fuse get a part of it each, or with `is_shared` all of it."""
    weight, tensors = np.asarray(weight, np.float32), dict[str, np.ndarray]()
    is_stacked = name.startswith(("decoder.layers", "decoder.delta_layers", "tower.layers", "tower.deepstack"))
    layers = weight if is_stacked else [weight]
    for parts, layer in zip(_their_names(config, name, weight.shape), layers, strict=True):
        whole = _to_theirs(config, name, layer)
        pieces = [whole] * len(parts) if is_shared else np.split(whole, len(parts))
        tensors |= {key: np.ascontiguousarray(piece) for key, piece in zip(parts, pieces, strict=True)}
    return tensors


def save_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(usual_mode(path.parent))  # safetensors leaves it readable by its owner alone.


def write_weights(
    folder: Path,
    config: ModelConfig,
    weights: Mapping[str, Any],
    shard_bytes: int = _SHARD_BYTES,
    untrained: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Writes float32 tensors: an update at a rate of 1e-6 would not survive rounding to bfloat16."""
    shapes = VLM(config).weights()
    shards: list[list[str]] = [[]]
    for name in shapes:
        if shards[-1] and 4 * sum(shapes[other].size for other in [*shards[-1], name]) > shard_bytes:
            shards.append([])
        shards[-1].append(name)
    weight_map, size = dict[str, str](), 0
    for number, names in enumerate(shards, 1):
        tensors = dict(untrained or {}) if number == len(shards) else {}
        for name in names:
            tensors |= as_theirs(config, name, weights[name])
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        save_tensors(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
