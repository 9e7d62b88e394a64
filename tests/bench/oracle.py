"""Finds the odd cell from the pixels and the grid's size alone."""

import numpy as np


def _cuts(profile, count):
    """The start and pitch of `count` cells, from the amount of ink along one axis."""
    inked = np.flatnonzero(profile)
    first, span = inked[0], inked[-1] - inked[0] + 1
    padded = np.pad(profile, 200)

    def cells(start, pitch):
        return padded[200 + start : 200 + start + count * pitch].reshape(count, pitch)

    def unevenness(pitch):
        rows = cells(first - 10, pitch)
        return np.median(np.abs(np.diff(rows, axis=0)).sum(axis=1))

    pitch = min(range(span // count - 3, span // (count - 1) + 3), key=unevenness)
    start = min(range(first - 40, first + 1), key=lambda start: (cells(start, pitch)[:, 0].sum(), -start))
    return start, pitch


def odd_cell(image, grid):
    pixels = np.asarray(image.convert("RGB"), np.int16)
    ink = pixels - pixels[0, 0]
    amount = np.abs(ink).sum(axis=2)
    (top, height), (left, width) = _cuts(amount.sum(axis=1), grid[0]), _cuts(amount.sum(axis=0), grid[1])
    ink = np.pad(ink, ((200, 200), (200, 200), (0, 0)))[200 + top :, 200 + left :]
    cells = ink[: grid[0] * height, : grid[1] * width].reshape(grid[0], height, grid[1], width, 3)
    cells = cells.transpose(0, 2, 1, 3, 4).reshape(grid[0] * grid[1], -1)
    usual = np.median(cells[:: len(cells) // 5], axis=0).astype(np.int16)
    row, column = divmod(int(np.abs(cells - usual).sum(axis=1).argmax()), grid[1])
    return row + 1, column + 1
