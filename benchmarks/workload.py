"""What both sides of a comparison are given."""

import argparse
import contextlib
import importlib.resources
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_ROOT = Path(__file__).resolve().parents[1]
_QUESTIONS = (
    "Describe this image.",
    "What kind of place is this?",
    "Which objects can you see, and where are they?",
    "How many vehicles, ships or aircraft are there? Explain.",
)


@contextlib.contextmanager
def checkout(commit: str) -> Iterator[Path]:
    """The code as it was, in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", _ROOT, folder], check=True)
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)
        yield Path(folder)


def compile_times() -> list[float]:
    """A list that gets the seconds of each of XLA's compilations from now on."""
    import jax

    times: list[float] = []

    def note(event: str, duration_secs: float, **_: object) -> None:
        times.extend([duration_secs] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(note)
    return times


def add_photo_flag(parser: argparse.ArgumentParser) -> None:
    default = Path(os.environ.get("ODDGRID_SHARED", _ROOT.parent / "shared"), "data/aerial/nwpu/images")
    parser.add_argument("--images", type=Path, default=default, metavar="DIR", help="photos (default: NWPU VHR-10's)")


def photos(folder: Path, count: int) -> list[tuple[str, Image.Image]]:
    """Taken evenly from the folder, with four open questions in turn."""
    paths = sorted(path for path in folder.glob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < count:
        sys.exit(f"{folder} has {len(paths)} images, and {count} are needed. Name a folder of photos by --images.")
    taken = paths[:: len(paths) // count][:count]
    return [(_QUESTIONS[n % len(_QUESTIONS)], Image.open(path).convert("RGB")) for n, path in enumerate(taken)]


def grids(count: int) -> list[tuple[str, Image.Image]]:
    """Grids of the paper's distribution, each with its training prompt."""
    from oddgrid.bench import Generated, prompts
    from oddgrid.io.image_file import decode_image

    solid = Path(str(importlib.resources.files("fontawesomefree")), "static/fontawesomefree/svgs/solid")
    with tempfile.TemporaryDirectory() as icons:  # A few, since rasterising them all takes seconds.
        for path in sorted(solid.iterdir())[::30]:
            shutil.copy(path, icons)
        source = Generated(icons=icons, counts={"test": count})
        samples = [source.sample("test", index) for index in range(source.count("test"))]
    return [
        (prompts.question(record, prompts.template("short")), decode_image(png, record.id)) for record, png in samples
    ]


def write_qwen3_5(folder: str, texts: list[str], layers: int | None) -> None:
    """A checkpoint of Qwen3.5-0.8B's shapes, with random weights and a tokenizer that is fitted to the texts."""
    from oddgrid.io.files import read_object, write_json
    from oddgrid.vlm import TinySize, create_tiny
    from oddgrid.vlm.pretrained import peek_config
    from oddgrid.vlm.tensors import write_weights
    from oddgrid.vlm.tiny import random_weights

    create_tiny(folder, texts, TinySize(layers=(layers or 24) // 4, merge=2, tied=True, delta_layers=3))
    stored = read_object(path := Path(folder, "config.json"))
    text, vision = stored["text_config"], stored["vision_config"]
    text |= {"vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584, "head_dim": 256}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 16}
    text |= {"linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    text["rope_parameters"] |= {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    vision |= {"depth": (layers or 24) // 2, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
    vision |= {"out_hidden_size": 1024, "num_position_embeddings": 2304}
    write_json(path, stored)
    write_weights(Path(folder), config := peek_config(folder), random_weights(config, seed=0))
