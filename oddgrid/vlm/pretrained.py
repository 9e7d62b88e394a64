"""Hugging Face model folders, in and out."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from oddgrid.io import hub, store
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json, describe_contents, read_object, read_text, resolve, staged_folder, write_json
from oddgrid.io.paths import PathLike, digest
from oddgrid.vlm.config import Compute, ModelConfig
from oddgrid.vlm.family import ImageOptions, ImageRules
from oddgrid.vlm.lora import merge_lora
from oddgrid.vlm.model import FAMILIES, VLM, Weights
from oddgrid.vlm.peft import write_adapter
from oddgrid.vlm.processor import Processor
from oddgrid.vlm.tensors import locate_tensors, read_weights, weight_files, write_weights

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt")


@dataclass(frozen=True)
class Pretrained:
    """A model folder whose config and processor have been read, and whose weights have not."""

    folder: Path
    config: ModelConfig
    processor: Processor

    def weights(self, place: Callable[[str, np.ndarray], Any] | None = None) -> Weights:
        """Reads the weights. `place` moves each to its devices before the next is read."""
        place = place or (lambda _, weight: jax.device_put(weight.astype(self.config.compute.dtype)))
        return {name: place(name, weight) for name, weight in read_weights(self.folder, self.config)}

    def model(self) -> VLM:
        return VLM.with_weights(self.config, self.weights())

    def fingerprint(self) -> str:
        """Tells checkpoints apart without reading them whole, from 1,024 evenly spaced samples of each file."""
        samples = []
        for path in weight_files(self.folder):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 1024, 1024)):
                    file.seek(offset)
                    samples.append(file.read(1024))
        return digest(b"".join(samples))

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
        small = [path for pattern in _SMALL_FILES for path in self.folder.glob(pattern)]
        with staged_folder(folder, last="config.json") as partial:
            for source in [*small, *weight_files(self.folder)]:
                shutil.copyfile(source, partial / source.name)

    def exported_files(self) -> list[str]:
        """The names of the files that an export has beside its weights."""
        small = [path.name for pattern in _SMALL_FILES for path in self.folder.glob(pattern)]
        return sorted(name for name in small if not name.endswith(".index.json"))

    def _write(self, model: VLM, partial: Path) -> None:
        self._write_processor(partial)
        write_weights(partial, self.config, merge_lora(model.config, model.weights()))

    def _write_processor(self, partial: Path) -> None:
        for name in self.exported_files():
            shutil.copyfile(self.folder / name, partial / name)
        write_json(partial / "config.json", _as_float32(read_object(self.folder / "config.json")))
        stored = {key: value for key, value in _image_settings(self.folder).items() if "_pixels" not in key}
        for_images, for_processor = self.processor.image_rules.exported()
        images, joint = stored | for_images, _optional(partial / "processor_config.json") | for_processor
        write_json(partial / "preprocessor_config.json", images)
        if "image_processor" in joint:
            joint["image_processor"] = images
        if joint:
            write_json(partial / "processor_config.json", joint)


def open_pretrained(name: PathLike, images: ImageOptions | None = None, compute: Compute | None = None) -> Pretrained:
    """Opens a Qwen3-VL or SmolVLM checkpoint, given a folder, a name on the hub, or a finished training workdir."""
    name = _export_of(name)
    # The config first, so that a model that we cannot run is refused before its weights are fetched.
    config = peek_config(name)
    folder = _locate(name, [*_SMALL_FILES, "model*.safetensors"])
    locate_tensors(folder, config)
    image_settings, tokenizer = _image_settings(folder), _tokenizer(folder)
    with _naming(name):
        mean, std = tuple(image_settings["image_mean"]), tuple(image_settings["image_std"])
        rules = FAMILIES[config.family].image_rules(image_settings, config, images or ImageOptions())
        config = dataclasses.replace(
            config,
            vision=dataclasses.replace(config.vision, mean=mean, std=std, tile=rules.tile),
            stop_tokens=_stop_tokens(folder, tokenizer),
            compute=compute or Compute(),
        )
    return Pretrained(folder, config, Processor(tokenizer, _chat_template(folder, tokenizer), rules, config))


def peek_config(name: PathLike) -> ModelConfig:
    """The model's shape, from its config.json alone."""
    name = _export_of(name)
    stored = _supported_config(_locate(name, ["config.json"]), name)
    with _naming(name):
        return FAMILIES[stored["model_type"]].read_config(stored)


def peek_image_rules(name: PathLike, images: ImageOptions) -> ImageRules:
    """How the model would tile images, with no weight fetched."""
    config, stored = peek_config(name), _image_settings(_locate(_export_of(name), list(_SMALL_FILES)))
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
    require(kind in FAMILIES, f"{name} is of type {kind!r}. Supported: qwen3_vl (dense) and idefics3 (SmolVLM).")
    require("quantization_config" not in stored, f"{name} is quantised. Use the unquantised checkpoint.")
    return stored


def _optional(path: Path) -> Json:
    return read_object(path) if path.exists() else {}


def _image_settings(folder: Path) -> Json:
    nested = _optional(folder / "processor_config.json").get("image_processor")
    return nested or read_object(folder / "preprocessor_config.json")


def _tokenizer(folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it says that PyTorch is absent.
    import transformers  # Slow to import, and not needed by those who only use the layers.

    require((folder / "tokenizer.json").exists(), f"{folder}: tokenizer.json is missing.")
    try:
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise UserError(f"{folder}: the tokenizer cannot be read ({first_line(error)}).") from error


def _chat_template(folder: Path, tokenizer: Any) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = _optional(folder / "chat_template.json").get("chat_template") or tokenizer.chat_template
    require(template, f"{folder}: the model has no chat template.")
    return template


def _stop_tokens(folder: Path, tokenizer: Any) -> tuple[int, ...]:
    """All that is taken from generation_config.json; its sampling settings would bias training."""
    stored = _optional(folder / "generation_config.json").get("eos_token_id", tokenizer.eos_token_id)
    require(stored is not None, "neither generation_config.json nor the tokenizer names a stop token")
    return tuple(np.atleast_1d(stored).tolist())


def _as_float32(stored: Mapping[str, Any]) -> Json:
    return {
        key: "float32" if key in ("dtype", "torch_dtype") else _as_float32(value) if isinstance(value, dict) else value
        for key, value in stored.items()
    }
