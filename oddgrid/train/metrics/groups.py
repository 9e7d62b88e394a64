"""What the metrics and `rollouts.jsonl` say of a step's groups."""

import collections
import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float
from PIL import Image

from oddgrid.distributed import hosts
from oddgrid.envs import Group
from oddgrid.io import files
from oddgrid.io.files import Json
from oddgrid.report.page import thumbnail
from oddgrid.rollout import Outcome, Turn
from oddgrid.vlm.messages import as_messages, transcript

_QUOTED_REPLIES = 4
_PICTURES, _PICTURE_SIDE = 4, 240  # Of a turn's tiles, the last few are kept.


@dataclass(frozen=True)
class Rollout:
    """What a step has collected for one place in its batch."""

    attempts: Sequence[Group]  # Each but the last was replaced, because the algorithm would not keep it.
    advantages: Float[np.ndarray, " replies"]  # Of the last.
    is_kept: bool  # Whether the last is trained on.


class Described(NamedTuple):
    metrics: Json
    samples: list[Json]  # A few replies.
    logs: list[Json]  # Some whole groups.


def describe_sampled(
    rollouts: Mapping[int, Rollout], logged: int, pictures: epath.Path, *, resamples: bool
) -> Described:
    """Of all hosts. The first `logged` places are a fair sample of the batch, and the same on any number of hosts."""
    metrics = [_metrics(rollout) | (_resampling(rollout) if resamples else {}) for rollout in rollouts.values()]
    logs = [(place, _log(rollout, pictures)) for place, rollout in rollouts.items() if place < logged]
    each_host = hosts.gather([metrics, _samples(next(iter(rollouts.values())).attempts[-1]), logs])
    by_place = dict(pair for _, _, pairs in each_host for pair in pairs)
    means = mean_metrics(row for rows, _, _ in each_host for row in rows)
    return Described(means, each_host[0][1], [by_place[place] for place in sorted(by_place)])


def describe_listed(rollouts: Mapping[int, Rollout]) -> Described:
    """Replies that were not sampled say nothing of the model, so this has only the task's own metrics."""
    each_host = hosts.gather([dict(rollout.attempts[0].metrics) for rollout in rollouts.values()])
    return Described(mean_metrics(row for rows in each_host for row in rows), [], [])


def mean_metrics(rows: Iterable[Mapping[str, float | None]]) -> Json:
    """Each metric's mean. The sums are exact, so they do not depend on how the rows were split among hosts."""
    values = collections.defaultdict[str, list[float]](list)
    for row in rows:
        for name, value in row.items():
            values[name] += [] if value is None else [value]
    return {name: statistics.fmean(own) if own else None for name, own in values.items()}


def _metrics(rollout: Rollout) -> Json:
    """Of the first attempt, since the groups that are kept are a biased sample."""
    group = rollout.attempts[0]
    values: Json = {
        "reward": group.rewards,
        **{f"reward_{name}": part for name, part in group.parts.items() if len(group.parts) > 1},
        "accuracy": group.accuracies,
        "flat_groups": not np.ptp(group.rewards),
        "reply_tokens": list(map(_reply_tokens, group.outcomes)),
        "cut_off": [any(turn.reply.is_cut_off for turn in outcome.turns) for outcome in group.outcomes],
        **({f"source_reward.{group.example.source}": group.rewards} if group.example.source else {}),
    }
    return {name: float(np.mean(own, dtype=float)) for name, own in values.items()} | dict(group.metrics)


def _resampling(rollout: Rollout) -> Json:
    return {"resamples": len(rollout.attempts) - 1, "dropped_groups": not rollout.is_kept}


def _reply_tokens(outcome: Outcome) -> int:
    return sum(turn.reply.reply_tokens for turn in outcome.turns)


def _samples(group: Group) -> list[Json]:
    return [
        {"id": group.example.id, "target": group.example.target, "reply": outcome.response, "reward": round(reward, 4)}
        for outcome, reward in zip(group.outcomes[:_QUOTED_REPLIES], group.rewards.tolist(), strict=False)
    ]


def _log(rollout: Rollout, pictures: epath.Path) -> Json:
    group, replies = rollout.attempts[-1], []
    for n, outcome in enumerate(group.outcomes):
        reply: Json = {"reply": outcome.response}
        if len(turns := outcome.turns) > 1:
            reply["turns"] = [turn.reply.text for turn in turns]
            reply["observations"] = [_observation(*pair, pictures) for pair in itertools.pairwise(turns)]
        reply |= {
            "reward": round(group.rewards[n].item(), 6),
            "parts": {name: round(part[n].item(), 6) for name, part in group.parts.items()},
            "advantage": round(rollout.advantages[n].item(), 6),
            "tokens": _reply_tokens(outcome),
            "finish_reason": turns[-1].reply.finish_reason if turns else "",
        }
        replies.append(reply)
    example = group.example
    return {"id": example.id, "prompt": transcript(example.prompt), "target": example.target, "replies": replies}


def _observation(earlier: Turn, later: Turn, folder: epath.Path) -> Json:
    """What the model was told and shown between two replies. The pictures are stored as the model saw them."""
    known, messages = (as_messages(turn.call.prompt, len(turn.call.views)) for turn in (earlier, later))
    goes_on = len(messages) > len(known) and messages[: len(known)] == known
    seen = earlier.reply.prompt.tile_keys if earlier.reply.prompt else ()
    tiles = later.reply.prompt.tiles[len(seen) * goes_on :] if later.reply.prompt else ()
    names = []
    for tile in tiles[-_PICTURES:]:
        if not (path := folder / f"{tile.key.hex()[:16]}.jpg").exists():
            files.write_atomically(path, thumbnail(Image.fromarray(tile.pixels), _PICTURE_SIDE))
        names.append(f"{folder.name}/{path.name}")
    return {"text": transcript(messages[len(known) + 1 :] if goes_on else messages), "images": names}
