import pytest

from oddgrid.train import train
from tests.helpers import read_rows
from tests.train.runs import config
from tests.train.tasks import Chat


class TaughtChat(Chat):
    def demonstration(self, example):
        return ["1", "2"]

    def metrics(self, example, outcomes):
        return {"replies_of_ended": len(outcomes[0].turns)}


@pytest.mark.slow
def test_a_warm_up_of_one_turn_leaves_the_second_to_the_main_phase(tmp_path):
    own = config(warmup={"steps": 2, "turns": 1}, grpo={"steps": 2}, objective={"name": "sft"})
    train(own, tmp_path / "run", env=TaughtChat())
    taught = [row for row in read_rows(tmp_path / "run/metrics.jsonl") if row["step"] == 1]
    assert [row.get("replies_of_ended") for row in taught] == [None, 2]
