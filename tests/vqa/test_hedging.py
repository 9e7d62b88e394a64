"""GRPO from a policy that lists every answer in half of its replies."""

import json

import pytest

from oddgrid.train import train
from tests.helpers import read_rows
from tests.train.runs import config


def contains(reply, record):
    return record["answer"] in reply


@pytest.mark.slow
@pytest.mark.parametrize(("reward", "least", "most"), [("auto", 0, 0.1), (f"{__file__}:contains", 0.9, 1)])
def test_the_default_reward_does_not_teach_hedging_and_a_lax_one_does(tmp_path, reward, least, most):
    """Nothing in a question tells its answer, so a reward that paid for a list would make that the best reply."""
    with (tmp_path / "data.jsonl").open("w") as file:
        for n in range(12):
            reply = ["1 or 2 or 3", "3, 2, 1"][n % 2] if n < 6 else str(n % 3 + 1)
            chat = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": reply}]
            file.write(json.dumps({"messages": chat, "answer": str(n % 3 + 1)}) + "\n")
    (tmp_path / "test.jsonl").write_text((tmp_path / "data.jsonl").read_text())
    task = {"name": "vqa", "train": f"{tmp_path}/data.jsonl", "validation": f"{tmp_path}/test.jsonl", "reward": reward}
    warmup = {"steps": 80, "prompts": 12, "learning_rate": 1e-2, "validate_every": 80}
    grpo = {
        "steps": 40,
        "prompts": 4,
        "replies": 8,
        "max_reply_tokens": 12,
        "learning_rate": 3e-3,
        "validate_every": 40,
    }
    others = {"logging": {"groups": 4}, "checkpoint": {"every": 999}}
    train(config(task=task, warmup=warmup, grpo=grpo, **others), tmp_path / "run")
    groups = read_rows(tmp_path / "run/rollouts.jsonl")
    before, after = (
        [len(one["reply"]) > 2 for group in own for one in group["replies"]] for own in (groups[:4], groups[-20:])
    )
    print(f"Hedges under {reward}: {sum(before) / len(before):.0%}, and then {sum(after) / len(after):.0%}.")
    assert 0.25 < sum(before) / len(before) < 0.75 and least <= sum(after) / len(after) <= most
