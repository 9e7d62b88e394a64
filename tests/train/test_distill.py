import dataclasses
import shutil

import jax
import numpy as np
import pytest

from oddgrid import UserError
from oddgrid.envs import Hint, play
from oddgrid.envs.hints import Hinted, with_hint
from oddgrid.envs.playing import GREEDY
from oddgrid.rollout import IMAGE, Message, Reply
from oddgrid.rollout.workers import Workers
from oddgrid.train import Example, prepare, train
from oddgrid.vlm import VLM, TokenTree, collate, open_pretrained, score_tree
from oddgrid.vqa.task import VqaTask
from tests.helpers import noise_image
from tests.train.runs import Trainer, assert_same_run, config
from tests.train.tasks import Chat

CLUE = noise_image(8, 16, 7)
GRPO = {"replies": 4, "max_reply_tokens": 4}


class HintedChat(Chat):
    def hint(self, example):
        return Hint(example.target, (CLUE,))


def test_the_loss_and_its_gradient_equal_a_direct_computation_over_two_turns(warm):
    trainer = Trainer(warm, HintedChat(), grpo=GRPO, objective={"name": "distill"}, optimizer={"clip_norm": 1e9})
    processor, model = trainer.policy.processor, trainer.policy.config
    rollouts = trainer.collect(0)
    students, teachers, replies = [], [], []
    for group in (rollout.attempts[-1] for rollout in rollouts.values()):
        example = group.example
        for first, second in (outcome.turns for outcome in group.outcomes):
            hinted = [Message("system", "Be brief."), Message("user", (IMAGE, "Which?\n", IMAGE, example.target))]
            later = [Message("assistant", first.reply.text, first.reply.tokens), Message("user", ("And ", IMAGE, "?"))]
            shown, crop = [example.images[0](), CLUE], noise_image(8, 8, first.reply.text.startswith("1"))
            teachers += [processor.encode(hinted, shown), processor.encode(hinted + later, [*shown, crop])]
            students += [first.reply.prompt, second.reply.prompt]
            replies += [first.reply.tokens, second.reply.tokens]
    alone = TokenTree.of([[reply] for reply in replies], 4, 1, 4)
    mask = np.arange(4) < np.array(list(map(len, replies)))[:, None]

    @jax.jit
    def direct(weights, students, teachers):
        def logp(weights, prompts):
            return score_tree(VLM.with_weights(model, weights), prompts, alone, 0.7)[0][:, 0]

        own, backward = jax.vjp(lambda weights: logp(weights, students), weights)
        gap = (own - logp(weights, teachers)) * mask / mask.sum()
        return gap.sum(), backward(gap)[0]

    loss, gradients = direct(trainer.initial, collate(students, model), collate(teachers, model))
    row = trainer.learn(rollouts)
    assert abs(loss) > 1e-3 and row["loss"] == pytest.approx(float(loss), abs=1e-5) == row["teacher_kl"]
    for name, gradient in gradients.items():
        np.testing.assert_allclose(trainer.moments()[name], 0.1 * gradient, atol=5e-4 * np.abs(gradient).max() + 1e-8)
    assert all(np.array_equal(trainer.state.reference[name], x) for name, x in trainer.initial.items())
    assert trainer.moved(), "the student learns, and its teacher stays"

    same = Trainer(
        warm, HintedChat(), grpo=GRPO, objective={"name": "distill", "teacher": warm}, teacher=open_pretrained(warm)
    ).step(0)
    assert abs(same["loss"]) < 1e-5 and same["gradient_norm"] < 1e-3 * row["gradient_norm"]


@pytest.mark.slow
def test_a_student_nears_a_runs_model_which_it_keeps_a_copy_of_and_resumes_under_fsdp(warm, tmp_path, signal_at):
    shutil.copytree(warm.removesuffix("/export"), tmp_path / "other")
    own = config(
        model={"name": f"{tmp_path}/other/base"},
        objective={"name": "distill", "teacher": f"{tmp_path}/other"},
        grpo={"steps": 36, "prompts": 8, "replies": 8, "learning_rate": 1e-2},
        checkpoint={"every": 18},
        parallel={"strategy": "fsdp"},
    )
    rows = train(own, tmp_path / "whole")
    assert "val_teacher_accuracy" in rows[0] and rows[-2]["teacher_kl"] < 0.8 * rows[0]["teacher_kl"]
    prepare(own, tmp_path / "stopped")
    for name in ("export", "checkpoints"):
        shutil.rmtree(tmp_path / "other" / name)
    signal_at(3, 1)
    with pytest.raises(KeyboardInterrupt):
        train(own, tmp_path / "stopped")
    train(own, tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_a_teacher_that_cannot_teach_is_refused(warm, tiny_folder, tmp_path):
    for number, (objective, cause) in enumerate(
        [
            ({"name": "distill"}, "needs a teacher"),
            ({"name": "distill", "loss": "sequence"}, "would not use the teacher"),
            ({"teacher": warm}, "is for objective.name=distill"),
            ({"name": "distill", "teacher": str(tiny_folder)}, "another tokenizer"),
        ]
    ):
        with pytest.raises(UserError, match=cause):
            train(config(model={"name": warm}, objective=objective), tmp_path / str(number))


def test_a_hint_follows_the_question_and_only_the_teacher_is_validated_with_it():
    shots = (Message("user", (IMAGE, "One?")), Message("assistant", "1"), Message("user", (IMAGE, "Two?")))
    later = (Message("assistant", "Zoom."), Message("user", (IMAGE,)))
    messages, shown = with_hint(Example("", shots, (), (), ""), shots + later, "abc", "Psst.", "h")
    assert shown == tuple("abhc") and messages[2].parts == (IMAGE, "Two?", "\n", IMAGE, "Psst.")
    assert (*messages[:2], *messages[3:]) == (*shots[:2], *later)

    class Repeating:
        batch_size = 4

        def answer(self, requests):
            return [Reply(one.prompt[1].text if CLUE in one.images else "") for one in requests]

    asked = [(example, GREEDY) for example in HintedChat().load().validation]
    for env, right in ((HintedChat(), 0), (Hinted(HintedChat()), 2)):
        assert sum(group.accuracies.item() for _, group in play(env, asked, Repeating(), Workers())) == right


def test_a_column_is_the_teachers_hint_unless_the_student_sees_it_too(tmp_path):
    (tmp_path / "data.csv").write_text(
        "question,answer,clue,hint\n" + "".join(f"Q{n}?,{n},c{n},h{n}\n" for n in range(9))
    )
    task = VqaTask(train=f"{tmp_path}/data.csv", hint="clue")
    example = task.load().train[0]
    assert dataclasses.astuple(task.hint(example)) == (f"c{example.target}", ()) and "c" not in example.answer.question
    assert VqaTask(train=f"{tmp_path}/data.csv").hint is None
    with pytest.raises(UserError, match="student would see it too"):
        VqaTask(train=f"{tmp_path}/data.csv", hint="hint").load()
