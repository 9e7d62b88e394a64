"""The contrast stretch, which shows 16-bit and float pixels in 8 bits."""

from dataclasses import dataclass

import numpy as np

SAMPLE_SIDE = 1000  # A stretch is fitted to a grid of at most this many pixels a side.

_PERCENTILES = (0.1, 99.9)  # Wide, because the targets are often the rarest and brightest pixels.
_USUAL_FILLS = (0, -9999, -32767, -32768, 65535)
_FILL_MATTERS = 0.9  # Leaving a fill value out narrows the range to less than this share.
_FILL_ON_BORDER = 0.2
_HUGE = 1e30  # Values beyond this stand for no data.


@dataclass(frozen=True)
class Stretch:
    """One linear map per band for the whole image, so that an object looks the same in every view."""

    low: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(cls, sample: np.ndarray, valid: np.ndarray, *, together: bool = False) -> "Stretch":
        """Both are (bands, rows, columns). Fill that the file does not declare is left out too.

        `together` gives all bands one map, which keeps the colours of a photo.
        """
        is_fill = np.isin(sample[0], [*_USUAL_FILLS, *_lines_the_border(sample[0])]) & (sample == sample[0]).all(axis=0)
        ranges = []
        for band, own in zip(sample, valid & is_number(sample), strict=True):
            whole, unfilled = _range(band[own]), _range(band[own & ~is_fill])
            ranges.append(unfilled if 0 < np.ptp(unfilled) < _FILL_MATTERS * np.ptp(whole) else whole)
        low, high = np.transpose(ranges)[..., None, None]
        if together:
            low, high = low.min(keepdims=True), high.max(keepdims=True)
        low, high = np.where(high > low, low, low - np.abs(low)), np.where(high > low, high, high + np.abs(high))
        return cls(low, 255 / np.where(high > low, high - low, 255))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """(bands, rows, columns) as bytes. What is not a number becomes 0."""
        scaled = (np.where(is_number(pixels), pixels, self.low) - self.low) * self.gain
        return np.clip(scaled + 0.5, 0, 255).astype(np.uint8)


def is_number(pixels: np.ndarray) -> np.ndarray:
    return np.abs(pixels) < _HUGE if pixels.dtype.kind == "f" else np.ones(pixels.shape, bool)


def _lines_the_border(band: np.ndarray) -> np.ndarray:
    """The values that a good share of the image's edge has, as fill does around a scene."""
    values, counts = np.unique(np.concatenate([band[0], band[-1], band[:, 0], band[:, -1]]), return_counts=True)
    return values[(counts > _FILL_ON_BORDER * counts.sum()) & ((values == band.min()) | (values == band.max()))]


def _range(values: np.ndarray) -> np.ndarray:
    if not values.size:
        return np.zeros(2)
    ends = np.percentile(values.astype(float), _PERCENTILES)
    return ends if np.ptp(ends) else np.array([values.min(), values.max()], float)
