"""Hugging Face model folders, in and out."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from oddgrid.io import hub, store
from oddgrid.io.contents import file_digests
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import (
    Json,
    describe_contents,
    read_object,
    read_text,
    resolve,
    staged_folder,
    write_atomically,
    write_json,
)
from oddgrid.io.paths import PathLike, digest
from oddgrid.vlm import adapters, known_settings
from oddgrid.vlm.adapters import Adapter
from oddgrid.vlm.config import Compute, ModelConfig
from oddgrid.vlm.family import ImageOptions, ImageRules
from oddgrid.vlm.lora import merge_lora
from oddgrid.vlm.model import FAMILIES, VLM, Weights
from oddgrid.vlm.peft import write_adapter
from oddgrid.vlm.processor import Processor
from oddgrid.vlm.tensors import Tensors, read_weights, write_weights

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt")
_CONFIGS = ("config.json", adapters.CONFIG)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_DECIDING = (
    *_CONFIGS,
    *_TOKENIZER_FILES,
    *("generation_config.json", "chat_template.json", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
)
_TEMPLATES = {"chat_template.json", "chat_template.jinja"}
_MOST_ADAPTERS = 8  # On top of each other.


@dataclass(frozen=True)
class Pretrained:
    """A model folder whose config and processor have been read, and whose weights have not."""

    folder: Path
    config: ModelConfig
    processor: Processor
    adapters: tuple[Adapter, ...] = ()  # PEFT's, which are merged into the folder's weights.

    def weights(self, place: Callable[[str, np.ndarray], Any] | None = None) -> Weights:
        """Reads the weights. `place` moves each to its devices before the next is read."""
        place = place or (lambda _, weight: jax.device_put(weight.astype(self.config.compute.dtype)))
        return {name: place(name, weight) for name, weight in read_weights(self._tensors, self.config)}

    def model(self) -> VLM:
        return VLM.with_weights(self.config, self.weights())

    def thinking(self, is_on: bool | None) -> "Pretrained":
        """With a chat template that has the model think before it answers, or not. None leaves it as it is."""
        return self if is_on is None else dataclasses.replace(self, processor=self.processor.thinking(is_on))

    def fingerprint(self) -> str:
        """Tells checkpoints apart without reading them whole, from 1,024 evenly spaced samples of each file."""
        samples = []
        for path in self._tensors.files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 1024, 1024)):
                    file.seek(offset)
                    samples.append(file.read(1024))
        return digest(b"".join(samples))

    def contents(self) -> dict[str, str]:
        """A digest of each whole file that decides its replies."""
        paths = [*self._tensors.files, *(path for name, path in self._small_files.items() if name in _DECIDING)]
        return dict(zip((path.name for path in paths), file_digests(paths), strict=True))

    @property
    def _tensors(self) -> Tensors:
        return Tensors(self.folder, self.adapters)

    @property
    def _small_files(self) -> dict[str, Path]:
        return _small_files(self.folder, self.adapters)

    def export(self, model: VLM, folder: PathLike) -> None:
        """Writes a model made from this one, with its adapters merged, as a folder that transformers loads."""
        with staged_folder(folder, last="config.json") as partial:
            self._write(model, partial)

    def export_adapter(self, config: ModelConfig, trained: Weights, name: str, folder: PathLike) -> None:
        """Writes the trained weights of a LoRA run for PEFT, with the run's processor. `name` is the base model's."""
        with staged_folder(folder, last="adapter_config.json") as partial:
            self._write_processor(partial)
            (partial / "config.json").unlink()  # With it, transformers would take the folder for a whole model.
            write_adapter(partial, config, trained, name)

    def copy_to(self, folder: PathLike) -> None:
        """Copies the checkpoint as it is."""
        require(len(self.adapters) < 2, f"{self.folder} has an adapter on an adapter. Merge them first.")
        with staged_folder(folder, last="config.json") as partial:
            for source in [*self._small_files.values(), *self._tensors.files]:
                shutil.copyfile(source, partial / source.name)

    def exported_files(self) -> list[str]:
        """The names of the files that an export has beside its weights."""
        return sorted(name for name in self._small_files if not name.endswith((".index.json", adapters.CONFIG)))

    def _write(self, model: VLM, partial: Path) -> None:
        self._write_processor(partial)
        weights, untrained = merge_lora(model.config, model.weights()), self._tensors.untrained(self.config)
        write_weights(partial, self.config, weights, untrained=untrained)

    def _write_processor(self, partial: Path) -> None:
        for name in self.exported_files():
            shutil.copyfile(self._small_files[name], partial / name)
        if self.processor.is_thinking is not None:  # So that other programs prompt it as it was trained.
            (partial / "chat_template.json").unlink(missing_ok=True)
            write_atomically(partial / "chat_template.jinja", self.processor.template)
        write_json(partial / "config.json", _as_exported(read_object(self.folder / "config.json"), self.config))
        stored = {key: value for key, value in _image_settings(self._small_files).items() if "_pixels" not in key}
        for_images, for_processor = self.processor.image_rules.exported()
        images, joint = stored | for_images, _optional(partial / "processor_config.json") | for_processor
        write_json(partial / "preprocessor_config.json", images)
        if "image_processor" in joint:
            joint["image_processor"] = images
        if joint:
            write_json(partial / "processor_config.json", joint)


def open_pretrained(name: PathLike, images: ImageOptions | None = None, compute: Compute | None = None) -> Pretrained:
    """Opens a checkpoint of one of `FAMILIES`, given a folder, a name on the hub, or a finished training workdir.

    It may be a PEFT adapter's.
    """
    # The config first, so that a model that we cannot run is refused before its weights are fetched.
    config = peek_config(name)
    folder, own_adapters = _locate_with_adapters(name, [*_SMALL_FILES, "model*.safetensors", adapters.WEIGHTS])
    config, small = Tensors(folder, own_adapters).fit(config), _small_files(folder, own_adapters)
    image_settings, tokenizer = _image_settings(small), _tokenizer(small, folder)
    with _naming(name):
        known_settings.IMAGES.check(image_settings, "the image setting ")
        mean, std = tuple(image_settings["image_mean"]), tuple(image_settings["image_std"])
        rules = FAMILIES[config.family].image_rules(image_settings, config, images or ImageOptions())
        config = dataclasses.replace(
            config,
            vision=dataclasses.replace(config.vision, mean=mean, std=std, tile=rules.tile),
            stop_tokens=_stop_tokens(small, tokenizer, FAMILIES[config.family].turn_end),
            compute=compute or Compute(),
        )
        processor = Processor(tokenizer, _chat_template(small, tokenizer), rules, config)
    return Pretrained(folder, config, processor, own_adapters)


def peek_config(name: PathLike) -> ModelConfig:
    """The model's shape, from its config.json alone."""
    stored = _supported_config(_locate_with_adapters(name, list(_CONFIGS))[0], name)
    with _naming(name):
        return FAMILIES[stored["model_type"]].read_config(stored)


def peek_image_rules(name: PathLike, images: ImageOptions) -> ImageRules:
    """How the model would tile images, with no weight fetched."""
    config, stored = peek_config(name), _image_settings(_small_files(*_locate_with_adapters(name, list(_SMALL_FILES))))
    with _naming(name):
        return FAMILIES[config.family].image_rules(stored, config, images)


def _export_of(name: PathLike) -> PathLike:
    """The name itself, unless it is a workdir's."""
    folder = resolve(name)
    if not (folder / "config.json").exists() or "format_version" not in read_object(folder / "config.json"):
        return name
    require(
        (folder / "export" / "config.json").exists(),
        f"The run in {name} has no export yet. oddgrid.load and --model read its newest checkpoint.",
    )
    return folder / "export"


@contextlib.contextmanager
def _naming(name: PathLike) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{name}: the model's config files lack the key {error}.") from error
    except UserError as error:
        raise UserError(f"{name}: {error}.") from error


def _locate_with_adapters(name: PathLike, patterns: list[str]) -> tuple[Path, tuple[Adapter, ...]]:
    """The folder of the whole weights, and the adapters on them. As in transformers, one beside them applies."""
    found: tuple[Adapter, ...] = ()
    while (folder := _locate(_export_of(name), patterns)) and (folder / adapters.CONFIG).exists():
        found = (Adapter.read(folder), *found)
        is_hub_copy = folder.parent.name == "snapshots"  # Whose weights may not have been fetched yet.
        if (folder / "config.json").exists() and (is_hub_copy or any(folder.glob("model*.safetensors"))):
            break
        require(len(found) <= _MOST_ADAPTERS, f"{name}: the adapter names itself as its base model.")
        try:
            _locate(_export_of(name := found[0].base), list(_CONFIGS))
        except UserError as error:
            raise UserError(f"{folder} is a LoRA adapter, whose base model cannot be found. {error}") from error
    return folder, found


def _small_files(folder: Path, own_adapters: Sequence[Adapter]) -> dict[str, Path]:
    """By name. An adapter's folder may bring a processor of its own."""
    found: dict[str, Path] = {}
    for place in (folder, *(adapter.folder for adapter in own_adapters)):
        own = {path.name: path for pattern in _SMALL_FILES for path in place.glob(pattern)}
        if own.keys() & _TEMPLATES:
            found = {name: path for name, path in found.items() if name not in _TEMPLATES}
        if "preprocessor_config.json" in own and "image_processor" in _optional(found.get("processor_config.json")):
            del found["processor_config.json"]  # Its image settings would take precedence.
        found |= {name: path for name, path in own.items() if name != "config.json" or place == folder}
    return found


def _locate(given: PathLike, patterns: list[str]) -> Path:
    name = str(given)
    folder = store.local_folder(given, later=lambda file: not any(map(file.match, patterns)))
    if folder.is_dir():
        return folder
    require(not folder.exists(), f"{name} is a file. Give the folder that holds config.json and the weights.")
    require(name.count("/") <= 1 and not name.startswith(("/", ".", "~")), f"{name}: no such model folder.")
    return hub.download(name, "model", patterns)


def _supported_config(folder: Path, name: PathLike) -> Json:
    if not (folder / "config.json").exists():
        raise UserError(f"{name} is not a model: it has no config.json. Found {describe_contents(folder)}.")
    stored = read_object(folder / "config.json")
    kind = stored.get("model_type")
    text = stored.get("text_config") or {}
    has_experts = str(kind).endswith("_moe") or text.get("num_experts") or text.get("num_local_experts")
    require(not has_experts, f"{name} is a mixture of experts, of type {kind!r}. Only dense models are supported.")
    require(kind != "internvl_chat", f"{name} needs remote code. Use the checkpoint whose name ends in -HF.")
    require(kind in FAMILIES, f"{name} is of type {kind!r}. Supported: {', '.join(FAMILIES)}.")
    require("quantization_config" not in stored | text, f"{name} is quantised. Use the unquantised checkpoint.")
    return stored


def _optional(path: Path | None) -> Json:
    return read_object(path) if path and path.exists() else {}


def _image_settings(small: Mapping[str, Path]) -> Json:
    nested = _optional(small.get("processor_config.json")).get("image_processor")
    return nested or read_object(
        small.get("preprocessor_config.json") or small["config.json"].with_name("preprocessor_config.json")
    )


def _tokenizer(small: Mapping[str, Path], folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it says that PyTorch is absent.
    import transformers  # Slow to import, and not needed by those who only use the layers.

    require("tokenizer.json" in small, f"{folder}: tokenizer.json is missing.")
    try:
        return transformers.PreTrainedTokenizerFast.from_pretrained(small["tokenizer.json"].parent)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise UserError(f"{folder}: the tokenizer cannot be read ({first_line(error)}).") from error


def _chat_template(small: Mapping[str, Path], tokenizer: Any) -> str:
    if "chat_template.jinja" in small:
        return read_text(small["chat_template.jinja"])
    template = _optional(small.get("chat_template.json")).get("chat_template") or tokenizer.chat_template
    require(template, "the model has no chat template")
    return template


def _stop_tokens(small: Mapping[str, Path], tokenizer: Any, turn_end: str) -> tuple[int, ...]:
    """All that is taken from generation_config.json; its sampling settings would bias training."""
    stored = _optional(small.get("generation_config.json")).get("eos_token_id", tokenizer.eos_token_id)
    require(stored is not None, "neither generation_config.json nor the tokenizer names a stop token")
    first = tokenizer.encode(turn_end, add_special_tokens=False)
    return tuple(dict.fromkeys([*first, *np.atleast_1d(stored).tolist()]))


def _as_exported(stored: Json, config: ModelConfig) -> Json:
    """An export is in float32, and has a head of its own if the model does."""
    replaced = {"dtype": "float32", "torch_dtype": "float32"} | (
        {} if config.decoder.tied else {"tie_word_embeddings": False}
    )
    return {
        key: _as_exported(value, config) if isinstance(value, dict) else replaced.get(key, value)
        for key, value in stored.items()
    }
