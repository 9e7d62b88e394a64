"""A run's two phases, the SFT warm-up and the main one. They differ only in the data that this file gives them."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from oddgrid.io import terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.threads import cores, in_groups, map_ahead
from oddgrid.train.curriculum import Curriculum
from oddgrid.train.inputs import note_unreadable
from oddgrid.train.methods.base import Slot
from oddgrid.train.optimizer import main_optimizer, warmup_optimizer
from oddgrid.train.run import Run
from oddgrid.train.step import Rollouts, Step
from oddgrid.train.task import Example
from oddgrid.train.workdir import Workdir, planned_steps
from oddgrid.vlm.model import Weights

_PIXELS_AHEAD = 400_000_000  # The images of a step with more are read as they are needed, and not all held at once.

WARMUP, MAIN = "warmup", "grpo"  # As checkpoints name them, whatever the main phase's method is.


@dataclass(frozen=True)
class Phase:
    name: str
    title: str
    run: Run
    step: Step
    order: Curriculum
    steps: int
    validate_every: int
    stop_accuracy: float = float("inf")
    max_accuracy: float = 1.0

    def stage(self, step: int) -> int | str:
        return WARMUP if self.name == WARMUP else self.order.stage(step)

    def validates(self, step: int) -> bool:
        """Also where the run once ended, so that the steps added since can be judged."""
        return step % self.validate_every == 0 or (self.name == MAIN and step in self.run.steps_given)

    def at(self, step: int) -> str:
        return f"step {step} of {self.run.settings.objective.name if self.name == MAIN else self.name}"

    def batches(self, steps: range) -> Iterator[tuple[int, list[list[Slot]]]]:
        """Each step's slots on this host, by update. Their images are read while the step before runs."""
        return map_ahead(lambda step: (step, self._slots(step)), steps, workers=1, ahead=1)

    def collect(self, trainable: Weights, step: int, slots: list[list[Slot]]) -> Rollouts:
        def substitute(place: int, attempt: int) -> Example:
            return _checked(
                self.run.examples[self.order.substitute(step, place, attempt)], self.run.workdir, read=False
            )

        return self.step.collect(trainable, step, slots, substitute)

    def _slots(self, step: int) -> list[list[Slot]]:
        split, examples = self.step.split, self.run.examples
        indices = self.order.batch(step, split.prompts)
        dealt = split.deal([self.run.sizes[index] for index in indices], *self.run.policy.placement.host)
        places = [place for update in dealt for place in update]
        own = [examples[indices[place]] for place in places]
        pixels = sum(width * height for example in own for width, height in example.image_sizes)
        checked = functools.partial(_checked, workdir=self.run.workdir, read=pixels <= _PIXELS_AHEAD)
        return in_groups(
            list(map(Slot, places, map_ahead(checked, own, workers=cores(), ahead=len(own)))), len(dealt[0])
        )


def phases(run: Run) -> dict[str, Phase]:
    settings, seed = run.settings, run.settings.seed
    warmup, main = settings.warmup, settings.grpo
    # A run that was given more steps keeps the stages and the schedule that it began with.
    planned = dataclasses.replace(main, steps=planned_steps(run.steps_given))
    difficulties = [example.difficulty for example in run.examples]
    graded = len(set(difficulties)) > 1
    if main.curriculum and graded:
        order = Curriculum.three_stage(difficulties, planned.stage_steps, (seed, 1))
    else:
        order = Curriculum.uniform(len(difficulties), (seed, 1))
    if not graded and (main.curriculum or warmup.easiest < 1):
        terminal.say("No example is harder than another, so there is no curriculum: every step draws from them all.")
    return {
        WARMUP: Phase(
            WARMUP,
            "warm-up",
            run,
            Step(run.policy, run.methods[0], warmup_optimizer(settings), run.splits[0]),
            Curriculum.easiest(difficulties, warmup.easiest if graded else 1, (seed, 0)),
            warmup.steps,
            warmup.validate_every,
            warmup.stop_accuracy,
            warmup.max_accuracy,
        ),
        MAIN: Phase(
            MAIN,
            settings.objective.title,
            run,
            Step(run.policy, run.methods[1], main_optimizer(planned, settings.optimizer), run.splits[1]),
            order,
            main.steps,
            main.validate_every,
        ),
    }


def _checked(example: Example, workdir: Workdir, *, read: bool) -> Example:
    """Its loaders refuse an image of another size than it declares. With `read`, they have read the images already."""

    def load(index: int) -> Image.Image:
        try:
            image, declared = example.images[index](), example.image_sizes[index]
        except UserError as error:
            note_unreadable(workdir, example)
            raise UserError(f"Example {example.id!r}: {error} Mend it, and run the same command to go on.") from error
        require(
            image.size == declared,
            f"Example {example.id!r} declares a size of {declared}, but its image has {image.size}.",
        )
        return image

    require(
        len(example.images) == len(example.image_sizes),
        f"Example {example.id!r} has {len(example.images)} image(s) and {len(example.image_sizes)} size(s).",
    )
    indices = range(len(example.images))
    loader = [load(index) for index in indices].__getitem__ if read else load
    return dataclasses.replace(example, images=tuple(functools.partial(loader, index) for index in indices))
