"""Times a step of multi-turn GRPO beside TRL's, in which the model calls Qwen3-VL's zoom tool.

    python benchmarks/zoom_step.py [--steps=25] [--out=runs/zoom_step]

A tiny Qwen3-VL with the real chat template is warmed up on the drawn roofs until it calls the tool. Each side trains
it on from there, with the same prompts, tool, crops and rewards. A side's figure is its median step, which leaves out
our compilation. Run nothing else meanwhile.

Two things differ. A call that cannot be parsed ends TRL's episode, where we send an error and take another turn. And
there is no KL term, so we skip the passes of groups whose rewards tie. `flat_groups` is their share.
"""

import argparse
import importlib.resources
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oddgrid.distributed import process
from oddgrid.io import files
from oddgrid.io.files import Json

_SIDE, _WARMUP_STEPS = 128, 300  # A view is 64 tokens.


def _config(model: Path, warmup_steps: int, steps: int) -> Any:
    from oddgrid.configs.zoom_grpo import get_config

    config: Any = get_config("cpu")
    config.model.update(name=str(model), max_pixels=_SIDE**2)
    config.task.update(validation_limit=8)
    config.task.zoom.update(action="box", side=_SIDE)
    config.warmup.update(steps=warmup_steps, prompts=8, learning_rate=3e-3, validate_every=_WARMUP_STEPS)
    config.warmup.update(stop_accuracy=1.0)
    config.optimizer.update(name="muon" if warmup_steps else "adamw")
    config.grpo.update(steps=steps, prompts=8, learning_rate=1e-5, schedule="constant", max_reply_tokens=40)
    config.grpo.update(curriculum=False)
    config.parallel.update(micro_batch=8)
    return config


def _task(config: Any) -> Any:
    from oddgrid.envs.env import create_env

    return create_env(config.task.to_dict())


def _create(config: Any) -> None:
    from oddgrid.vlm import create_tiny
    from oddgrid.vlm.messages import transcript

    data = _task(config).load()
    opening = data.train[0].prompt
    with files.staged_folder(Path(config.model.name)) as folder:
        create_tiny(folder, [transcript(opening), *opening[0].tools, *data.texts])
        template = importlib.resources.files("trl") / "chat_templates" / "qwen3_vl.jinja"
        (folder / "chat_template.jinja").write_bytes(template.read_bytes())


def _ours(config: Any) -> Json:
    from oddgrid.train import train

    with tempfile.TemporaryDirectory() as folder:
        rows = [row for row in train(config, folder) if "seconds" in row]
    medians = {key: statistics.median(row[key] for row in rows) for key in ("seconds", "sample_seconds")}
    return medians | {key: statistics.fmean(row[key] for row in rows) for key in ("zooms", "reward", "flat_groups")}


def _trl(config: Any) -> Json:
    import their_step
    import trl

    from map_agent.agent.zoom import zoom_step
    from oddgrid.rollout import Outcome
    from oddgrid.train import Settings
    from oddgrid.vlm.pretrained import peek_config
    from oddgrid.vlm.tool_calls import tool_call

    task, settings, zooms, rewards = _task(config), Settings.from_config(config), list[int](), list[float]()
    examples = task.load().train
    system, question = examples[0].prompt  # Every roof is asked about in the same words.

    class Processor(their_step.ImagesOnly):
        def apply_chat_template(self, *given: Any, tools: Any = None, **more: Any) -> Any:
            """With our description of the tool, which the model knows, and not the one that TRL derives."""
            return super().apply_chat_template(*given, tools=tools and list(map(json.loads, system.tools)), **more)

    class Scene:
        def reset(self, index: int, **_: Any) -> None:
            self.episode = task.episode(examples[index])
            self.state = zoom_step(self.episode.state, ())[0]

        def image_zoom_in_tool(self, bbox_2d: list[float], label: str, img_idx: int) -> Any:
            """Zooms.

            Args:
                bbox_2d: The box.
                label: Unused.
                img_idx: The image.
            """
            before, arguments = self.state, {"bbox_2d": bbox_2d, "label": label, "img_idx": img_idx}
            self.state = zoom_step(before, (tool_call("image_zoom_in_tool", arguments),))[0]
            if len(self.state.views) == len(before.views):
                return self.state.messages[-1].text
            words = [{"type": "text", "text": text} for text in [self.state.messages[-1].text] if text]
            return [{"type": "image", "image": self.episode.draw(self.state.views[-1])}, *words]

    def reward(completions: Sequence[Any], environments: Sequence[Scene], index: Sequence[int], **_: Any) -> Any:
        for completion, scene, own in zip(completions, environments, index, strict=True):
            said = completion[-1].get("content")
            state, answer = zoom_step(scene.state, (said if isinstance(said, str) else "",))
            outcome = Outcome("", answer if isinstance(answer, str) else "", state=state)
            rewards.append(sum(part[0] for part in task.rewards(examples[own], [outcome]).values()))
            zooms.append(len(state.views) - 1)
        return rewards[-len(completions) :]

    def row(index: int) -> Json:
        prompt = [{"role": "system", "content": system.text}, {"role": "user", "content": question.text}]
        return {"prompt": prompt, "image": examples[index].images[0]()}

    turns, limit = config.task.zoom.zooms + 1, settings.grpo.max_reply_tokens
    never = list(peek_config(config.model.name).placeholders)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.GRPOTrainer(
            config.model.name,
            reward,
            their_step.config_like(
                settings,
                folder,
                max_tool_calling_iterations=turns - 1,
                max_completion_length=settings.grpo.max_prompt_tokens,  # TRL counts the crops' tokens against it.
                generation_kwargs={"suppress_tokens": never, "max_new_tokens": limit},
            ),
            their_step.rows_of(len(examples), row),
            processing_class=Processor.of(config.model.name),
            environment_factory=Scene,
            callbacks=[clock := their_step.Clock()],
        )
        trainer.train()
    means = {"zooms": statistics.fmean(zooms), "reward": statistics.fmean(rewards)}
    return {"seconds": statistics.median(clock.seconds), **means, "version": trl.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--out", type=Path, default=Path("runs/zoom_step"), help="for the warmed-up model")
    flags = parser.parse_args()
    process.configure()  # Its allocator serves both sides.

    from oddgrid.train import train

    out = flags.out.resolve()
    warmup = _config(out / "random", _WARMUP_STEPS, 0)
    if not (out / "random").exists():
        _create(warmup)
    train(warmup, out / "warmup")
    config = _config(out / "warmup" / "export", 0, flags.steps)
    config.grpo.temperature = 0.6  # At 1, half of its boxes are illegal.
    theirs, ours = _trl(config), _ours(config)
    print(json.dumps({"speedup": theirs["seconds"] / ours["seconds"], "oddgrid": ours, "trl": theirs}, indent=1))


if __name__ == "__main__":
    main()
