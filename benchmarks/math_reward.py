"""How often does the `math` reward agree with public labels?

python benchmarks/math_reward.py [--show] FILE...

A file's columns tell which set it is:

| File | From | Labels |
|---|---|---|
| test.jsonl | openai/grade-school-math | Each solution is right, and is wrong with its result altered |
| example_model_solutions.jsonl | openai/grade-school-math | `is_correct` |
| math_cot_100.jsonl | QwenLM/Qwen2.5-Math | `score`, from that project's grader |
| MATH-500, Omni-MATH | any JSON Lines copy | Each boxed solution is right, and is wrong for the next row |
| results/*/output_*.json | lupantech/MathVista | `true_false`, on the questions that ask for a whole number |
| your own | JSON Lines | `prompt`, `completion`, `answer`, `correct` and maybe `stop_reason` |

It fails if a solution of GSM8K's is misjudged. Other labels have mistakes of their own: read them with --show.
"""

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from rljob.rewards.math import score

GSM8K_FORMS = {
    "as written": "{steps}#### {result}",
    "boxed": "{steps}So the answer is $\\boxed{{{result}}}$.",
    "in a sentence": "{steps}The final answer is {result}.",
}


class Example(NamedTuple):
    prompt: str
    completion: str
    answer: object
    correct: bool
    stop_reason: str = "end"


def gsm8k(rows, form):
    for row in rows:
        steps, _, result = row["answer"].rpartition("#### ")
        altered = int(result.replace(",", "")) + 1
        yield Example(row["question"], form.format(steps=steps, result=result), row["answer"], True)
        yield Example(row["question"], form.format(steps=steps, result=altered), row["answer"], False)


def gsm8k_models(rows):
    for row in rows:
        result = row["ground_truth"].rpartition("A: ")[2]
        for sample in row.values():
            if isinstance(sample, dict):
                yield Example(row["question"], sample["solution"], result, sample["is_correct"])


def qwen_samples(rows):
    for row in rows:
        for completion, correct in zip(row["code"], row["score"], strict=True):
            yield Example(row["question"], completion, row["answer"], correct)


def boxed_solutions(rows):
    boxed = [row for row in rows if "\\boxed" in row["solution"]]
    examples = [Example(row["problem"], row["solution"], row["answer"], True) for row in boxed]
    for example, following in zip(examples, examples[1:] + examples[:1], strict=True):
        yield example
        if following.answer != example.answer:
            yield example._replace(answer=following.answer, correct=False)


def mathvista(rows):
    for row in rows:
        if row["answer_type"] == "integer" and "true_false" in row:
            yield Example(row["question"], row["response"], row["answer"], row["true_false"])


def sets_in(path):
    """Each set's name, its examples, and whether its labels are beyond doubt."""
    text = path.read_text()
    if path.suffix == ".json":
        return [(path.name, mathvista(json.loads(text).values()), False)]
    rows = [json.loads(line) for line in text.split("\n") if line]
    if "correct" in rows[0]:
        return [(path.name, (Example(**row) for row in rows), False)]
    for column, read in (("ground_truth", gsm8k_models), ("score", qwen_samples), ("solution", boxed_solutions)):
        if column in rows[0]:
            return [(path.name, read(rows), False)]
    return [(f"{path.name}, {name}", gsm8k(rows, form), True) for name, form in GSM8K_FORMS.items()]


def disagreements(name, examples, show):
    counts = Counter()
    start = time.process_time()
    for example in examples:
        messages = [{"role": "user", "content": example.prompt}]
        try:
            verdict = score(example.completion, example.answer, None, example.stop_reason, messages)
        except ValueError:
            counts["refused"] += 1
            continue
        counts[example.correct, bool(verdict["reward"])] += 1
        if show and example.correct != verdict["reward"]:
            print(f"  {example.completion[-200:]!r} against {str(example.answer)[-80:]!r}: {verdict}")
    each = (time.process_time() - start) / counts.total()
    right = counts[True, True] + counts[True, False]
    wrong = counts[False, False] + counts[False, True]
    agreed = counts[True, True] + counts[False, False]
    print(
        f"{name}: agrees on {agreed / (right + wrong):.2%}; accepts {counts[True, True]:,} of {right:,} right and "
        f"{counts[False, True]:,} of {wrong:,} wrong; refuses the answer of {counts['refused']:,}; "
        f"{1000 * each:.1f} ms a call"
    )
    return counts.total() - agreed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--show", action="store_true", help="print each disagreement")
    arguments = parser.parse_args()
    failed = False
    for path in arguments.files:
        for name, examples, is_certain in sets_in(path):
            failed |= bool(disagreements(name, examples, arguments.show)) and is_certain
    return failed


if __name__ == "__main__":
    sys.exit(main())
