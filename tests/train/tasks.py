"""Tasks that have nothing to do with grids."""

import functools
from pathlib import Path

import jax

from oddgrid.rollout import IMAGE, Call, Episode, Message
from oddgrid.train import Example, TaskData
from tests.helpers import noise_image


class Lengths:
    """Rewards replies by their length, so that a random model's groups differ. `flat` makes them tie."""

    def __init__(self, flat=False):
        self.flat = flat

    def load(self):
        sizes = [(8 * (1 + n % 3), 8 * (1 + n % 4)) for n in range(24)]
        examples = [
            Example(
                f"e{n}",
                "Which one is odd?"[: 5 + n],
                (functools.partial(noise_image, *size, n),),
                (size,),
                "2",
                difficulty=n,
            )
            for n, size in enumerate(sizes)
        ]
        return TaskData(examples, examples[:8], "noise")

    def parse(self, example, reply):
        return (0 if self.flat else len(reply) % 5,)

    def reward(self, parsed):
        return parsed[..., 0] / 4

    def score(self, example, reply):
        return reply == example.target


class Digits(Lengths):
    """Replies of two digits, which share their first. A near miss earns something, and an illegal reply nothing."""

    LEGAL = ("11", "12", "21", "22")

    def load(self):
        examples = [
            Example(
                f"e{n}", "Which?", (functools.partial(noise_image, 16, 16, n),), ((16, 16),), self.LEGAL[n % 4], None, n
            )
            for n in range(24)
        ]
        return TaskData(examples, examples[:4], "noise")

    def legal_replies(self, example):
        return self.LEGAL

    def parse(self, example, reply):
        return (2 * sum(a == b for a, b in zip(reply, example.target, strict=True)) if reply in self.LEGAL else 0,)


class Chat:
    """An `Env` of two turns. A first reply that starts with 1 is shown another image than any other reply."""

    load = Digits.load
    LEGAL = Digits.LEGAL

    def episode(self, example):
        opening = (Message("system", "Be brief."), Message("user", (IMAGE, example.prompt)))

        def step(turn, replies):
            if turn == 0:
                return 1, (Call("first", opening, ("whole",), 99),)
            if turn == 1:
                later = Message("assistant", replies[0]), Message("user", ("And ", IMAGE, "?"))
                return 2, (Call("second", (*opening, *later), ("whole", replies[0].startswith("1")), 99),)
            return turn, replies[0]

        return Episode(example.id, 0, step, lambda v: example.images[0]() if v == "whole" else noise_image(8, 8, v))

    def rewards(self, example, outcomes):
        return {
            "first": [outcome.turns[0].reply.text.startswith("1") for outcome in outcomes],
            "second": [outcome.response.endswith("2") for outcome in outcomes],
        }

    def accuracy(self, example, outcome):
        return outcome.response.endswith("2")


class Glances(Lengths):
    """An `Env` of one to three turns. A reply's length decides whether it goes on, and which image comes next."""

    NAME = "tests.train.tasks:Glances"

    @staticmethod
    def most_turns(_):
        return 3

    def episode(self, example):
        def step(call, replies):
            if replies:
                if len(call.views) == 3 or len(replies[0]) % 3 == 0:
                    return call, replies[0]
                later = Message("assistant", replies[0]), Message("user", ("And ", IMAGE, "?"))
                call = Call("look", call.prompt + later, (*call.views, len(replies[0]) % 2), 99)
            return call, (call,)

        first = Call("look", (Message("user", (IMAGE, example.prompt)),), ("whole",), 99)
        return Episode(
            example.id, first, step, lambda v: example.images[0]() if v == "whole" else noise_image(16, 8 + 8 * v)
        )

    def rewards(self, example, outcomes):
        return {"length": [len(outcome.response) % 5 / 4 + len(outcome.turns) for outcome in outcomes]}

    def accuracy(self, example, outcome):
        return len(outcome.turns) == 3


class Hanging(Lengths):
    """Its reward never returns from compiled code, and says that it has begun by making a file."""

    def __init__(self, mark):
        super().__init__()
        self.mark = Path(mark)

    def reward(self, parsed):
        jax.debug.callback(self.mark.touch, ordered=True)
        return jax.lax.while_loop(lambda x: x.min() >= 0, abs, parsed[..., 0])
