"""Turns a box into a mask with SAM 2.1, as the two segmentation tasks require."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from map_agent.imagery import Raster, Rect, View
from map_agent.imagery.geometry import Shape, Size, remap
from map_agent.questions.masks import Mask
from oddgrid.io import hub
from oddgrid.io.errors import UserError, first_line, require

OFFICIAL_SAM = "facebook/sam2.1-hiera-large"

_SIDE = 1024
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_COLUMNS_AT_ONCE = 256


def sam_is_installed() -> bool:
    return importlib.util.find_spec("torch") is not None


class Sam:
    """Sees the whole image, squeezed to a square, as the official predictor does. Runs in float32 on the CPU."""

    def __init__(self, name: str = OFFICIAL_SAM) -> None:
        require(sam_is_installed(), "SAM 2 needs PyTorch: install the sam extra, or pass --sam=none.")
        import transformers

        folder = Path(name).expanduser()
        folder = folder if folder.is_dir() else hub.download(name, "model", ["*.json", "*.safetensors"])
        try:
            self._model, loaded = transformers.Sam2Model.from_pretrained(
                folder, use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise UserError(f"{name} is not a SAM 2 checkpoint ({first_line(error)}).") from error
        require(not loaded["missing_keys"], f"{name} is not a SAM 2 checkpoint: it lacks some of the weights.")
        self._model.requires_grad_(False)
        self.name = name
        self._embedded: tuple[Path, Any] | None = None

    def __call__(self, raster: Raster, box: Shape) -> Mask:
        try:
            return enlarge(self._logits(raster, box), raster.size)
        except RuntimeError as error:
            raise UserError(f"{raster.path}: SAM 2 failed ({first_line(error)}).") from error

    def _logits(self, raster: Raster, box: Shape) -> np.ndarray:
        import torch

        whole = Rect.of(raster.size)
        if self._embedded is None or self._embedded[0] != raster.path:
            pixels = (np.asarray(raster.draw(View("sam", whole, (_SIDE, _SIDE))), np.float32) / 255 - _MEAN) / _STD
            self._embedded = raster.path, self._model.get_image_embeddings(torch.tensor(pixels).permute(2, 0, 1)[None])
        boxes = torch.tensor([[remap(box, whole, Rect.of((_SIDE, _SIDE)))]])
        out = self._model(image_embeddings=self._embedded[1], input_boxes=boxes, multimask_output=False)
        return out.pred_masks[0, 0, 0].float().numpy()


def enlarge(logits: np.ndarray, size: Size) -> Mask:
    """Where the logits, resized bilinearly to the image, are positive. Works in strips, and only near those."""

    def taps(axis: int, length: int) -> tuple[np.ndarray, ...]:
        count = logits.shape[axis]
        at = np.clip((np.arange(length) + 0.5) * count / length - 0.5, 0, count - 1)
        low, high, positive = at.astype(int), np.ceil(at).astype(int), logits.max(axis=1 - axis) > 0
        near = np.flatnonzero(positive[low] | positive[high])
        span = np.arange(near[0], near[-1] + 1) if len(near) else np.arange(1)
        return span, low[span], high[span], (at - low).astype(np.float32)[span]

    def strips() -> Iterator[tuple[int, int, np.ndarray]]:
        (rows, above, below, down), (columns, left, right, across) = taps(0, size[1]), taps(1, size[0])
        tall = logits[above] * (1 - down[:, None]) + logits[below] * down[:, None]
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            part = slice(start, start + _COLUMNS_AT_ONCE)
            yield (
                columns[start],
                rows[0],
                tall[:, left[part]] * (1 - across[part]) + tall[:, right[part]] * across[part] > 0,
            )

    return Mask.from_windows(size, strips())
