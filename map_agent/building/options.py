"""Deals the options of questions that ask for an object's class, so that a guess without the image scores chance."""

import collections
import dataclasses
from collections.abc import Sequence

from map_agent.building.asking import Draft

_MOST_OPTIONS = 4


def deal_options(drafts: Sequence[Draft]) -> dict[int, Draft]:
    """Some of the drafts, by index. They form rounds, whose questions share their options and each have another answer.

    Any class that is offered is thus as often right as the others beside it. A class that is never small enough to be
    asked about is never offered, and the commonest class's spare questions are left out.
    """
    waiting, dealt = collections.defaultdict[str, list[int]](list), {}
    for index, draft in enumerate(drafts):
        waiting[draft.answer].append(index)
    while names := sorted(filter(waiting.get, waiting), key=lambda name: -len(waiting[name])):
        chosen = [waiting[names[0]].pop(0)]
        for name in names[1:]:
            fitting = (index for index in waiting[name] if all(_are_rivals(drafts[index], drafts[n]) for n in chosen))
            if len(chosen) < _MOST_OPTIONS and (index := next(fitting, -1)) >= 0:
                waiting[name].remove(index)
                chosen.append(index)
        for index in chosen if len(chosen) > 1 else ():
            dealt[index] = dataclasses.replace(drafts[index], wrong=[drafts[n].answer for n in chosen if n != index])
    return dict(sorted(dealt.items()))


def _are_rivals(first: Draft, second: Draft) -> bool:
    return first.answer in second.wrong and second.answer in first.wrong
