import pytest
from oddgrid.configs.zoom_grpo import get_config

from oddgrid import UserError
from oddgrid.train import Settings, train
from tests.helpers import read_rows
from tests.train.runs import config
from tests.train.tasks import Chat


class TaughtChat(Chat):
    def demonstration(self, example):
        return ["1", "2"]

    def metrics(self, example, outcomes):
        return {"taught": len(outcomes[0].turns)}


@pytest.mark.slow
def test_a_warm_up_of_one_turn_leaves_the_second_to_the_main_phase(tmp_path):
    own = config(warmup={"steps": 2, "turns": 1}, grpo={"steps": 2}, objective={"name": "sft"})
    train(own, tmp_path / "run", env=TaughtChat())
    taught = [row for row in read_rows(tmp_path / "run/metrics.jsonl") if row["step"] == 1]
    assert [row["taught"] for row in taught] == [1, 2]


def test_no_other_method_follows_a_warm_up_that_left_out_the_answer():
    own = get_config("smolvlm")
    own.objective.name = "grpo"
    with pytest.raises(UserError, match=r"With objective\.name=grpo, set it to 0"):
        Settings.from_config(own)
    named = get_config("smolvlm", flags={"objective.name": "gspo"})
    assert not named.warmup.turns and named.grpo.learning_rate < own.grpo.learning_rate
