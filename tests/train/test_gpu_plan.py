"""The real programs, compiled for an H100 with no card. `pytest -m compiler` runs these, with the `cuda` extra."""

import dataclasses

import jax
import pytest

from oddgrid.cli import config_file
from oddgrid.distributed.chips import Machine
from oddgrid.distributed.topologies import described_devices
from oddgrid.planning import evaluation
from oddgrid.planning.estimate import estimate_training, planned_config
from oddgrid.planning.training import plan_training
from oddgrid.train import Settings
from oddgrid.vlm import Bucket, Compute, ImageOptions
from oddgrid.vlm.memory import Memory

pytestmark = pytest.mark.compiler
H100, LARGE = Machine.named("h100"), "Qwen/Qwen3-VL-8B-Instruct"


@pytest.fixture(scope="module", autouse=True)
def _as_in_a_command():
    with jax.default_matmul_precision(None), jax._src.config.enable_compilation_cache(False):
        yield


@pytest.fixture(scope="module")
def settings():
    return Settings.from_config(config_file.load(*config_file.locate("grpo_curriculum:paper")))


@pytest.fixture(scope="module")
def paper(settings):
    return plan_training(settings, described_devices(H100), "h100", H100.chip)


def planned(config, prompt):
    return evaluation.plan_evaluation("", config, prompt, 64, described_devices(H100), H100.chip)


@pytest.fixture(scope="module")
def large():
    config = planned_config(LARGE, None, Compute("bfloat16", attention="cudnn"))
    return config, planned(config, evaluation.largest_prompt(LARGE, config, ImageOptions()))


def test_every_attention_has_its_kernel(paper, large):
    in_trees = {"node": True, "prompt": True, "vision": True}
    engine = {"vision tower": {"vision": True}, "prefill": {"prompt": True}, "decode": {"decoding": True}}
    for plan, expected in ((paper, engine | {"reference": in_trees, "gradient": in_trees}), (large[1], engine)):
        assert {name: need.compiled.kernels for name, need in plan.needs.items() if need.compiled.kernels} == expected
        assert plan.fits


def test_decoding_copies_no_weight_and_moves_little_else(paper, large):
    for traffic in (paper.traffic, large[1].traffic):
        assert traffic.copied == 0 and traffic.program > traffic.weights and traffic.ratio <= 1.25


def test_the_checks_notice_a_copied_weight_and_a_lost_kernel(monkeypatch):
    config = planned_config(LARGE, None, Compute("bfloat16", attention="cudnn"))
    decoder, vision = dataclasses.replace(config.decoder, layers=2), dataclasses.replace(config.vision, layers=1)
    monkeypatch.setattr(evaluation, "for_inference", lambda name, weight, dtype: weight.astype("float32"))
    monkeypatch.setattr("oddgrid.vlm.layers.matmul", lambda x, kernel: x @ jax.lax.optimization_barrier(kernel))
    monkeypatch.setattr("oddgrid.vlm.attention.masked_flash_attention", lambda *_: None)
    plan = planned(dataclasses.replace(config, decoder=decoder, vision=vision), Bucket(64, 128))
    assert plan.traffic.copied > 0.2 * plan.traffic.weights and plan.needs["prefill"].compiled.kernels == {
        "prompt": False
    }


def test_the_gradient_and_the_update_peak_under_50_gb(paper):
    assert paper.needs["update"].compiled.own < 1e8, "the update is in place"
    assert all(paper.needs[name].held + paper.needs[name].compiled.own < 50e9 for name in ("gradient", "update"))


def test_the_model_of_memory_is_the_compilers_or_a_little_more(settings, paper, large):
    gradient, (config, plan) = paper.needs["gradient"], large
    estimate, memory = estimate_training(settings, H100), Memory(config)
    assert 1 <= sum(estimate.phases["gradient"]) / (gradient.held + gradient.compiled.own) < 1.1
    assert estimate.phases["sampling"].held == pytest.approx(paper.needs["empty pool"].held, rel=0.01)
    own = {name: need.compiled.own for name, need in plan.needs.items()}
    assert 1 <= memory.encoding(16_384) / own["vision tower"] < 1.6
    assert max(own["prefill"], own["decode"]) < memory.encoding(16_384)
