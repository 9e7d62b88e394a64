"""Slow, failing and stateful rewards and tools. A barrier shows that calls overlap, so nothing here is timed."""

import asyncio
import contextlib
import random
import threading
import time

import pytest

from oddgrid import UserError
from oddgrid.bench.task import OddGridEnv
from oddgrid.envs import Example, play
from oddgrid.envs.playing import GREEDY
from oddgrid.envs.reward_functions import RewardRecord
from oddgrid.envs.weighted_sum import WeightedSum
from oddgrid.io import registry, sources
from oddgrid.rollout import Call, Episode, Outcome, Reply, ToolCall
from oddgrid.rollout.workers import Workers

EXAMPLES = [Example(str(n), str(n), (), (), "") for n in range(12)]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("oddgrid.rollout.workers._FIRST_PAUSE", 0)


class Echo:
    batch_size = 5

    def __init__(self):
        self.batches = []

    def answer(self, requests):
        self.batches.append([request.prompt for request in requests])
        return [Reply(request.prompt) for request in requests]


class Plain:
    def episode(self, example):
        return example.episode()

    def rewards(self, example, outcomes):
        return {"value": [float(outcome.response) for outcome in outcomes]}


def played(env, model=None, samplings=GREEDY, **options):
    return dict(play(env, [(one, samplings) for one in EXAMPLES], model or Echo(), Workers(**options)))


def summed(*functions, replies=8):
    names = ",".join(registry.hold(function.__name__, function) for function in functions)
    total = WeightedSum(names, {}, lambda example: RewardRecord("row 1", (), "", "", {}))
    return lambda: total.start(EXAMPLES[0], [Outcome("", str(n)) for n in range(replies)], Workers()).combine()


def test_a_reward_that_waits_moves_to_threads_and_one_that_needs_signals_does_not():
    together, threads = threading.Barrier(6, timeout=20), set()

    def judge(reply, record):
        time.sleep(0.1) if reply in "01" else together.wait()
        return float(reply)

    def verify(reply, record):
        import signal  # As math-verify does, which fails in any other thread.

        time.sleep(0.02)
        threads.add(threading.current_thread())
        return bool(signal)

    parts = summed(judge, verify)()
    assert parts["judge"].tolist() == [*range(8)] and threads == {threading.main_thread()}


def test_coroutines_run_together_on_one_loop():
    loops, together = set(), asyncio.Barrier(8)

    async def judge(reply, record):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(together.wait(), 20)
        return 1

    grade = summed(judge)
    assert grade()["judge"].sum() == grade()["judge"].sum() == 8 and len(loops) == 1


def test_no_more_calls_than_the_limit_and_the_same_results_in_any_order():
    class Slow(Plain):
        running, most, lock = 0, 0, threading.Lock()

        def rewards(self, example, outcomes):
            with self.lock:
                self.running += 1
                self.most = max(self.most, self.running)
            time.sleep(0.06 + random.random() / 20)
            with self.lock:
                self.running -= 1
            return super().rewards(example, outcomes)

    groups = played(env := Slow(), limit=3)
    assert [(n, group.rewards.item()) for n, group in groups.items()] == [(n, n) for n in range(12)]
    assert 1 < env.most <= 3 and groups[7].accuracies == 1


class Status(Exception):
    def __init__(self, status):
        self.status_code = status


@pytest.mark.parametrize(
    ("error", "failures", "calls", "cause"),
    [
        (Status(503), 2, 3, None),
        (ConnectionError("reset"), 9, 6, r"failed 6 times at .*test_playing.py, line \d+: ConnectionError: reset"),
        (Status(401), 1, 1, "Status"),
        (KeyError("label"), 1, 1, r"row 1, the reward flaky failed at .*test_playing.py, line \d+: KeyError"),
    ],
)
def test_only_a_failure_that_may_pass_is_tried_again(error, failures, calls, cause):
    made = []

    def flaky(reply, record):
        made.append(reply)
        if len(made) <= failures:
            raise error
        return 1

    with pytest.raises(UserError, match=cause) if cause else contextlib.nullcontext():
        assert summed(flaky, replies=8 if cause else 1)()["flaky"] == 1
    assert len(made) == calls


class WithTool(Plain):
    """It asks the model, gives the reply to a tool, and asks again with the result."""

    def __init__(self, tool):
        self.tool, self.open, self.opened = tool, set(), 0

    @contextlib.contextmanager
    def episode(self, example):
        def step(turn, told):
            if turn == 1:
                return 2, (ToolCall(self.tool, told),)
            return turn + 1, told[0] if turn == 3 else (Call("ask", told[0] if told else example.prompt, (), 9),)

        self.opened += 1
        self.open.add(own := (example.id, self.opened))
        try:
            yield Episode(example.id, 0, step, None)
        finally:
            self.open.remove(own)

    def rewards(self, example, outcomes):
        assert sum(id == example.id for id, _ in self.open) == len(outcomes), "they are still open"
        return super().rewards(example, outcomes)


def test_tools_overlap_and_what_shares_a_batch_does_not_depend_on_them():
    together = threading.Barrier(24, timeout=20)

    def slow(text):
        together.wait()
        time.sleep(random.random() / 20)
        return f"{text}0"

    models, envs = (Echo(), Echo()), (WithTool(slow), WithTool(lambda text: f"{text}0"))
    for env, model in zip(envs, models, strict=True):
        groups = played(env, model, GREEDY * 2)
        assert [groups[n].rewards.tolist() for n in range(12)] == [[10 * n] * 2 for n in range(12)]
        assert (env.opened, env.open) == (24, set())
    assert models[0].batches == models[1].batches


def test_a_tool_that_fails_ends_its_episode_alone_and_a_failed_run_closes_all():
    groups = played(env := WithTool(lambda text: str(12 / int(text))))
    assert "ZeroDivisionError" in groups[0].outcomes[0].error and groups[0].rewards == 0 and groups[3].rewards == 4
    env.tool = lambda text: "no number"
    with pytest.raises(UserError, match="rewards for example '0' failed"):
        played(env)
    assert not env.open


def test_a_subclass_of_a_shipped_env_has_its_own_rewards():
    class Mine(OddGridEnv):
        accuracy = None

        def rewards(self, example, outcomes):
            return {"mine": [42]}

    assert played(Mine())[0].rewards == 42


def test_a_held_object_is_known_by_the_values_that_it_captured():
    def scaled(factor):
        return lambda reply, record: factor

    def mark(value):
        return sources.digests(registry.hold("it", value))

    assert mark(scaled(1)) == mark(scaled(1)) != mark(scaled(2)) and mark(WithTool(abs)) != mark(WithTool(scaled(1)))
