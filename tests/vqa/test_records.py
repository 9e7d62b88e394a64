"""One question, in each trainer's layout."""

import base64
import json

import pytest

from oddgrid import UserError
from oddgrid.io.images import encode_png
from oddgrid.train import read_examples
from oddgrid.vlm import IMAGE, Message
from oddgrid.vqa import Columns, VqaBenchmark, VqaTask, read_records
from tests.helpers import noise_image, parquet

PNG = encode_png(noise_image(12, 8))
CELL, ENCODED = {"bytes": PNG, "path": None}, base64.b64encode(PNG).decode()
ASKED = [{"role": "user", "content": "<image>Which?"}]
TYPED = [{"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "Which?"}]}]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).with_name("a.png").write_bytes(PNG)
        if not isinstance(content, str):
            kinds = {"parquet": parquet, "json": json.dumps, "jsonl": lambda rows: "\n".join(map(json.dumps, rows))}
            content = kinds[name.rpartition(".")[2]](content)
        data = content if isinstance(content, bytes) else ("\ufeff" + content.replace("\n", "\r\n")).encode()
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("easyr1.parquet", [{"problem": "<image>Which?", "answer": "7", "images": [CELL]}]),
        ("paths.parquet", [{"problem": "<image>Which?", "answer": "7", "images": ["a.png"]}]),
        ("verl.parquet", [{"prompt": ASKED, "images": [CELL], "reward_model": {"ground_truth": "7"}}]),
        ("trl.parquet", [{"prompt": TYPED, "problem": "unused", "image": CELL, "solution": "7"}]),
        (
            "llava.json",
            [
                {
                    "image": "a.png",
                    "conversations": [{"from": "human", "value": "<image>Which?"}, {"from": "gpt", "value": "7"}],
                }
            ],
        ),
        ("swift.jsonl", [{"images": ["a.png"], "messages": [*ASKED, {"role": "assistant", "content": "7"}]}]),
        ("odd_name.jsonl", [{"photo": "a.png", "question": "Which?", "answer": "7"}]),
        ("alpaca.json", [{"instruction": "<image>Which?", "input": "", "output": "7", "images": ["a.png"]}]),
        ("text.jsonl", [{"image": "a.png", "messages": json.dumps([*ASKED, {"role": "assistant", "content": "7"}])}]),
        ("primed.jsonl", [{"image": "a.png", "prompt": [*ASKED, {"role": "assistant", "content": "So"}], "answer": 7}]),
        ("plain.jsonl", [{"Image": ".\\a.png", "Question": "Which?", "Answer": 7}]),
        ("folder/metadata.csv", "file_name,question,answer\n\na.png,Which?,7\n"),
        ("kit.tsv", f"index\tquestion\tanswer\timage\n0\tWhich?\t7\t{ENCODED}\n"),
    ],
)
def test_every_layout_gives_the_same_record(write, name, content):
    (record,) = read_records(write(name, content).removesuffix("/metadata.csv"))
    assert (record.messages, record.target, record.sizes) == ((Message("user", (IMAGE, "Which?")),), "7", ((12, 8),))
    assert record.pictures[0]() == noise_image(12, 8)


def test_system_prompts_earlier_turns_several_images_and_json_answers(write):
    chat = [("system", "Be brief."), ("user", "Is <image> a ship?"), ("assistant", "No."), ("user", "And <image>?")]
    row = {"prompt": [{"role": role, "content": text} for role, text in chat], "images": [CELL, CELL]}
    answers = [[{"bbox_2d": [1, 2, 3, 4], "label": "casque é"}], [{"point": [5, 6]}]]
    records = read_records(write("a.parquet", [row | {"answer": answer} for answer in answers]))
    assert [record.target for record in records] == [json.dumps(answer, ensure_ascii=False) for answer in answers]
    assert [message.parts for message in records[0].messages] == [
        ("Be brief.",),
        ("Is ", IMAGE, " a ship?"),
        ("No.",),
        ("And ", IMAGE, "?"),
    ]


def test_a_datasets_folder_with_its_splits_and_class_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["car", "boat"])})
    one = datasets.Dataset.from_dict({"image": [noise_image(12, 8)] * 2, "label": [1, 0]}, features)
    datasets.DatasetDict({"train": one, "validation": one.select([1])}).save_to_disk(tmp_path / "saved")
    data = VqaTask(train=str(tmp_path / "saved"), template="Which?").load()
    assert [[example.target for example in own] for own in (data.train, data.validation)] == [["boat", "car"], ["car"]]
    assert data.train[0].images[0]() == noise_image(12, 8)


OPTIONS = ["(A) red", "(B) blue", "(C) green"]
CARD = """---
configs:
- config_name: hrbench_version_split
  data_files:
  - {split: hrbench_4k, path: hr_bench_4k.parquet}
  - {split: hrbench_8k, path: hr_bench_8k.parquet}
---
"""


@pytest.mark.parametrize(
    ("name", "file", "row"),
    [
        ("vstar", "data/test-0.parquet", {"image": CELL, "text": "Which?\n" + "\n".join(OPTIONS), "label": "B"}),
        (
            "hrbench_4k",
            "hr_bench_4k.parquet",
            {"question": "Which?", "A": "red", "B": "blue", "C": "green", "answer": "B", "image": ENCODED},
        ),
        (
            "xlrs_lite",
            "data/train-0.parquet",
            {"image": [CELL], "question": "Which?", "multi-choice options": OPTIONS, "answer": "B"},
        ),
        (
            "mme_realworld_lite",
            "data/train-0.parquet",
            {"bytes": ENCODED, "question": "Which?", "multi-choice options": OPTIONS, "answer": "B"},
        ),
    ],
)
def test_made_up_files_in_the_public_benchmarks_layouts(hub, name, file, row):
    hub.files = {file: parquet([row])} | (
        {"README.md": CARD.encode(), "hr_bench_8k.parquet": b""} if "hr" in name else {}
    )
    (record,) = read_records(name, split="test")
    assert (record.target, record.sizes) == ("B", ((12, 8),)) and "hr_bench_8k.parquet" not in hub.fetched
    assert [line.split()[-1] for line in record.question.splitlines()[:4]] == ["Which?", "red", "blue", "green"]


GOOD = {"question": "Which?", "answer": "7", "image": "a.png"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "gone.png"}, r"gone\.png: cannot be read"),
        ({"image": "cut.png"}, "damaged, cut short"),
        ({"image": "http://127.0.0.1/a.png"}, "is a web address"),
        ({"question": "<image><image>?"}, "2 place.s. for images, but there are 1"),
        ({"question": " "}, "question is blank"),
        ({"image": ""}, "image is blank"),
        ({"videos": ["a.mp4"]}, "only images"),
        ({"A": "6", "B": "", "C": "7"}, "option B is blank"),
        ({"options": "['6' '7']"}, "two or more"),
        ({"options": ["red", "blue"], "answer": "green"}, "neither the letter nor the words"),
        ({"options": ["red", "blue"], "answer": [0, 2]}, "no index"),
        ({"answer": None}, "the answer is missing"),
        ({"solution": "8"}, "could be in answer or solution. Name one with task.columns.answer"),
        ({"question": [{"role": "tool", "content": ""}]}, "the role 'tool'"),
    ],
)
def test_a_bad_record_is_named(write, tmp_path, change, message):
    (tmp_path / "cut.png").write_bytes(PNG[:-60])
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{message}"):
        read_records(write("a.jsonl", [GOOD, GOOD | change]))


def test_a_blank_cell_does_not_fall_to_another_column(write):
    with pytest.raises(UserError, match="line 3: the answer is missing"):
        read_records(write("a.csv", "question,answer,label\nWhich?,7,easy\nWhich?,,hard\n"))


@pytest.mark.parametrize(
    ("rows", "letters"),
    [
        ([(["1", "2", "3"], 1), (["red", "blue"], "0")], "BA"),
        ([(["1", "2", "3"], 1), (["4", "5"], 5)], "AB"),
        ([({"A": "red", "B": "blue"}, "BLUE"), ("A. red\nB. blue", "a"), (OPTIONS, "(C) green")], "BAC"),
    ],
)
def test_an_answer_names_its_option_by_index_words_or_letter(write, rows, letters):
    path = write("a.jsonl", [{"prompt": ASKED, "image": "a.png", "choices": own, "answer": one} for own, one in rows])
    records = read_records(path)
    assert "".join(record.target for record in records) == letters and "\nB. " in records[0].question


def test_a_template_keeps_the_conversation(write):
    row = {"image": "a.png", "messages": [*ASKED, {"role": "assistant", "content": "7"}]}
    (record,) = read_records(write("a.jsonl", [row]), Columns(template="{question} Be brief."))
    assert (record.messages, record.target) == ((Message("user", (IMAGE, "Which? Be brief.")),), "7")


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["train", "car"], ["car", "train"]),
        (["test/train", "test/train_station", "train/car"], ["train", "train_station"]),
        (["boat/images", "car/images"], ["boat", "car"]),
        (["train", "test"], "none for classes"),
        (["boat/monday", "car/friday"], "folders within folders"),
    ],
)
def test_class_folders(tmp_path, folders, expected):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "near_train_1.png").write_bytes(PNG)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_records(str(tmp_path), Columns(template="Which?"), "test")
    else:
        assert [one.target for one in read_records(str(tmp_path), Columns(template="Which?"), "test")] == expected


def test_validation_is_never_the_training_file(write, tmp_path):
    path = write("val.jsonl", [{"question": f"Which {n // 2}?", "answer": "7"} for n in range(20)])
    for keys in ({"train": str(tmp_path)}, {"train": path, "validation": path}):
        data = VqaTask(**keys).load()
        taught, checked = ({example.answer.question for example in own} for own in (data.train, data.validation))
        assert (len(taught), len(checked), len(taught | checked)) == (9, 1, 10)


def test_an_answer_that_the_reward_cannot_read_is_named(write):
    with pytest.raises(UserError, match="line 2: the reward number cannot read the answer 'blue'"):
        VqaBenchmark(write("a.jsonl", [GOOD, GOOD | {"answer": "blue"}]), reward="number")


def test_an_edited_reward_or_other_pixels_make_another_evaluation(write, tmp_path):
    def settings(value, seed):
        (tmp_path / "own.py").write_text(f"def own(reply, record):\n    return {value}\n")
        path = write(f"{seed}.parquet", [GOOD | {"image": {"bytes": encode_png(noise_image(4, 4, seed))}}])
        return VqaBenchmark(path, reward=f"{tmp_path}/own.py:own").settings

    assert settings(1, 0) == settings(1, 0) != settings(0.5, 0) and settings(1, 0) != settings(1, 1)


def test_a_file_replaced_by_another_of_its_size_makes_another_evaluation(write, tmp_path):
    path = write("data.jsonl", [{"question": "Which?", "answer": "7", "image": "a.png"}])
    before = VqaBenchmark(path).settings
    noise_image(12, 8, 1).save(tmp_path / "a.png")
    assert VqaBenchmark(path).settings["data"] != before["data"]


def test_columns_can_be_named_and_quoted(write):
    path = write("a.jsonl", [GOOD | {"solution": "8", "meta": {"gold": "9"}, "unit": "cars"}])
    (record,) = read_records(path, Columns(answer="meta.gold", template="{prompt} Count {unit} in \\boxed{}."))
    assert (record.question, record.target) == ("Which? Count cars in \\boxed{}.", "9")


@pytest.mark.parametrize("split_by", ["", "scene"])
def test_what_is_held_out_is_seeded_and_shares_no_image_or_scene(write, split_by):
    images = [{"bytes": encode_png(noise_image(4, 4, n))} for n in range(20)]
    path = write("a.parquet", [GOOD | {"image": images[n // 2], "scene": n // 4} for n in range(40)])
    first, again, other = (VqaTask(train=path, split_by=split_by, seed=seed).load() for seed in (0, 0, 1))
    held = [{int(example.id) - 1 for example in data.validation} for data in (first, again, other)]
    assert held[0] == held[1] != held[2] and len(held[0]) == 4 and len(first.train) == 36
    assert len({n // (4 if split_by else 2) for n in held[0]}) == (1 if split_by else 2)


def test_the_released_reader_keeps_json_and_places_image_tags(write):
    rows = [{"image": "a.png", "prompt": text, "answer": [{"a": 1}]} for text in ("<image>\nWhich?", "Is <image> it?")]
    first, second = read_examples(write("a.jsonl", rows))
    assert (first.prompt, first.target, second.prompt[0].parts) == ("Which?", '[{"a": 1}]', ("Is ", IMAGE, " it?"))
    with pytest.raises(UserError, match=r"configs/vqa\.py trains on parquet"):
        read_examples(write("a.parquet", rows))


FOUR = "ship,car,plane,tank"
LETTERED = "Which?\nA. ship\nB. car\nC. plane\nD. tank\nAnswer with the letter of each right option, and nothing else."


@pytest.mark.parametrize(
    ("name", "content", "question", "answers"),
    [
        *(
            ("a.csv", f"question,{names},answer\nWhich?,{FOUR},B\n", LETTERED, ["B"])
            for names in ("a,b,c,d", "option_a,option_b,option_c,option_d", "Option 1,Option 2,Option 3,Option 4")
        ),
        ("a.csv", "question,a,b,answer\nSum?,3,4,7\n", "Sum?", ["7"]),
        ("a.csv", "sep=;\nquestion;answer\nWhich, then?;7\n", "Which, then?", ["7"]),
        ("a.csv", "My data,,\nExported, 2026\n\nQuestion,Answer,\nWhich?,007,\n,,\n", "Which?", ["007"]),
        ("a.csv", "question;answer\nLong?;12,5\nLong?;1,250\nLong?;1.250\n", "Long?", ["12.5", "1.250", "1250"]),
        (
            "a.tsv",
            "question\thint\tanswer\nWhich?\t\t7\nWhich?\tRed is land.\t8\n",
            "Hint: Red is land.\nWhich?",
            ["7", "8"],
        ),
        ("a.json", json.dumps({"v": 1, "data": [{"question": "Which?", "answer": 7}]}, indent=1), "Which?", ["7"]),
        ("a.json", json.dumps({"data": [{"question": "Which?", "answer": 7}]}), "Which?", ["7"]),
        (
            "a.jsonl",
            [{"question": "Which?", "options": FOUR.split(","), "answer": n} for n in (1, 4)],
            LETTERED,
            ["A", "D"],
        ),
        (
            "a.jsonl",
            [{"question": "?", "options": ["E. coli", "B. subtilis"], "answer": "E. coli"}],
            "?\nA. E. coli\nB. B. subtilis\n" + LETTERED.splitlines()[-1],
            ["A"],
        ),
        (
            "a.jsonl",
            [
                {
                    "messages": [
                        {"role": "user", "content": "Find <ref-object>."},
                        {"role": "gpt", "content": "<bbox>"},
                    ],
                    "objects": {"ref": ["the ferry"], "bbox": [[8, 6, 40, 30]]},
                }
            ],
            "Find the ferry.",
            ["[8, 6, 40, 30]"],
        ),
    ],
)
def test_tables_as_people_save_them(write, name, content, question, answers):
    records = read_records(write(name, content))
    assert (records[-1].question, [record.target for record in records]) == (question, answers)


def options(listed, *answers):
    return [{"question": "?", "options": own, "answer": one} for own, one in zip(listed, answers, strict=True)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer,Answer\n?,7,8\n", "line 1: 2 columns are named 'answer'"),
        ("a.csv", "question;answer\n?;1,250\n", "line 2: in answer, 1,250 may have a decimal mark"),
        ("a.csv", "question,answer\nWhich, then?,7\n", "line 2: it has 3 cell"),
        (
            "a.jsonl",
            options([["1", "2"], ["1", "2"], ["1", "2 or more"]], "2", "1", "2"),
            "line 3: the answer 2 is none",
        ),
        ("a.jsonl", options([FOUR.split(",")] * 2, 1, 2), "from 0 or from 1"),
        ("a.jsonl", [GOOD | {"question": "<image 2>?"}], "cites <image 2>"),
        ("a.jsonl", [GOOD | {"question": "Find <ref-object>."}], "no column objects"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(write, name, content, message):
    with pytest.raises(UserError, match=message):
        read_records(write(name, content))


def test_what_indices_count_from_can_be_stated(write):
    path = write("a.jsonl", options([FOUR.split(",")] * 2, 1, 2))
    assert [record.target for record in read_records(path, Columns(first_index="1"))] == ["A", "B"]


def test_images_stand_where_they_are_cited_or_tagged(write):
    other = {"bytes": encode_png(noise_image(4, 4))}
    rows = [{"question": "Is <image 2> like <image 1>?", "image_1": CELL, "image_2": other, "answer": "no"}]
    first, second = read_records(write("a.parquet", [*rows, rows[0] | {"question": "Which?", "image_2": None}]))
    assert first.messages[0].parts == ("Is ", "image 2", IMAGE, " like ", "image 1", IMAGE, "?")
    assert (first.sizes, second.sizes) == (((4, 4), (12, 8)), ((12, 8),))
    (tagged,) = read_records(write("a.jsonl", [{"question": "See <img>a.png</img>. Which?", "answer": "7"}]))
    assert (tagged.messages[0].parts, tagged.sizes) == (("See ", IMAGE, ". Which?"), ((12, 8),))


def test_vlmevalkits_image_cells(write):
    cells = [ENCODED, "0", [ENCODED, ENCODED]]
    table = "index\tquestion\tanswer\timage\n" + "".join(f"{n}\t?\t7\t{cell}\n" for n, cell in enumerate(cells))
    assert [len(record.sizes) for record in read_records(write("a.tsv", table))] == [1, 1, 2]


def test_a_folder_with_two_kinds_of_table_loses_neither(write, tmp_path):
    write("first.parquet", [GOOD])
    write("second.jsonl", [GOOD])
    assert len(read_records(str(tmp_path))) == 2
    write("first.jsonl", [GOOD])
    with pytest.raises(UserError, match=r"both first\.jsonl and first\.parquet"):
        read_records(str(tmp_path))


def test_copies_of_an_image_stay_on_one_side(write, tmp_path):
    names = [f"{n}.{kind}" for n in range(10) for kind in ("png", "bmp", "tif")]
    for name in names:
        noise_image(6, 6, int(name[0])).save(tmp_path / name)
    path = write("a.jsonl", [GOOD | {"image": name} for name in names])
    for seed in range(5):
        held = VqaTask(train=path, seed=seed).load().validation
        assert len(held) == 3 and len({example.answer.fields["image"][0] for example in held}) == 1


def test_predictions_in_csv(write):
    benchmark = VqaBenchmark(write("a.jsonl", [GOOD, GOOD]))
    assert benchmark.read_predictions(write("b.csv", "Replies\nID;Response\n1;7\n2;Seven, I think\n")) == {
        "1": "7",
        "2": "Seven, I think",
    }
