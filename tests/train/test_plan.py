"""The plan, on CPU devices. `.ci/run` makes one with the TPU compiler."""

import dataclasses

import jax
import pytest

from oddgrid.distributed.chips import Machine
from oddgrid.distributed.placement import STRATEGIES, Program
from oddgrid.io.errors import UserError
from oddgrid.train import Settings
from oddgrid.train.estimate import estimate
from oddgrid.train.plan import dry_run, plan_on
from tests.train.runs import Trainer
from tests.train.tasks import Digits

GRPO = {"prompts": 8, "updates": 1, "max_reply_tokens": 4, "max_prompt_tokens": 24}


@pytest.mark.parametrize(
    ("strategy", "name", "model"),
    [("fsdp", "grpo", {}), ("pmap", "exact", {"lora_rank": 2, "train_vision": False, "connector": {"train": "whole"}})],
)
def test_a_plan_launches_the_programs_that_a_step_runs(warm, monkeypatch, strategy, name, model):
    program, ran = STRATEGIES[strategy].program, set()

    def recorded(self, function, *arguments, **options):
        real = program(self, function, *arguments, **options)
        return Program(
            lambda *inputs: ran.add(function.__name__.strip("_").replace("_", " ")) or real(*inputs), real.lower
        )

    monkeypatch.setattr(STRATEGIES[strategy], "program", recorded)
    monkeypatch.setattr("oddgrid.distributed.chips.memory", lambda device: 1)
    sections = {"model": model, "objective": {"name": name}, "grpo": GRPO}
    trainer = Trainer(warm, Digits(), devices=4, micro_batch=1, strategy=strategy, **sections)
    ran.clear()
    trainer.step(0)
    settings = Settings.from_config(sections | {"parallel": {"strategy": strategy}})
    launches = dry_run(trainer.policy.config, settings, jax.devices()).launches
    assert set(launches) == ran and {"gradient", "reference", "update"} < ran

    really = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves((trainer.state, trainer.policy.frozen)))
    gradients = sum(x.addressable_shards[0].data.nbytes for x in trainer.state.trainable.values())
    assert really + gradients <= launches["update"].held < 1.5 * (really + gradients)


def test_a_plan_says_what_fits(warm, monkeypatch):
    settings = Settings.from_config({"model": {"name": warm}, "objective": {"name": "sft"}, "grpo": GRPO})
    monkeypatch.setattr("oddgrid.distributed.chips.memory", lambda device: 10**9)
    made = plan_on(settings, jax.devices(), "four")
    assert made.fits and made.micro_batch == 2 and made.flops[0] < made.flops[1]
    assert [row[0] for row in made.table().rows] == ["zeros", "gradient", "update"]
    held = estimate(settings, Machine("four", 4, 10**9)).phases["gradient"].held
    assert 0.95 < held / made.needs["update"].held <= 1  # The plan also counts the batch, which is not small here.
    assert "does not fit" in " ".join(dataclasses.replace(made, limit=made.needs["gradient"].held).table().notes)


@pytest.mark.parametrize(
    ("name", "devices", "gigabytes"), [(" 24GB", 1, 22.08), ("8x80gb", 8, 73.6), ("v4-32", 16, 33.02)]
)
def test_machines_by_name(name, devices, gigabytes):
    machine = Machine.named(name)
    assert (machine.devices, round(machine.memory / 1e9, 2)) == (devices, gigabytes)


@pytest.mark.parametrize("name", ["h100", "0gb", "0x24gb", "v5e-6", ""])
def test_an_unknown_machine_is_refused(name):
    with pytest.raises(UserError, match=r"Unknown topology|a slice here has"):
        Machine.named(name)


def test_an_estimate_follows_the_strategy_and_the_validation_batch():
    def estimated(machine, **parallel):
        model = {"name": "Qwen/Qwen3-VL-2B-Instruct", "dtype": "bfloat16", "remat": True}
        return estimate(Settings.from_config({"model": model, "parallel": parallel}), Machine.named(machine))

    one, eight, wide = estimated("24gb"), estimated("8x24gb"), estimated("8x24gb", validation_batch=64)
    assert one.title.endswith("pmap") and "should not fit" in one.table().notes[0]
    assert eight.title.endswith("fsdp") and "should fit" in eight.table().notes[0]
    assert eight.phases["gradient"].held == one.phases["gradient"].held / 8
    assert wide.peak == sum(wide.phases["validation"]) > wide.limit
