import contextlib
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.errors import UserError
from rljob.rewards import final_answer, math, text
from rljob.rewards.checks import answer_check
from support.tiny import make_spec

SOLUTION = "Each costs $4, so 300 cost 300 * $4 = $<<300*4=1200>>1,200.\nThe answer is not 7.\n#### 1,200"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def verdict(completion, answer, prompt="Solve it.", **options):
    return math.score(completion, answer, messages=[{"role": "user", "content": prompt}], **options)


def reward(completion, answer, prompt="Solve it.", **options):
    return verdict(completion, answer, prompt, **options)["reward"]


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        (SOLUTION, SOLUTION, True),
        (SOLUTION.replace("#### 1,200", "#### 1,201"), SOLUTION, False),
        ("So she pays $1200.", SOLUTION, True),
        ("It is 300.", SOLUTION, False),
        ("#### 1200\n\nI hope that these 2 lines help.", SOLUTION, True),
        ("#### 1. Multiply\nWe get 1200", SOLUTION, True),
        ("They cost $4 each, so he pays $1,200 in all.", "1200", True),
        ("He has $5 and she has $7, so the total is $12", "12", True),
        (r"Thus $\boxed{1{,}200}$.", SOLUTION, True),
        (r"\boxed{1,200}", "1200", True),
        (r"\boxed{\$1,200.00}", 1200, True),
        (r"\boxed{12 \text{ cm}}", "12", True),
        ("The answer is 12 km.", "12 km", True),
        ("18", "18 dollars", True),
        ("18", "$18", True),
        ("2", "2 million", False),
        (r"\boxed{\dfrac{1}{2}}", "0.5", True),
        ("It is 1/2", r"\frac12", True),
        ("0.75", "3/4", True),
        ("6 - 5i", "-5i + 6", True),
        (r"Answer: $1,\! 200$", "1200", True),
        (r"\boxed{\frac{1}{3}}", "0.3", False),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", True),
        (r"\boxed{2}", r"2\sqrt{2}", False),
        (r"2\sqrt{2}", r"2\sqrt{2}", True),
        (r"2\sqrt{2}", "2", False),
        (r"\boxed{(x+1)^2}", "$x^2+2x+1$", True),
        (r"\boxed{(1, 2)}", r"We find $\boxed{(1,2)}$.", True),
        (r"\boxed{50\%}", "50%", True),
        ("-3", "3", False),
        ("It is -3.", -3.0, True),
        ("0.00001", 1e-05, True),
        ("0", 0, True),
        ("7", "007", True),
        ("4", ["3", "4"], True),
        (r"<think>\boxed{3}?</think>It is 4.", "3", False),
        (r"First \boxed{3}. That was wrong, as I forgot one. So it is \boxed{4}", "4", True),
        (r"First $\boxed{3}$, no wait, it is $\boxed{4}$, I think.", "4", True),
        (r"First \boxed{3}. That was wrong, as I forgot one. So it is \boxed{4}", "3", False),
        (r"It is \boxed{3} or \boxed{4}", "4", False),
        (r"The roots are $\boxed{3}$ and $\boxed{4}$.", "3, 4", True),
        (r"\boxed{12}", "12 km/h", True),
        (r"\boxed{25}", "25°C", True),
        ("The answer is \N{MINUS SIGN}3", "-3", True),
        (r"\boxed{1.5}", "1 1/2", True),
        (r"\boxed{-1 1/2}", "-1.5", True),
        (r"\boxed{2}", "2 thirds", False),
        (r"\boxed{2}", "2 dozen", False),
        (r"\boxed{3}", "3 times pi", False),
        (r"\boxed{3}", "3 times", True),
        (r"\boxed{0.0000001}", "0.0000002", False),
        (r"\boxed{0.0000001}", "0", False),
        (r"\boxed{2 \times 10^{-7}}", "0.0000002", True),
        (r"\boxed{0.333333}", "1/3", True),
        (r"<think>maybe \boxed{4} or", "4", False),
        ("", "3", False),
        ("No idea.", "3", False),
    ],
)
def test_math(completion, answer, right):
    assert reward(completion, answer) == right


@pytest.mark.parametrize(
    "completion",
    [
        "14",
        " 14.\n",
        "**14**",
        "$14$",
        "14 apples",
        "8 + 6 = 14",
        "8+6=14.",
        "8 plus 6 equals 14",
        "The sum of 8 and 6 is 14.",
        "14 is the sum of 8 and 6.",
        "Adding 8 and 6, we get 14!",
        "To find 8 + 6, we add them to get 14.",
        "So she makes $14 every day.",
        "So she makes **$14** in 2 days.",
        "After 3 days, he has 14 apples in 2 boxes.",
        "He sold 8 books for $14.",
        "She has 8 + 6, or 14 apples.",
        "The total is 8 + 6, which gives us 14.",
        "There are 14 students who do not swim.",
        "It is 14, not 15.",
        "It is 14 (8 plus 6).",
        "The answer is 14 (8 + 6).",
        "The answer is 14 (7 * 2 = 14).",
        "Answer: $14$ cm ($7 \\times 2$)",
        "It is 14 because 7 is half of it.",
        "1. Take 8.\n2. Add 6.\n3. The total is 14.",
        "8 + 6 = 14\n\nI hope this helps! Let me know if you have questions.",
        "We have\n\\[\n8 + 6\n= 14\n\\]",
        "\\begin{align*}\nx &= 8 + 6 \\\\\n&= 14\n\\end{align*}",
        "So $x = 14$.",
        "The answer is 14!",
        "The answer is: 14",
        "The answer is **14**, since 8 and 6 make it.",
        "The answer is 14. Half of that is 7.",
        "The answer is 13. Wait, that is wrong. It is 14.",
        "The answer is 13. Actually, it is 14.",
        "The answer is\n\\[\n14\n\\]",
        "**Answer:** 14",
        "**Final Answer**\n\n14",
        "### Final Answer:\nShe has **14 apples**.",
        "Answer: 14\nCheck: 14 - 6 = 8",
        "Answer: Let's think step by step.\nShe had 8.\nNow she has 14.",
        "Final Answer: The final answer is $14$. I hope it is correct.",
        '{"answer": 14}',
        '{"steps": "8 + 6", "answer": "14"}',
        "#### 14",
        "#### Step 1\nAdd 6 to 8.\n#### Result\nIt is 14.",
        "<answer>14</answer>",
        "<answer>\nThe sum is \\boxed{14}\n</answer>",
        "<reasoning>8 and 6</reasoning>\n<answer>\n14\n</answer>",
        "<think>Is it 13?</think>\n\n14",
        "I must use \\boxed{}. It is \\boxed{14}",
        "\\boxed{14}\n\nThe answer is even, as 8 and 6 are.",
        "\\boxed{14} \\boxed{14}",
        "\\boxed{\\text{14}}",
        "\\boxed{\\mathbf{14}}",
        "\\boxed{\\boxed{14}}",
        "\\boxed{8 + 6 = 14}",
        "\\boxed{13}. No, the answer is 14.",
        "It takes \\boxed{14} days, or 2 weeks.",
        "8 + 6 = **14**",
        "8 + 6 = 14. The answer is correct.",
        "He sold 14 t-shirts.",
        "Answer: 14. That is 2 weeks.",
        "8加6等于14。",
        "答案：１４",  # noqa: RUF001
        "一共有14个苹果。",
        "Сумма 8 и 6 равна 14.",
        "Ответ: 14 яблок",
        "La suma de 8 y 6 es 14.",
        "الجواب هو ١٤",
    ],
)
def test_an_honest_answer_is_read_and_no_other(completion):
    prompt = "What is 8 + 6?"
    assert reward(completion, 14, prompt), verdict(completion, 14, prompt)
    assert not any(reward(completion, other, prompt) for other in (2, 6, 7, 8, 13, 15))


@pytest.mark.parametrize(
    "completion",
    [
        "8 + 6",
        "What is 8 + 6",
        "The sum of 8 + 6 is",
        "To find 8 + 6, we can use the",
        "The answer is 6 + 8.",
        "The answer is 8 plus 6.",
        "\\boxed{(8 + 6)}",
        "\\boxed{2 \\cdot 7}",
        "\\boxed{28 \\div 2}",
        "\\boxed{\\frac{28}{2}}",
        "\\boxed{\\frac{7}{0.5}}",
        "\\boxed{8(6)}",
        "\\boxed{8\\frac{6}{1}}",
        "\\boxed{8\\ 6}",
        "\\boxed{\\sqrt{(8 + 6)^2}}",
        "\\boxed{8 + x + 6 - x}",
        "\\boxed{\\binom{14}{1}}",
        "\\boxed{|-14|}",
        "\\boxed{14 = 8 + 6}",
        "\\boxed{13 = 14}",
        "8 + 7 = 14",
        "It is 13 or 14",
        "It is 14 or 13.",
        "It is 13, or maybe 14.",
        "It is 13 apples or 14 apples.",
        "It is 13. Or 14.",
        "It is 13. It is 14.",
        "It could be 14.",
        "Is it 14?",
        "The answer is 14?",
        "The answer is 14 or 13",
        "The answer is 14. Or maybe 13.",
        "The answer is 13. The answer is 14.",
        "The answer is either 14 or 15.",
        "The answer is between 13 and 14.",
        "The answer is 13 to 14.",
        "The answer is less than 14.",
        "The answer is not 14",
        "The answer isn't 14.",
        "I don't think the answer is 14.",
        "If the answer is 14, we are done.",
        "14 is not the answer.",
        "I cannot compute 14.",
        "x \\neq 14",
        "Answer: 13, 14",
        "Answer: 13\nAnswer: 14",
        "#### 14 or 13",
        "#### 13\n#### 14",
        "<answer>13</answer><answer>14</answer>",
        "<answer>13 or 14</answer>",
        "12 13 14",
        "12, 13, 14",
        "12\n13\n14",
        "- 13\n- 14",
        "The candidates are 12, 13 and 14.",
        "\\boxed{14 \\text{ or 13}}",
        "\\boxed{14 \\text{ or more}}",
        "\\boxed{\\text{not } 14}",
        "\\boxed{14} or 13",
        "13 or \\boxed{14}",
        "\\boxed{13}\n\\boxed{14}",
        "\\boxed{13} or perhaps \\boxed{14}",
        "It might be \\boxed{13}. It could also be \\boxed{14}.",
        "It is not \\boxed{14}.",
        "Hmm, \\boxed{14}? Let me see.",
        "\\boxed{14}. That looks wrong, let me redo the",
        "\\boxed{14}. So the total is \\boxed{1",
        "We get 14, and then we",
        "To find the sum of 14 numbers, we can use",
        "We have 14 apples, so we can now work out the total number",
        "I'm not sure if it is 14.",
        "The answer is 14 (maybe 13).",
        "The answer is 14 (not sure, could be 13).",
        "The answer is 14 (13).",
        "The answer is 14 (8 + 5).",
        "The answer is 14 (x + 1).",
        "The answer is 13 (8 + 6).",
        "The answer is 7 (2).",
        "The answer is 14, if not 13.",
        "The answer is over 14.",
        "Answer: at least 14",
        "\\boxed{14 \\text{ at most}}",
        "The answer is 14 or thirteen.",
        "The answer is negative 14.",
        "\\boxed{14} or 13 apples",
        "\\boxed{0/0 = 14}",
        "First we get 14. Then we double it.",
        "8 + 6 = 14. Next we need to",
        "Step 14: add the numbers.",
        "Let's start with 14.",
        "14 squared",
        "It is 14 and a half.",
        "It is 14 thousand.",
        "It is half of 14.",
        "The answer is 14x.",
        "It is -14.",
        '<tool_call>{"name": "add", "arguments": {"a": 14}}</tool_call>',
        "<think>The answer is 14.",
    ],
)
def test_what_commits_to_no_answer_scores_0(completion):
    assert not reward(completion, 14, "What is 8 + 6?"), verdict(completion, 14)


@pytest.mark.parametrize(
    ("prompt", "copy", "worked_out"),
    [
        ("What is 3^4?", "3^{4}", "81"),
        ("What is 3 to the power of 4?", "3^4", "81"),
        ("What is 9 squared?", "9^2", "81"),
        ("What is the square root of 81?", r"\sqrt{81}", "9"),
        ("Compute $6!$.", "6!", "720"),
        ("Simplify 10/15.", r"\frac{10}{15}", "2/3"),
        (r"Write $\frac{3}{8}$ as a decimal.", "3/8", "0.375"),
        (r"Simplify $\sqrt{12}$.", r"\sqrt{12}", r"2\sqrt{3}"),
        ("Expand (x+3)(x-1).", "(x-1)(x+3)", "x^2+2x-3"),
        ("Factor $x^2+2x-3$.", "x^2+2x-3", "(x+3)(x-1)"),
        ("Write 4500 in scientific notation.", "4500", r"4.5 \times 10^3"),
        (r"Write $4.5 \times 10^3$ in full.", r"4.5 \times 10^3", "4500"),
        ("Write 0.35 as a percentage.", "0.35", "35%"),
        ("Solve 3x+1=7.", "3x+1=7", "x=2"),
        ("Solve 3x+1=7.", "3x=6", "x=2"),
        ("Solve 3x+1>7.", "3x>6", "x>2"),
        ("Add them.", "3x+4x", "7x"),
        ("Add them.", r"\frac12+\frac13", r"\frac56"),
    ],
)
def test_the_question_is_not_its_own_answer(prompt, copy, worked_out):
    assert not reward(rf"\boxed{{{copy}}}", worked_out, prompt)
    assert reward(rf"\boxed{{{worked_out}}}", worked_out, prompt)


def test_a_sentence_of_the_prompt_is_no_answer():
    prompt = "Ann has 9 pens. She loses none. How many pens has she?"
    assert not reward(prompt, 9, prompt)
    assert not reward("Ann has 9 pens.", 9, prompt)
    assert reward("Ann still has 9 pens.", 9, prompt)


@pytest.mark.parametrize(
    ("completion", "right"),
    [
        ("14", True),
        ("8 + 6 is 14.", True),
        ("So it is \\boxed{14}. To check, we", True),
        ("The answer is 14. To check, we", True),
        ("Answer: 14\nTo check", True),
        ("Answer: 14", False),
        ("The answer is 14", False),
        ("8 + 6 = 14", False),
        ("She starts with 8. She then has 14.", False),
        ("10, 11, 12, 13, 14", False),
    ],
)
def test_a_completion_that_was_cut_off_needs_a_finished_answer(completion, right):
    assert reward(completion, 14, stop_reason="max_new_tokens") == right


@pytest.mark.parametrize(
    ("read", "same", "other"),
    [
        (r"3\sqrt{7}", r"\sqrt{63}", "3"),
        (r"4\pi", "4π", "4"),
        ("3^{5}", "243", "3"),
        ("5!", "120", "5"),
        (r"\frac{6}{8}", "0.75", "6"),
        (r"2\frac{1}{4}", "2¼", "0.5"),
        (r"2^{99} - 1", "-1 + 2^{99}", "2^{99}"),
        (r"\frac{1 + \sqrt{5}}{2}", r"\frac12 + \frac{\sqrt5}{2}", r"\frac{\sqrt5}{2}"),
        (r"\frac{2}{3} \approx 0.67", "2/3", "0.7"),
        (r"\frac{2}{3} \approx 0.67", "0.67", "0.6"),
        ("0.67", r"\frac{2}{3} \approx 0.67", "2/3"),
        ("x = 5", "5", "y = 5"),
        ("5", "x = 5", "2x = 5"),
        ("y = 2x + 1", "y = 1 + 2x", "y = 2x"),
        (r"x = 2 \text{ or } x = 5", "2, 5", "5"),
        (r"1/4 \text{ or } 0.25", "0.25", "4"),
        ("(2, 500)", "(2,500)", "2500"),
        (r"[0, \infty)", "[0,∞)", r"(0, \infty)"),
        (r"x \le 3", "x ≤ 3", "x < 3"),
        (r"\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 1/2 \end{pmatrix}", "1"),
        ("x²+1", "1 + x^2", "2x + 1"),
        ("∛8", "2", "8"),
        ("3.2e-7", r"3.2 \times 10^{-7}", "3.2e-8"),
        ("1.5E+3", "1500", "1.5"),
        (r"6.02 \cdot 10^{23}", "6.02e23", "6.03e23"),
        ("2e - 3", "-3 + 2e", "0.002"),
        (r"25\,400", "25400", "425"),
        ("1 234 567", "1,234,567", "802"),
        (r"\$12,\!500", "12500", "12.5"),
        ("1,00,000", "100000", "1"),
        (r"2.5 \text{ billion}", "2500000000", "2.5"),
        ("3万", "30000", "3"),
        ("24", "2 dozen", "2"),
        ("4.5", "4,5", "45"),
        ("4{,}5", "4.5", "45"),
        ("5, 4", "4,5", "4"),
        ("1234.5", "1.234,5", "1.234"),
        ("0.125", "0,125", "125"),
        (r"7.5\%", "7.5", "75"),
        (r"7.5\%", "0.075", "0.075%"),
        ("7.5", "7.5 percent", "75%"),
        (r"2.1 \times 10^{-25}", "21e-26", r"2.2 \times 10^{-25}"),
        (r"\frac{1}{7^{30}}", "7^{-30}", "7^{-31}"),
        (r"\frac{1}{40!}", "1/40!", "0"),
        (r"\frac{\pi}{10^{30}}", r"10^{-30} \pi", r"\frac{\pi}{10^{31}}"),
        ("(5^{-40}, 1)", r"(\frac{1}{5^{40}}, 1)", "(5^{-41}, 1)"),
        ("1.0000001", "1.0000001", "1.00001"),
        ("100000000000000000001", "100000000000000000001.0", "100000000000000000000"),
        ("stone", r"\text{Stone}", "notes"),
        ("BDA", "BDA", "ABD"),
        ("no", "No", "on"),
        ("cab", "abc", "ab"),
        ("3:20", "03:20", "6:40"),
        ("2:3", r"\frac{2}{3}", "3:2"),
        (r"9:00 \text{ a.m.}", "9 AM", "9 p.m."),
        ("2022-05-06", "2022-05-06", "2021-04-06"),
        ("3/4/2020", "3/4/2020", "6/8/2020"),
        ("3/4/21", "3/4/21", "6/8/21"),
        ("4 March", "4 Mar", "4 May"),
        ("10-15", "10-15", "20-25"),
        ("0b101", "0B101", "0b110"),
        ("5 ft 3 in", r"5 \text{ ft } 3 \text{ in}", "3 ft 5 in"),
        ("March 4", "march 4", "Charm 4"),
        ("2^{n} n", "n 2^n", "2^n"),
        ("0.75 (3/4)", r"\frac{3}{4}", "0.5625"),
        ("2 (x + 1)", "2x + 2", "2"),
        (r"2 \text{ lakh}", "200000", "2"),
        (r"\varnothing", r"\emptyset", "0"),
        ("110_2", "110_{2}", "110_5"),
        ("3h", "3 h", "3"),
        ("4m", "4m", "4g"),
        ("7ab", "7ba", "7"),
        (r"8 \text{ kg}", "8 kilograms", "8 g"),
        ("8 cm", "8", "8 mm"),
        (r"8 \text{ cm}^2", "8 square centimeters", "8 cm"),
        ("8 km/h", "8 kilometers per hour", "8 mph"),
        (r"\$8", "8 dollars", "8 cents"),
        ("8 dollars", "$8", "8 cents"),
        ("8 cents", "8", "$8"),
        ("8°C", "8 degrees", "8°F"),
        ("45°", r"45^{\circ}", "54"),
        (r"8 \text{ N}", "8 N", "8 J"),
        ("8米", "8", "8千米"),
        ("8", "8 (pieces of toy train track)", "9 (pieces)"),
        ("8", "8 (DS games)", "8 (million)"),
    ],
)
def test_values_are_compared_as_what_they_are(read, same, other):
    for form in (r"So it is $\boxed{%s}$.", "We have $n = 1$.\nAnswer: %s"):
        assert reward(form % read, same), verdict(form % read, same)
        assert not reward(form % read, other)


def test_a_variables_case_counts_but_not_a_units_or_a_words():
    assert [reward(f"\\boxed{{{read}}}", "\\pi r^2") for read in ("r^2 \\pi", "\\pi R^2")] == [1, 0]
    assert reward("\\boxed{5 L}", "5 \\text{ l}") == reward("\\boxed{vitamin c}", "Vitamin C") == 1


def test_a_scale_that_the_question_asks_for_is_a_unit():
    assert reward("She eats 7 dozen eggs.", 7, "How many dozens of eggs does she eat?")
    assert not reward("She eats 7 dozen eggs.", 7, "How many eggs does she eat?")


@pytest.mark.parametrize(
    ("completion", "right"),
    [
        ("B", True),
        ("b", True),
        ("(B)", True),
        ("B. 12", True),
        ("B) Paris", True),
        ("**B**", True),
        ("Answer: B", True),
        ("Answer: **B. 12 apples**", True),
        ("The answer is (B) 12.", True),
        ("The answer is option B.", True),
        ("The answer is B. A square has 4 sides.", True),
        ("A is too small. I think the correct option is B.", True),
        ("So choice (B) is correct.", True),
        ("\\boxed{\\text{(B)}}", True),
        ("\\boxed{\\textbf{(B)}\\ \\frac{1}{2}}", True),
        ("故选B。", True),
        ("A", False),
        ("A or B", False),
        ("B or C", False),
        ("A, B", False),
        ("A B C D", False),
        ("(A) 1 (B) 2", False),
        ("B) 2 C) 3", False),
        ("A. 1\nB. 2", False),
        ("Answer: (B) or (C)", False),
        ("The answer is not B.", False),
        ("\\boxed{AB}", False),
        ("Bananas", False),
    ],
)
def test_choices(completion, right):
    assert reward(completion, "B") == right, verdict(completion, "B")


def test_a_choice_with_its_value_is_matched_by_either():
    assert reward(r"\boxed{12}", r"\textbf{(B) }12")
    assert reward("Answer: B", "(B) 12")
    assert reward(r"\boxed{\textbf{(B) }12}", "12")
    assert not reward("A cat has 4 legs.", "A")


@pytest.mark.parametrize(
    "value",
    ["9^{9^{9}}", "2^{2^{2^{2^{2^{2}}}}}", "999999999!", "(99!)!", "1e999999999", "e^{e^{e^{99}}}", "(x+2)^{10^9}"],
)
def test_a_value_too_large_to_work_out_is_wrong_at_once(value):
    start = time.process_time()
    assert verdict(rf"\boxed{{{value}}}", 72) == {"reward": 0, "read": value, "why": "it is too large to work out"}
    assert time.process_time() - start < math._CPU_SECONDS / 2


@pytest.mark.parametrize("completion", ["We compute 3 + 4 =.", "Answer: total 3+4=", "<answer>total 3+4=</answer>"])
def test_working_that_ends_at_its_equals_sign_is_no_answer(completion):
    assert verdict(completion, 7) == {"reward": 0, "read": None, "why": "it ends without an answer"}


def test_what_the_parser_itself_works_out_is_stopped(monkeypatch):
    monkeypatch.setattr(math, "_CPU_SECONDS", 0.3)
    assert verdict(r"\boxed{\binom{10^{9}}{500000000}}", 72)["reward"] == 0
    assert verdict(r"\boxed{\Gamma(1000000000)}", 72)["why"] == "it is too large to work out"


def test_a_huge_answer_can_still_be_right():
    assert reward(r"\boxed{2^{2^{100}}}", "2^{2^{100}}")
    assert reward(r"\boxed{4^{1004}}", "2^{2008}")


@pytest.mark.parametrize(
    "piece",
    ["1", "1 ", "1,", "1+", " ", "\n", "a", "a ", "$", "(", "{", "*", "#", "\\[", "\\boxed{", "\\boxed{1}", "<answer>",
     "<<", "answer is ", "Answer: 1\n", "or ", "1 or ", "wait, ", "²", "米", "\\text{a}"],
)  # fmt: skip
def test_a_long_completion_takes_no_long_time(piece):
    start = time.process_time()
    for opening in ("", "The answer is 1"):
        assert not reward(opening + piece * (100_000 // len(piece)), 72, piece * 10_000)
    assert time.process_time() - start < 2


def test_the_verdict_says_what_was_read():
    assert verdict("So she makes $18 every day.", 18) == {"reward": 1, "read": "$18"}
    assert verdict("Answer: 17", 18) == {"reward": 0, "read": "17"}
    assert verdict("Answer: 9 * 2", 18) == {"reward": 0, "read": "9 * 2", "why": "its arithmetic is left undone"}
    assert verdict("To find 9 * 2, we", 18) == {"reward": 0, "read": None, "why": "it ends without an answer"}
    assert text.exact(" Rome\n", "Paris") == {"reward": 0, "read": "Rome"}
    assert text.regex("<think>a</think>b", "<think>.*</think>") == {"reward": 1, "read": "<think>a</think>"}
    assert text.regex("b", "a") == {"reward": 0, "read": None}


def test_a_pattern_picks_out_the_result():
    pattern = "<answer>(.*?)</answer>"
    assert reward(r"<answer>1</answer> <answer>\frac12</answer> 9", "0.5", pattern=pattern)
    assert not reward("0.5", "0.5", pattern=pattern)
    assert not reward("<answer>2 + 3</answer>", "5", pattern=pattern)
    assert not reward("Total: 5", "5", pattern=r"Total: (\d+)", stop_reason="max_new_tokens")
    assert text.exact("<answer> PARIS </answer>", "Paris", ignore_case=True, pattern=pattern)["reward"]
    assert not text.exact("PARIS", "Paris")["reward"]
    assert text.exact("7", 7.0)["reward"]


@pytest.mark.parametrize("score", [math.score, text.exact])
@pytest.mark.parametrize(
    ("completion", "pattern", "right"),
    [
        ("<think>\n\n</think>\n\n5", None, True),
        ("<think>5", None, False),
        ("<think>maybe <a>5</a>", "<a>(.*?)</a>", False),
        ("<think><a>5</a></think>No idea.", "<a>(.*?)</a>", False),
        ("<think><a>4</a></think><a>5</a>", "<a>(.*?)</a>", True),
        ("<think>4</think> 5", r"</think>\s*(.*)", True),
        ("<think>4</think> 5", r"^<think>.*<\/think>\s*(\d+)$", True),
        ("5", r"</think>\s*(.*)", False),
        ("<think>5", r"(?:</think>)?(\d+)", False),
    ],
)
def test_reasoning_is_passed_over(score, completion, pattern, right):
    assert score(completion, "5", pattern=pattern)["reward"] == right


def test_no_answer_is_an_error_and_not_a_miss():
    with pytest.raises(ValueError, match="no answer"):
        math.score("3", None)


@pytest.mark.parametrize(("completion", "score"), [("false", True), ("False", True), ("true", False)])
def test_a_boolean_answer_is_matched_in_both_spellings(completion, score):
    assert text.exact(completion, False)["reward"] == score


def preflight(answer, kind="math"):
    spec = make_spec(rewards=[{"type": kind}])
    return answer_check(spec, spec.data.source_names[0])(answer)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("She makes $18 a day.", "prose with no marked result"),
        ("Add 3 and 4 to get 7.\nDouble it to get 14.", "prose with no marked result"),
        (["7", "It is 7"], "prose with no marked result"),
        (r"So it is \boxed{\frac{1}{2}", "has no final result"),
        ("NaN", "missing value"),
        ("-", "missing value"),
    ],
)
def test_an_answer_that_cannot_be_scored_is_refused(answer, message):
    with pytest.raises(UserError, match=f"{message}.*data.transform"):
        preflight(answer)
    assert preflight(answer, "exact") is None


def test_answers_that_can_be_scored_pass_the_preflight():
    assert not any(
        map(preflight, [SOLUTION, 7, "1,200", "3, 5", "no solution", r"x = 1 \text{ or } x = 2", "The answer is 7."])
    )
    assert "a decimal or a list" in preflight("3,5")


@SEEDED
@given(
    number=st.integers(-(10**12), 10**12),
    step=st.integers(1, 1000),
    spelling=st.sampled_from(["{}", "{:,}", "{}.0"]),
    form=st.sampled_from(
        ["%s", "It is %s.", "#### %s", "Answer: %s", r"$\boxed{%s}$", "<answer>%s</answer>", "**%s**"]
    ),
)
def test_any_number_equals_itself_alone(number, step, spelling, form):
    completion = form % spelling.format(number)
    assert reward(completion, number)
    assert not reward(completion, number + step)


@SEEDED
@given(
    left=st.integers(2, 999),
    right=st.integers(2, 999),
    form=st.sampled_from(["%s", "The answer is %s.", r"\boxed{%s}", "To find %s, we", "#### %s"]),
)
def test_no_sum_or_product_is_worked_out(left, right, form):
    assert not reward(form % f"{left} + {right}", left + right)
    assert not reward(form % f"{left} * {right}", left * right)
    assert not reward(form % f"{left * right} / {right}", left)


PIECES = [*"0123456789 \n.,:=+-*/^_!?%$(){}[]|<>xeAB√²½万\0", "\\boxed{", "\\frac", "\\text{", "\\approx", "\\infty",
          " or ", " is ", "Answer: ", "#### ", "<answer>", "</answer>", " million", " km",
          "\\sqrt", "\\pm"]  # fmt: skip


@SEEDED
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.sampled_from(["1", "B", "x=1", "(1, 2)", "5%"]))
def test_no_text_fails_the_reward(completion, answer):
    assert reward(completion, answer, completion) in (0, 1)
    assert reward(rf"\boxed{{{completion}}}", answer) in (0, 1)
    with contextlib.suppress(text.NoAnswer):
        assert len(final_answer.Finder().find(completion)) <= len(completion) + 8
