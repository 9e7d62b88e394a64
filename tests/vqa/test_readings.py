"""Datasets that could be misread: each is read rightly, or refused with its cause."""

import json

import pytest

from oddgrid import UserError
from oddgrid.rollout import Outcome
from oddgrid.vlm import IMAGE
from oddgrid.vqa import Columns, Rewards, VqaBenchmark, read_records
from tests.helpers import noise_image, parquet

ASK = {"question": "Which?"}
GOOD = ASK | {"answer": "B"}


@pytest.fixture
def write(tmp_path):
    for width, name in enumerate("abc", 4):
        noise_image(width, 4).save(tmp_path / f"{name}.png")

    def write(content, name="a.jsonl"):
        if name.endswith(".parquet"):
            (tmp_path / name).write_bytes(parquet(content))
        else:
            text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
            (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return write


def answers(*own):
    return [ASK | {"answer": one} for one in own]


def scores(path, replies, name="auto"):
    records, rewards = read_records(path), Rewards(name)
    rewards.check(records)
    return rewards.parts(records[0].example(), [Outcome("1", reply) for reply in replies])[name].tolist()


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("0,125", "0.125", "125"),
        ("3,1416", "3.1416", "31416"),
        ("3,5 m", "3.5 m", "3.5 km"),
        ("3,5 m", "3,5 m", "35 m"),
        ("-12,5%", "-12.5%", "12.5%"),
        ("1 234,5", "1234.5", "234.5"),
        ("1.234,5", "1234.5", "1.2345"),
        ("12\u00a0500", "12500", "12.5"),
        ("1,250", "1250", "1.25"),
        (["10", "10", "50", "50"], "[10, 10, 50, 50]", "10"),
        (["2", "2", "2", "3"], "2", "4"),
        ([3, "three"], "3", "4"),
        (["ship", 3], '["ship", 3]', "3"),
        (["ship", "car"], '["ship", "car"]', "bus"),
        ([{"answer": "red", "answer_id": 1}, {"answer": "maroon", "answer_id": 2}], "maroon", "blue"),
        ("3/4/2020", "3/4/2020", "6/8/2020"),
        ("03/04", "03/04", "0.75"),
        ("No. 5", "No. 5", "No. 7"),
        (["#DIV/0!"], "#DIV/0!", "0"),
    ],
)
def test_how_auto_reads_an_answer(write, answer, right, wrong):
    assert scores(write(answers(answer)), [right, wrong]) == [1, 0]


def test_a_named_reward_and_a_decimal_comma(write):
    path = write("question\tanswer\nWhich?\t0,125\n", "a.tsv")
    assert scores(path, ["0.125", "125"], "number") == scores(path, ["0,125", "0.125"], "exact") == [1, 0]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (answers("0,125", "1,250"), "line 2: the answer 1,250 may have a decimal mark"),
        (answers("3,5 m", "1.250 m"), "line 2: the answer 1.250 m may have a decimal mark"),
        (answers([30, 30, 20, 10, 45]), "line 1: .* oriented box"),
        (answers("3", "#DIV/0!"), "line 2: the answer is #DIV/0!"),
        (answers("3", "NaN"), "line 2: the answer is NaN"),
        ([GOOD | {"A": "x", "B": "y", "D": "z"}], "line 1: .* lettered A, B, D, without C"),
        ([GOOD | {"options": {"A": "x", "B": "y", "D": "z"}}], "line 1: .* lettered A, B, D, without C"),
        ([GOOD | {"option1": "x", "option2": "y", "option4": "z"}], "line 1: .* skip a number"),
        ([GOOD | {"alternatives": ["x", "y"]}], "line 1: the answers are letters.* alternatives"),
        ([ASK | {"options": ["red", "blue"], "answer": "A. blue"}], "letter of option A and the words of B"),
        ([ASK | {"answers": ["x", "y"], "correct": 1}], "could be in answers or correct"),
        ([{"query": "Find <ref-object>.", "response": "<bbox>", "objects": [1]}], "objects lacks ref and bbox"),
    ],
)
def test_doubt_is_refused(write, rows, cause):
    with pytest.raises(UserError, match=cause):
        scores(write(rows), ["?"])


@pytest.mark.parametrize(
    "columns",
    [
        *({name: ["x", "y"]} for name in ("candidates", "answer_choices", "Answer choices", "option")),
        {"opa": "x", "opb": "y", "opc": "nan"},
        {"a_option": "x", "b_option": "y"},
        {"options": {"B": "y", "A": "x"}},
        {"options": "{'B': 'y', 'A': 'x'}"},
        {"options": ["(B) y", "(A) x"]},
        {"choices": {"label": ["B", "A"], "text": ["y", "x"]}},
        {"choices": {"label": ["1", "2"], "text": ["x", "y"]}, "answer": "2"},
        {"choices": [{"label": "B", "text": "y"}, {"label": "A", "text": "x"}]},
    ],
)
def test_options_keep_their_labels(write, columns):
    (record,) = read_records(write([GOOD | columns]))
    assert (record.question.splitlines()[1:-1], record.answer) == (["A. x", "B. y"], "B")


@pytest.mark.parametrize(
    ("options", "answer", "line"),
    [
        (["A. niger", "B. subtilis", "C. albicans"], "B. subtilis", "B. B. subtilis"),
        (["E. coli", "S. aureus", "B. subtilis"], "B. subtilis.", "C. B. subtilis"),
        (["A. red", "B. blue"], "B. blue", "B. blue"),
    ],
)
def test_an_initial_is_no_letter_of_an_option(write, options, answer, line):
    (record,) = read_records(write([ASK | {"options": options, "answer": answer}]))
    assert line in record.question.splitlines() and record.answer == line[0]


def test_letters_may_name_options_that_the_image_shows(write):
    assert scores(write([GOOD | {"image": "a.png", "option": "left"}]), ["B", "A"]) == [1, 0]


@pytest.mark.parametrize(("answer", "first"), [(0, 0), (2, 1)])
def test_the_run_says_what_indices_count_from(write, capsys, answer, first):
    read_records(write([ASK | {"options": ["x", "y"], "answer": answer}]))
    assert f"count the options from {first}." in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("first", "content", "second"),
    [("part1.parquet", [GOOD], "part2.json"), ("metadata.csv", "question,answer\nWhich?,B\n", "more.jsonl")],
)
def test_a_folder_loses_no_table_of_records(write, tmp_path, first, content, second):
    write(content, first)
    write([GOOD], second)
    write('["ship", "car"]', "classes.json")
    assert len(read_records(str(tmp_path))) == 2


def test_a_table_of_no_split_beside_the_training_split(write, tmp_path):
    write([GOOD], "train.jsonl")
    write('["ship", "car"]', "classes.json")
    assert len(read_records(str(tmp_path))) == 1
    write([GOOD], "extra.json")
    with pytest.raises(UserError, match=r"extra\.json holds records"):
        read_records(str(tmp_path))
    assert len(read_records(f"{tmp_path}:train")) == 1


@pytest.mark.parametrize(
    ("columns", "widths"),
    [
        ({"image": "a.png", "image_1": "b.png", "image_2": "c.png"}, [4, 5, 6]),
        ({"image": "a.png", "image_1": "a.png", "image_2": "c.png"}, [4, 6]),
        ({"image": "a.png", "image_2": "b.png", "question": "<image 2> or <image 1>?"}, [5, 4]),
        ({"image_path": "a.png", "image_path_2": "b.png"}, [4, 5]),
        ({"question": "<IMG>b.png</IMG> <img src=a.png> <img alt='' src=c.png/>?"}, [5, 4, 6]),
        ({"question": '![](b.png) or ![a map](a.png "Map")?'}, [5, 4]),
        ({"question": [{"role": "user", "content": "Copy."}, {"role": "gpt", "content": "![](b.png)"}]}, []),
    ],
)
def test_every_image_is_shown(write, columns, widths):
    (record,) = read_records(write([GOOD | columns]))
    assert [width for width, _ in record.sizes] == widths
    assert sum(part is IMAGE for part in record.messages[0].parts) == len(widths)


@pytest.mark.parametrize(
    ("question", "hint", "template", "asked"),
    [
        ([{"role": "user", "content": "Which?"}], "Look up.", "", "Hint: Look up.\nWhich?"),
        ("Which?", 5, "", "Hint: 5\nWhich?"),
        ("Is it red or blue?", "red", "", "Hint: red\nIs it red or blue?"),
        ("Look up. Which?", "Look up.", "", "Look up. Which?"),
        ("Which?", "red", "{question} Think of {hint} things.", "Which? Think of red things."),
        ("Which?", "nan", "", "Which?"),
        ("Which?", "nan", "{hint} {question}", "Which?"),
    ],
)
def test_a_hint_is_shown_once(write, question, hint, template, asked):
    path = write([GOOD | {"question": question, "hint": hint, "image": "a.png"}])
    assert read_records(path, Columns(template=template))[0].question == asked


OBJECTS = json.dumps([{"caption": "ships", "bbox": [1, 1, 3, 3], "bbox_type": "real", "image": 0}])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", json.dumps({"info": {}, "annotations": [GOOD]}), [("1", "Which?", "B")]),
        ("a.json", json.dumps(GOOD | {"annotations": [{"id": 3}]}), [("1", "Which?", "B")]),
        ("a.json", json.dumps({"q7": GOOD, "q9": GOOD}, indent=1), [("q7", "Which?", "B"), ("q9", "Which?", "B")]),
        ("a.jsonl", [ASK | {"answers": ["red", "red"]}], [("1", "Which?", ["red", "red"])]),
        ("a.csv", "Question,Set 1\nimage,question,answer\na.png,Which?,7\n", [("1", "Which?", "7")]),
        ("a.csv", "question;answer\n?;12,5%\n?;1,250 m\n", [("1", "?", "12.5%"), ("2", "?", "1.250 m")]),
        ("a.tsv", 'question\tanswer\n"STOP" is where?\tleft\n', [("1", '"STOP" is where?', "left")]),
        ("a.tsv", 'question\tanswer\n"Go?\t1\nIs it 2"\t2\n', [("1", '"Go?', "1"), ("2", 'Is it 2"', "2")]),
        ("a.tsv", 'question\tanswer\n"Say\n""go""."\tgo\n', [("1", 'Say\n"go".', "go")]),
        (
            "a.jsonl",
            [{"query": "Find <ref-object>.", "response": "<bbox>", "objects": OBJECTS}],
            [("1", "Find ships.", "[1, 1, 3, 3]")],
        ),
    ],
)
def test_usual_containers_are_read(write, name, content, expected):
    assert [(one.id, one.question, one.answer) for one in read_records(write(content, name))] == expected


def test_a_predictions_id_may_be_saved_as_a_float(write):
    benchmark = VqaBenchmark(write([GOOD, GOOD]))
    assert benchmark.read_predictions(write("id,response\n1.0,B\n2,A\n", "b.csv")) == {"1": "B", "2": "A"}
