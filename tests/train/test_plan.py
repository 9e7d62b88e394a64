"""Plans on CPU devices. test_gpu_plan.py makes them with the GPU's compiler."""

import dataclasses

import jax
import pytest

from oddgrid.cli import evaluate, train
from oddgrid.distributed.chips import Chip, Machine
from oddgrid.distributed.inference import Replicas
from oddgrid.distributed.placement import STRATEGIES, Program, title
from oddgrid.io.errors import UserError
from oddgrid.planning.estimate import estimate_training
from oddgrid.planning.training import dry_run, plan_training
from oddgrid.train import Settings
from tests.train.runs import Trainer
from tests.train.tasks import Digits

GRPO = {"prompts": 8, "updates": 1, "max_reply_tokens": 4, "max_prompt_tokens": 24}
PAPER = "--config=configs/grpo_curriculum.py"


@pytest.mark.parametrize(
    ("strategy", "name", "model"),
    [("fsdp", "grpo", {}), ("pmap", "exact", {"lora_rank": 2, "train_vision": False, "connector": {"train": "whole"}})],
)
def test_a_plan_launches_the_programs_that_a_step_runs(warm, monkeypatch, strategy, name, model):
    ran = set()

    def recording(program):
        def recorded(self, function, *arguments, **options):
            real = program(self, function, *arguments, **options)
            return Program(lambda *inputs: ran.add(title(function)) or real(*inputs), real.lower)

        return recorded

    for placement in (STRATEGIES[strategy], Replicas):
        monkeypatch.setattr(placement, "program", recording(placement.program))
    sections = {"model": model, "objective": {"name": name}, "grpo": GRPO}
    trainer = Trainer(warm, Digits(), devices=4, micro_batch=1, strategy=strategy, **sections)
    ran.clear()
    trainer.step(0)
    settings = Settings.from_config(sections | {"parallel": {"strategy": strategy}})
    launches = dry_run(trainer.policy.config, settings, jax.devices()).ledger.launches
    assert set(launches) == ran and {"gradient", "reference", "update"} < ran

    really = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves((trainer.state, trainer.policy.frozen)))
    gradients = sum(x.addressable_shards[0].data.nbytes for x in trainer.state.trainable.values())
    assert really + gradients <= launches["update"].held < 1.5 * (really + gradients)


def test_a_plan_says_what_fits_and_which_attention_has_no_kernel(warm):
    settings = Settings.from_config({"model": {"name": warm}, "objective": {"name": "sft"}, "grpo": GRPO})
    made = plan_training(settings, jax.devices(), "four", Chip("cpu", 10**9, 1e9, 1e9))
    assert made.fits and [row[0] for row in made.table().rows] == ["zeros", "gradient", "update"]
    assert made.table().rows[1][-1] == "node NO, prompt NO, vision NO"
    held = estimate_training(settings, Machine("four", 4, 10**9)).phases["gradient"].held
    assert 0.95 < held / made.needs["update"].held <= 1  # The plan also counts the batch, which is not small here.
    assert "does not fit" in " ".join(dataclasses.replace(made, limit=made.needs["gradient"].held).table().notes)


@pytest.mark.parametrize(
    ("name", "devices", "on_host", "gigabytes"),
    [(" 24GB", 1, 1, 22.08), ("16x80gb", 16, 8, 73.6), ("v4-32", 16, 4, 33.02), ("2xL4", 2, 2, 21.63)],
)
def test_machines_by_name(name, devices, on_host, gigabytes):
    machine = Machine.named(name)
    assert (machine.devices, machine.host_devices, round(machine.memory / 1e9, 2)) == (devices, on_host, gigabytes)


@pytest.mark.parametrize("name", ["h900", "0gb", "0x24gb", "v5e-6", ""])
def test_an_unknown_machine_is_refused(name):
    with pytest.raises(UserError, match=r"Unknown topology|a slice here has"):
        Machine.named(name)


def test_an_estimate_follows_the_strategy():
    settings = Settings.from_config(
        {"model": {"name": "Qwen/Qwen3-VL-2B-Instruct", "dtype": "bfloat16", "remat": True}}
    )
    one, eight = (estimate_training(settings, Machine.named(name)) for name in ("24gb", "8x24gb"))
    assert one.title.endswith("pmap") and "should not fit" in one.table().notes[0]
    assert eight.title.endswith("fsdp") and "should fit" in eight.table().notes[0]
    assert eight.phases["gradient"].held == one.phases["gradient"].held // 8


@pytest.mark.parametrize(
    ("main", "arguments", "remedy"),
    [
        (train.main, [PAPER, "--plan=l4"], "Set model.lora_rank"),
        (train.main, [f"{PAPER}:24gb", "--plan=l4", "--config.parallel.micro_batch=64"], "lower parallel.micro_batch"),
        (evaluate.main, ["--bench=uhr_micro", "--plan=l4"], "lower --max_pixels"),
        (evaluate.main, ["--bench=uhr_micro", "--plan=16gb"], "Take more devices"),
    ],
)
def test_a_plan_that_does_not_fit_names_the_setting(main, arguments, remedy, capsys, monkeypatch):
    monkeypatch.setattr("oddgrid.cli.plans.leave_accelerators_alone", lambda flags: None)
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    assert remedy in capsys.readouterr().err


def test_a_slice_can_stop_after_the_estimate(capsys, monkeypatch):
    monkeypatch.setattr("oddgrid.cli.plans.leave_accelerators_alone", lambda flags: None)
    train.main([PAPER, "--plan=v5e-16", "--estimate_only"])
    evaluate.main(["--bench=uhr_micro", "--plan=v5e-4", "--estimate_only"])
    printed = capsys.readouterr().out
    assert "on v5e-16, by fsdp" in printed and "each replica sharded over 2" in printed
