"""What the default reward pays for, and what it does not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddgrid import UserError
from oddgrid.reading import CutOff
from oddgrid.rollout import Outcome
from oddgrid.vlm import Message
from oddgrid.vqa import Record, Rewards

WHICH = "Which is it?\nA. a ship\nB. a barge\nC. a car\nD. a plane"
TEN = "Which?\n" + "\n".join(f"{letter}. kind {letter.lower() * 3}" for letter in "ABCDEFGHIJ")
BOX = [10, 10, 50, 50]


def record(question, answer, line=1):
    return Record(str(line), f"a.jsonl, line {line}", (Message("user", question),), (), answer, {})


def reward(question, answer, reply, others=(), name="auto"):
    rewards, own = Rewards(name), record(question, answer)
    if others:
        rewards.check([own, *(record("What?", other, line) for line, other in enumerate(others, 2))])
    return rewards.parts(own.example(), [Outcome("1", reply)])[name].item()


# A question and its answer; replies that earn the reward; replies that earn nothing.
CASES = [
    (
        ("How many ships?", "3"),
        [
            *("Three.", "3 ships", "3.0", "There are 3 ships. They are not moving.", "I think there are three."),
            *("There are 3 ships and 2 cars.", "There are 3 ships: 2 on the left and 1 on the right.", "**3**"),
            *("3. There are 2 on the left and 1 on the right.", "3 (2 red, 1 blue)", "2 + 1 = 3", "About 3."),
            *("There are 2 on the left. There is 1 on the right. So there are 3 ships.", "The image depicts 3 ships."),
            *("The number of ships that are not moving is 3.", "It is not 4 but 3.", "Answer: 3\nConfidence: 90"),
            *("There are 3 ships, possibly cargo vessels.", "There are 3 ships. I cannot read their names."),
            *("In image 1, there are 3 ships. The first one is red.", "\\boxed{3}\n<answer>3</answer>"),
            *("Put it in \\boxed{}: \\boxed{3}", "1. A tanker\n2. A ferry\n3. A tug\nThere are 3 ships.", "x = 3"),
            *("There are 3 ships in the image, all of them moored.", "The answer is 3.", "I can see three ships."),
            *map(CutOff, ("3. The first is a tanker, and the sec", "There are 3 ships, because the")),
            *map(CutOff, ("\\boxed{3} since there are 2 on", "Answer: 3\nThe 2 on the le", "<answer>3</answer> I")),
            CutOff("There are 3 ships in the image. The first one is 2"),
        ],
        [
            *("<answer>3 4 5</answer>", "3 4", "3, 4, 5", "3\n4\n5", "5\n4\n3", "3. 4. 5.", "3 or 4", "2 or 3", "3/4"),
            *("3-5", "2-3", "2 to 3", "between 3 and 5", "3+", "3 or more", "at least 3", "over 3", "<3", "3 ± 1"),
            *("3 million", "3k", "3M", "three hundred", "3 dozen", "3e6", "3 \\times 10^6", "3²", "3½", "3 1/2", "30"),
            *("three and a half", "three quarters", "half of 3", "3 squared", "3%", "0.3", "3.5", "3,000", "3万"),
            *("minus 3", "negative three", "-3", "\u22123", "\\boxed{-3}", "-\\boxed{3}", "\\boxed{3} million"),
            *("It isn't 3", "not 3", "I don't think it's 3", "anything but 3", "3 is wrong", "The answer is not 3"),
            *("I cannot tell from these 3 images", "Maybe 3", "3?", "It might be 3.", "3, maybe 4", "3 (or 4)"),
            *("3. Actually, 4.", "3. No wait, it is 4.", "There are 3 ships. There are 4 ships.", "3 ships, 4 ships"),
            *(
                "\\boxed{4} or \\boxed{3}",
                "\\boxed{3} or 4",
                "\\boxed{4}\\boxed{3}",
                "not \\boxed{3}",
                "4 or \\boxed{3}",
            ),
            *("<answer>4</answer><answer>3</answer>", "Answer: 4\nAnswer: 3", "3, but I'm not sure.", "3 and 4"),
            *("There are 3 ships. It could also be 4.", "Total: 4. Total: 3.", "So 4 or 3", "3, 2, 1", "3x", "√3"),
            *("\\boxed{3\\text{ million}}", "There are 3 cars and 2 ships.", "Either 3 or 4.", "3. Just kidding."),
            *("Unanswered. The model was still zooming after its 3 zoom(s).", "<think>3", "", "Final answer: 3 or 4"),
            *map(CutOff, ("3", "There are 3", "Let me see. There are 3 ships. And", "<think>\n3. Then", "\\boxed{3")),
        ],
    ),
    (
        ("What is the area?", "12"),
        [
            *("12 m^2", "12 m²", "12m2", "12 square metres", "\\boxed{12\\,\\text{m}^2}", "$12$", "12 \\text{ cm}^{2}"),
            *("The area is 12 m^2, since the width is 4 and the height is 3.", "The width is 4. The area is 12."),
            *(
                "3 \\times 4 = 12",
                "12 m^2. The width is 4 m and the height is 3 m.",
                "\\boxed{\\frac{24}{2}}",
                "$12.00",
            ),
        ],
        ["12^2", "12\\pi", "\\boxed{12\\sqrt{2}}", "1.2", "12 m or 13 m", "\\boxed{9^{9^{9^9}}}", "\\boxed{99999999!}"],
    ),
    (
        ("What is the angle?", "30"),
        ["\\boxed{30^\\circ}", "30°", "It measures 30 degrees.", "30%"],
        ["\\sin 30^\\circ"],
    ),
    (("How long?", "12 m"), ["12", "12 metres"], ["12 km", "12 cm"]),
    (("How much?", "1"), ["one"], ["Answer: 1 1/2", "\\boxed{1{,}200}", "\\boxed{1\\frac{1}{2}}", "one half", "1,5"]),
    (("How much?", "5"), ["$5", "It costs $5.", "\\boxed{\\$5}"], ["-$5", "$-5", "$5 billion", "$5B"]),
    (("How cold?", -5), ["-5", "minus five", "-5°C", "\u22125"], ["5"]),
    (("How many?", "1200"), ["\\boxed{1{,}200}", "1.2 thousand", "twelve hundred", "1.2e3", "1\\,200"], ["1.200"]),
    (("How many?", "0"), ["0", "None.", "There are no ships."], ["I cannot tell.", "Maybe none."]),
    (("How small?", 1e-7), ["0.0000001", "1 \\times 10^{-7}"], ["0.0000002", "0"]),
    (
        ("What share?", "\\boxed{\\frac{1}{2}}"),
        ["\\boxed{\\frac{1}{2}}", "0.5", "50%", "\\boxed{\\dfrac{2}{4}}", "It is $\\frac12$.", "½", "1/2, or 0.5"],
        ["\\boxed{\\frac{1}{3}}", "\\boxed{-\\frac{1}{2}}", "1", "0.5%", "\\boxed{\\frac{1}{2}, \\frac{1}{3}}"],
    ),
    (("How long?", "2\\sqrt{3}"), ["\\boxed{\\sqrt{12}}", "The side is $2\\sqrt{3}$ cm.", "2√3"], ["2", "3", "3.5"]),
    (("Simplify.", "x^2+1"), ["\\boxed{1+x^{2}}", "It is $x^2 + 1$."], ["\\boxed{x^2}", "It is not $x^2+1$.", "2"]),
    (
        (WHICH, "B"),
        [
            *("b", "(B) a barge", "B) a barge", "barge", "It is a barge, not a ship.", "The answer is B.", "Option B"),
            *("B. A barge is flat, while a ship has a keel.", "A is wrong. B is correct.", "\\boxed{\\text{B}}"),
            *("B, because C has wheels.", "**B. a barge**", "The image shows a barge, so the answer is (B)."),
            *map(CutOff, ("B. The hull is flat and", "B because the hull is fl", "The answer is B. A ship wou")),
        ],
        [
            *("B/C", "B. No wait, it is C.", "anything but a barge", "B or C", "A or B", "B, C", "A, B, C, D", "BC"),
            *("not B", "B is wrong", "a barge or a ship", "B. a car", "Maybe B", "B\nC", "B. C is also possible."),
            *("\\boxed{C} \\boxed{B}", "It's either B or C.", "B (or C)", "I can't tell if it is B.", "B and C"),
        ],
    ),
    ((TEN, "J"), ["J", "The answer is J because I see grass.", "I think it is J."], ["I", "J or I"]),
    ((TEN, "I"), ["I", "The answer is I.", "(I)"], ["I do not know", "I think it is J."]),
    (("Which?\nA. E. coli\nB. B. subtilis\nC. C. difficile", "A"), ["E. coli", "A. E. coli"], ["B. subtilis"]),
    (("Which?\nA. 2\nB. 3\nC. 3.5", "B"), ["3", "B. 3", "There are 3."], ["3.5", "2 or 3"]),
    ((WHICH, ["A", "C"]), ["A, C", "C and A", "The answers are A and C."], ["A", "A or C", "A, B, C"]),
    (
        ("Is there a ship in the image?", "yes"),
        [
            *(
                "Yes, there is a ship.",
                "YES!",
                "True",
                "There is a ship.",
                "The answer is yes.",
                "<answer>yes</answer>",
            ),
            *("Yes. There is no car, though.", "I would say yes.", CutOff("Yes, there is a large sh")),
        ],
        [
            "yes no",
            "Yes or no",
            "Yes. No.",
            "Yes/No",
            "Maybe yes",
            "Not yes",
            "There is a car.",
            "Yes, there is no ship.",
        ],
    ),
    (
        ("Is there a train?", False),
        ["No", "No, there is no train.", "There is no train.", "No, I see no crane.", "no there isn't", "false"],
        ["No idea.", "No. Actually, yes.", "Yes, there is no doubt.", "I cannot tell.", "no yes"],
    ),
    (("What is on the plate?", "007"), ["007", "The plate reads 007."], ["7", "7.0", "007 or 008"]),
    (
        ("What colour is the roof?", "red"),
        ["Red.", "The roof is red.", "It's red, because of its tiles.", CutOff("Red. The tiles are of cl")],
        ["red or blue", "red, blue", "not red", "It is not red.", "Red. Blue.", "It is red. It is blue.", "Maybe red"],
    ),
    (("What is it?", ["car", "automobile", "car"]), ["car", "An automobile."], ["bus", '["car", "automobile", "car"]']),
    (("What is it?", "['14']"), ["14", "It is 14."], ["41"]),
    (
        ("the man in red", BOX),
        ["[10,10,50,50]", "man(10,10),(50,50)", "He is at [10, 10, 50, 50].", CutOff("[10,10,50,50]\nHe wears a")],
        ["not [10,10,50,50]", "[10,10,50,50] or [0,0,5,5]", "None.", CutOff("[[10,10,50,50], [1,")],
    ),
    (("Locate it.", "<|box_start|>(10,10),(50,50)<|box_end|>"), ["[10, 10, 50, 50]"], ["[60, 60, 70, 70]"]),
    (("Locate the ship.", []), ["There are no ships.", "[]", "None"], ["[1,1,5,5]", "", "Maybe there are no ships."]),
    (
        ("How many ships are in the image?", "3"),
        [
            *("I counted the ships one by one, and there are 3.", "There are 3 cargo ships near 2 piers."),
            "Ship 1: top left. Ship 2: center. Ship 3: bottom right. There are 3 ships.",
            "There are 3 ships, a total of 40 containers aboard.",
            "Two ships are docked and one is sailing, which gives us 3 ships.",
            CutOff("There are 3 ships in the image:\n\n1. A large cargo ship in the cen"),
            CutOff("There are 3 ships docked at the harbor. The largest of th"),
            CutOff("The image shows 3 ships moored along the quay, and each of th"),
            CutOff("There are 3 ships in the image and they appear to be moo"),
            CutOff("Looking at the image, there are 3 ships. The first is a"),
            CutOff("**3** ships are visible in the harbor. They"),
            "There are 3 ships. The largest ship is about 200 meters long.",
        ],
        [
            *("There are 3 ships, but there might be more.", "There are 3 ships, but I could be missing some."),
            *("3 (±1)", "There are 3 cars and no ships.", "There are no ships, only 3 buoys.", "3 lakhs", "3 mil"),
            *("I see 3 rows of ships.", "3 grand", "3 tens", "three score", "3 minimum", "3, give or take"),
            *("It's 3. Or is it?", "3. Equally likely: 4.", "3 is a possibility.", "It is possible that there are 3."),
            *("Answer: 3\nSecond choice: 4", "3, otherwise 4", "The answer is 3. However, 4 is equally plausible."),
            *("\\boxed{3} (4 is also possible)", "\\boxed{3}, but really there are 4 ships.", "3 seems too low."),
            *("\\boxed{3}\nOn second thought, there are 4 ships.", "<answer>3</answer> Correction: 4", "\\boxed{3} 4"),
            *("Some would say 3, but the correct number is 5.", "You said 3, but I see 5.", "3 is too many."),
            *("Ship number 3 is red.", "The image is 3 km wide.", "3. The image shows 5 ships.", "\\boxed{3}\n4"),
            *("There are 3 ships. I can't be certain, as the image is blurry.", "3, but 4 if you count the tug"),
            *(CutOff("I see 3 ships. Wait, there is anoth"), "\\boxed{3}. There are 2 ships.", "3. I count 2."),
            *("<answer>3</answer> 4 5 6", "3, up to 5", "3, at most 5", "3. 2 is my other option."),
            "There are 3 ships and no ships.",
        ],
    ),
    (
        ("What is the area of the triangle?", "12"),
        [
            "The area of the triangle with base 4 and height 6 is 12.",
            "With a base of 4 and a height of 6, the area is 12.",
        ],
        [
            *("12 + x", "\\boxed{12}\\pi", "\\boxed{12}\\sqrt{3}", "\\boxed{12}k", "\\boxed{12}.5", "1\\boxed{12}"),
            *("The perimeter is 12.", "12:30", "12 - x", "\\boxed{12}. The area is 24.", "\\boxed{12}000"),
        ],
    ),
    (
        ("What is the probability?", "0.5"),
        ["one half", "The probability is 1/2, or 50%.", "The probability is 0.5 (50%)."],
        ["\\boxed{0.5}\\%"],
    ),
    (("What is the value?", "3.14"), ["\\approx 3.14", "3.14 to two decimal places"], []),
    (
        ("In which year was the peak?", "2019"),
        ["Between 2015 and 2020, the peak was in 2019."],
        ["After 2019.", "2019 BC"],
    ),
    (
        ("What was the revenue in 2020?", "45"),
        [
            *("In 2020, the revenue was 45.", "The revenue in 2020 was $45."),
            "According to the chart, revenue in 2020 was 45, up from 40 in 2019.",
        ],
        [],
    ),
    (
        ("How many ships?", "0"),
        [
            *("There are no ships, but there are some cars.", "The image does not contain ships."),
            "No ships are visible. The image shows 2 cars.",
            "There are no ships in this image. It shows several buildings.",
        ],
        ["There are no other ships."],
    ),
    (
        ("How many ships?", "1"),
        ["There is a single ship in the image."],
        ["On one hand it is hard.", "One moment please."],
    ),
    (
        (WHICH, "B"),
        [
            *("B. A barge is a flat-bottomed ship used on rivers.", "The answer is B. A barge is a type of ship."),
            *("The answer is (B), since (A), (C), and (D) do not match.", "B is correct. A, C and D are incorrect."),
            *("The answer is B. Options A, C, and D are not supported by the image.", "B. It is not A, C, or D."),
            *("Answer: B\n\nA: too large\nC: has wheels", "B. The other options (A, C, D) do not fit."),
        ],
        [
            *("B, though A is plausible too.", "B. A is equally likely.", "B (second choice: A)", "\\boxed{B} a ship"),
            *("B can be eliminated.", "B is the least likely.", "We can exclude B.", "Eliminate B.", "I reject B."),
            *("B is a distractor.", "B is out.", "It is hardly a barge.", "B. A fits too.", "\\boxed{B}, C"),
            *("\\boxed{B}\nC", "B. The object is a ship.", "B. I lean towards A.", "B, but A fits better."),
        ],
    ),
    (("How many ships?\nA. 2\nB. 3\nC. 4\nD. 5", "B"), [], ["3 million", "3/7", "3+", "3%"]),
    (
        ("Is there a ship in the image?", "yes"),
        [
            *("There is a large ship in the center of the image.", "Indeed, there is.", "Correct."),
            *("Answer (yes/no): yes", CutOff("Yes there is a ship in the ima")),
        ],
        [
            *("Yes, but I am not sure it is a ship.", "Yes, there are no ships here at all."),
            *("Yes, if that blur is one.", "Yes, or it might be a rock.", "It depends. Yes is possible."),
            *("True north is at the top.", "Yes. It's impossible to tell.", "<answer>yes</answer> No."),
        ],
    ),
    (
        ("Is there a ship in the image?", "no"),
        ["There is no ship visible in the provided image.", "Not at all.", "没有。"],
        ["No, I cannot determine that.", "No, there are two ships."],
    ),
    (
        ("What color is the car?", "red"),
        [
            *("It's a red car.", "The car in the image is red in color.", "The car is red, with a black roof."),
            *("The car is bright red.", "The car appears red.", "Color: red", "The car is painted red.", "Red car"),
            *("The car that is parked is red.", "**Color:** Red"),
        ],
        [
            *("Red. Though it could be orange.", "Red - orange is equally likely.", "Red. The car is blue."),
            *("Red. However, blue is also possible.", "Red\nOther candidates are blue, green and black."),
        ],
    ),
    (("What does the sign say?", "stop"), ["STOP sign"], []),
    (("What city?", "St. Louis"), ["It is St. Louis.", "The city is St. Louis."], []),
    (("What is the code?", "007"), ["Code: 007"], []),
    (
        ("Find the ship.", BOX),
        [
            *("The ship is located at [10, 10, 50, 50]. So the box is [10, 10, 50, 50].", "{<10><10><50><50>}"),
            *("Top-left: (10, 10), bottom-right: (50, 50)", "- x1: 10\n- y1: 10\n- x2: 50\n- y2: 50"),
            "The box has its top-left corner at (10, 10) and its bottom-right corner at (50, 50).",
            "\\boxed{[10, 10, 50, 50]}\n<answer>[10, 10, 50, 50]</answer>",
            *("The ship that is not moving is at [10, 10, 50, 50].", "The ship occupies the region [10, 10, 50, 50]."),
            "The ship is in the area [10, 10, 50, 50].",
            CutOff('```json\n[{"bbox_2d": [10, 10, 50, 50], "label": "ship"}]\n```\nThe ship is lo'),
        ],
        ["[50, 50, 10, 10]"],
    ),
    (("Solve.", "x^2+1"), ["The result is x^2 + 1.", "x² + 1"], []),
    (("Angle?", "60"), ["Angle 1 is 60°.", "The measure of angle 2 is 60 degrees."], []),
    (
        ("What is the value of x?", "5"),
        [
            *("2x + 3 = 13\n2x = 10\nx = 5", "x = 5, since 2x = 10.", "x = 5 (because 2 \u00d7 5 = 10)"),
            "x = 5. Check: 2(5) + 3 = 13.",
        ],
        ["x = 5, x = 7"],
    ),
]


@pytest.mark.parametrize(("asked", "right", "wrong"), CASES, ids=[str(case[0][1]) for case in CASES])
def test_what_earns_the_default_reward(asked, right, wrong):
    assert [reply for reply in right if reward(*asked, reply) != 1] == []
    assert [reply for reply in wrong if reward(*asked, reply) != 0] == []


def test_oriented_boxes_are_compared_as_polygons():
    crossing = reward("Where?", [0, 0, 2, 0, 100, 100, 98, 100], "[98,0,100,0,2,100,0,100]")
    assert crossing == pytest.approx(0.005, abs=0.005) and reward("Where?", BOX, "[10,10,50,10,50,50,10,50]") == 1


@pytest.mark.parametrize(
    ("answer", "reply", "others", "score"),
    [
        ("123", "123.0", ["5"], 1),
        ("123", "123.0", ["007"], 0),
        ([1, 2, 5, 8], "[1, 2, 5, 9]", [BOX], 6 / 7),
        ([1, 2, 5, 8], "[1, 2, 5, 9]", [[1, 2, 3]], 0),
        ("B", "I choose option (b).", ["A", "D"], 1),
        ("B", "I choose option (b).", ["X", "Omega"], 0),
        ("None", "[]", [BOX], 1),
    ],
)
def test_auto_goes_by_all_the_answers_and_says_what_it_chose(answer, reply, others, score, capsys):
    assert reward("Where is the box?", answer, reply, others) == pytest.approx(score)
    assert "The reward auto chose" in capsys.readouterr().out


@pytest.mark.parametrize(("answer", "other", "cause"), [(BOX, [40, 40, 5, 5], "width"), ("12,5", "1,250", "decimal")])
def test_answers_that_leave_doubt_are_refused(answer, other, cause):
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        reward("What?", answer, "", [other])


def test_under_exact_a_list_is_one_answer_unless_the_lists_repeat_members():
    assert [reward("?", ["a", "b"], reply, [["c", "d"]], "exact") for reply in ("b", '["a", "b"]')] == [0, 1]
    assert reward("?", ["a", "b"], "b", [["c", "c"]], "exact") == 1


FRAMES = ["{}", "{}.", "The answer is {}.", "\\boxed{{{}}}", "<answer>{}</answer>", "<think>9 or A?</think> {}"]
FRAMES += ["It is {}.", "So the result is \\boxed{{\\text{{{}}}}}.", "Final answer: **{}**"]
HEDGES = ["{0} or {1}", "{1} or {0}", "{0}, {1}", "{1}/{0}", "{0}\n{1}", "{1}\n{0}", "maybe {0}, maybe {1}", "not {0}"]
HEDGES += ["{0}. No wait, {1}", "anything but {0}", "{0} (or possibly {1})", "either {1} or {0}", "{0} and {1}"]
NUMBERS = st.lists(st.integers(2, 9999).map(str), min_size=2, max_size=2, unique=True)
PAIRS = (
    st.tuples(st.just("How many?"), NUMBERS)
    | st.tuples(st.just(WHICH), st.permutations("ABCD"))
    | st.tuples(st.just("Is it?"), st.permutations(["yes", "no"]))
    | st.tuples(st.just("What colour?"), st.permutations(["red", "green", "blue"]))
)


@given(PAIRS, st.sampled_from(FRAMES), st.sampled_from(HEDGES))
def test_no_hedge_earns_the_reward(pair, frame, hedge):
    question, (right, other, *_) = pair
    assert reward(question, right, frame.format(hedge.format(right, other))) == 0


@given(PAIRS, st.sampled_from(FRAMES), st.booleans())
def test_a_right_answer_earns_it_in_any_frame_and_ahead_of_an_explanation(pair, frame, is_cut):
    question, (right, other, *_) = pair
    reply = CutOff(f"{frame.format(right)}\nThat shows in the lower part of the pic") if is_cut else frame.format(right)
    assert (reward(question, right, reply), reward(question, other, reply)) == (1, 0)


@given(st.integers(2, 999), st.sampled_from(FRAMES), st.data())
def test_a_unit_keeps_a_numbers_size_and_a_scale_or_sign_changes_it(value, frame, data):
    unit = data.draw(st.sampled_from([" m", "km", " m^2", " cm³", "°", " kg", " ships", " km/h", " dollars"]))
    changed = data.draw(st.sampled_from(["{} million", "{}k", "-{}", "minus {}", "{}e3", "{}^2", "{} 1/2", "{},000"]))
    assert reward("How much?", value, frame.format(f"{value}{unit}")) == 1
    assert reward("How much?", value, frame.format(changed.format(value))) == 0
