"""How likely each of a few words is to be a reply's answer."""

import math
import re
from collections.abc import Mapping, Sequence

from oddgrid.reading import AnswerType, CutOff, after_thinking, read_answer, read_choice
from oddgrid.rollout.models import Reply

LEAST_MASS = 0.01  # If the choices together are less likely than this to open the reply, its text decides.


def choice_weights(first_token: Mapping[str, float], choices: Sequence[str], text: str = "") -> list[float]:
    """The probability that the reply opens with each choice.

    A token that is only the start of a word counts for the word that `text` went on to, or else for the only choice
    that starts so.
    """
    weights, opening = dict.fromkeys((choice.lower() for choice in choices), 0.0), re.match(r"\W*(\w*)", text.lower())
    said = opening[1] if opening else ""
    for token, logp in first_token.items():
        if start := token.strip().lower():
            meant = [said] if said.startswith(start) and start not in weights else list(weights)
            fitting = [start] if start in weights else [word for word in meant if word.startswith(start)]
            if len(fitting) == 1 and fitting[0] in weights:
                weights[fitting[0]] += math.exp(logp)
    return [weights[choice.lower()] for choice in choices]


def choice_probabilities(reply: Reply, choices: Sequence[str]) -> tuple[float, ...]:
    """They add up to 1. There are none if neither the likeliest tokens nor the text name a choice."""
    reasons = after_thinking(reply.text) != reply.text
    weights = choice_weights({} if reasons else reply.first_token, choices, reply.text)
    if sum(weights) < LEAST_MASS:
        named = _named_choice(reply, [choice.lower() for choice in choices])
        weights = [float(choice.lower() == named) for choice in choices]
    return tuple(round(weight / sum(weights), 4) for weight in weights) if any(weights) else ()


def _named_choice(reply: Reply, choices: Sequence[str]) -> str | None:
    """A call that asks for a choice has few tokens, so a reply of one word counts as whole."""
    text = CutOff(reply.text) if reply.is_cut_off and len(reply.text.split()) > 1 else reply.text
    if set(choices) == {"yes", "no"}:
        said = read_answer(text, AnswerType.YES_NO)
        return None if said is None else "yes" if said else "no"
    named = read_choice(text, {choice.upper(): choice * (len(choice) > 1) for choice in choices})
    return named and named.lower()
