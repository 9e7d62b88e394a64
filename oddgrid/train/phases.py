"""A run's two phases, the SFT warm-up and the main one. They differ only in the data that this file gives them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
from PIL import Image

from oddgrid.envs import Example, TaskData
from oddgrid.io import terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.threads import cores, map_ahead
from oddgrid.train.curriculum import Curriculum, Mixture
from oddgrid.train.optimizer import main_optimizer, warmup_optimizer
from oddgrid.train.run import Run, batch_splits
from oddgrid.train.step import Batch, Substitute, Trainer
from oddgrid.train.workdir.folder import Workdir, planned_steps
from oddgrid.train.workdir.inputs import note_unreadable
from oddgrid.train.workdir.progress import MAIN, WARMUP

_PIXELS_AHEAD = 400_000_000  # The images of a step with more are read as they are needed, and not all held at once.


@dataclass(frozen=True)
class Phase:
    name: str
    title: str
    run: Run
    trainer: Trainer
    order: Curriculum | Mixture
    steps: int
    validate_every: int
    stop_accuracy: float = float("inf")

    def stage(self, step: int) -> int | str:
        return WARMUP if self.name == WARMUP else self.order.stage(step)

    def validates(self, step: int) -> bool:
        """Also where the run once ended, so that the steps added since can be judged."""
        return (
            step % self.validate_every == 0
            or step == self.steps
            or (self.name == MAIN and step in self.run.steps_given)
        )

    def at(self, step: int) -> str:
        return f"step {step} of {self.run.settings.objective.name if self.name == MAIN else self.name}"

    def batches(self, steps: range) -> Iterator[tuple[int, Batch]]:
        """Each step's examples on this host. Their images are read while the step before runs."""
        return map_ahead(lambda step: (step, self._batch(step)), steps, workers=1, ahead=1)

    def substitutes(self, step: int) -> Substitute:
        def substitute(place: int, attempt: int) -> Example:
            example = self.run.data.train[self.order.substitute(step, place, attempt)]
            return _checked(example, self.run.workdir, read=False)

        return substitute

    def _batch(self, step: int) -> Batch:
        split = self.trainer.split
        indices = self.order.batch(step, split.prompts)
        places = split.deal([self.run.sizes[index] for index in indices], *self.run.policy.placement.host)
        own = [self.run.data.train[indices[place]] for place in places]
        pixels = sum(width * height for example in own for width, height in example.image_sizes)
        checked = functools.partial(_checked, workdir=self.run.workdir, read=pixels <= _PIXELS_AHEAD)
        return dict(zip(places, map_ahead(checked, own, workers=cores(), ahead=len(own)), strict=True))


def phases(run: Run) -> dict[str, Phase]:
    settings, seed = run.settings, run.settings.seed
    warmup, main = settings.warmup, settings.grpo
    # A run that was given more steps keeps the stages and the schedule that it began with.
    planned = dataclasses.replace(main, steps=planned_steps(run.steps_given))
    is_graded = len({example.difficulty for example in run.data.train}) > 1
    if not is_graded and (main.curriculum or warmup.easiest < 1):
        terminal.say("No example is harder than another, so there is no curriculum: every step draws from them all.")

    def warmup_order(difficulties: Sequence[float]) -> Curriculum:
        return Curriculum.easiest(difficulties, warmup.easiest if is_graded else 1, (seed, 0))

    def main_order(difficulties: Sequence[float]) -> Curriculum:
        if main.curriculum and is_graded:
            return Curriculum.three_stage(difficulties, planned.stage_steps, (seed, 1))
        return Curriculum.uniform(len(difficulties), (seed, 1))

    warmup_split, main_split = batch_splits(settings, jax.device_count())
    optimizer = warmup_optimizer(settings)
    sft = Trainer(settings.for_warmup(), run.env, run.policy, optimizer, warmup_split, taught_turns=warmup.turns)
    optimizer = main_optimizer(planned, settings.optimizer)
    trainer = Trainer(settings, run.env, run.policy, optimizer, main_split, run.teacher)
    first, second = _weighted(run.data, warmup_order), _weighted(run.data, main_order)
    return {
        WARMUP: Phase(WARMUP, "warm-up", run, sft, first, warmup.steps, warmup.validate_every, warmup.stop_accuracy),
        MAIN: Phase(MAIN, trainer.algorithm.title, run, trainer, second, main.steps, main.validate_every),
    }


def _weighted(data: TaskData, order: Callable[[Sequence[float]], Curriculum]) -> Curriculum | Mixture:
    """One curriculum over all the examples, or if the sources have weights, one for each."""
    if not data.weights:
        return order([example.difficulty for example in data.train])
    members = [[n for n, example in enumerate(data.train) if example.source == name] for name in data.weights]
    require(
        all(members) and sum(map(len, members)) == len(data.train) and min(data.weights.values()) > 0,
        "The task must give a weight above 0 to each source of its training examples, and to no other.",
    )
    curricula = [order([data.train[n].difficulty for n in own]) for own in members]
    return Mixture(curricula, members, list(data.weights.values()))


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
