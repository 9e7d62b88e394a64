"""Merges conversations with the same first prompt into one token tree. Later turns' text and images are nodes too."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.prompts import Bucket, Prompt, token_positions
from oddgrid.vlm.trees import Interleaved, Tokens, TokenTree


class History(NamedTuple):
    """What a reply's prompt has beyond the opening one."""

    # An image's token is -1 less its feature's index, so that branches part where their images differ.
    tokens: Tokens
    positions: Int[np.ndarray, "tokens 3"]  # From the opening prompt's last token on.


def extends(later: Prompt, opening: Prompt) -> bool:
    return later is opening or (
        np.array_equal(later.tokens[: len(opening.tokens)], opening.tokens)
        and later.tile_keys[: len(opening.tiles)] == opening.tile_keys
    )


def join(opening: Prompt, prompts: Sequence[Prompt], config: ModelConfig) -> tuple[Prompt, list[History]]:
    """The opening prompt with one copy of every later image after its own, and each prompt's history."""
    tiles, count, features = list(opening.tiles), opening.size.image_tokens, dict[bytes, range]()
    start, histories = len(opening.tokens), []
    for prompt in prompts:
        for key, tile in list(zip(prompt.tile_keys, prompt.tiles, strict=True))[len(opening.tiles) :]:
            if key not in features:
                features[key] = range(count, count := count + config.vision.tokens(tile.shape))
                tiles.append(tile)
        tokens = prompt.tokens[start:].copy()
        slots = [slot for key in prompt.tile_keys[len(opening.tiles) :] for slot in features[key]]
        tokens[tokens == config.placeholders[0]] = -1 - np.array(slots, int)
        histories.append(History(tuple(tokens.tolist()), token_positions(prompt, config)[start - 1 :]))
    return Prompt(opening.tokens, tuple(tiles), Bucket(count, start)), histories


def count_scored(branches: Sequence[tuple[History, Tokens]]) -> int:
    """The nodes that predict a token of some reply."""
    return len({(history.tokens, reply[:end]) for history, reply in branches for end in range(len(reply))})


def tree_of_turns(
    groups: Sequence[Sequence[tuple[History, Tokens]]], nodes: int, replies: int, tokens: int, scored: int, depth: int
) -> TokenTree:
    """As `TokenTree.of`. Only the replies are scored, and not the histories that lead to them."""
    sequences = [[history.tokens + reply for history, reply in group] for group in groups]
    whole = TokenTree.of(sequences, nodes, replies, depth)
    positions, predicting = np.zeros((len(groups), nodes, 3), np.int32), np.zeros((len(groups), scored), np.int32)
    padded, paths = np.zeros((2, len(groups), replies, tokens), np.int32)
    for row, group in enumerate(groups):
        for column, (history, reply) in enumerate(group):
            path = np.asarray(whole.paths[row, column, : len(history.tokens) + len(reply)])
            positions[row, path] = np.concatenate(
                [history.positions, history.positions[-1] + np.arange(1, len(reply))[:, None]]
            )
            padded[row, column, : len(reply)], paths[row, column, : len(reply)] = reply, path[-len(reply) :]
        own = np.unique([node for column, (_, reply) in enumerate(group) for node in paths[row, column, : len(reply)]])
        predicting[row, : len(own)], paths[row] = own, np.searchsorted(own, paths[row])
    later: Any = positions, np.where(whole.inputs < 0, -1 - whole.inputs, -1), predicting, depth
    arrays: Any = {"inputs": np.maximum(whole.inputs, 0), "replies": padded, "paths": paths}
    return dataclasses.replace(whole, **arrays, interleaved=Interleaved(*later))
