"""A task that has nothing to do with grids."""

import functools

from oddgrid.grpo import Example, TaskData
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
