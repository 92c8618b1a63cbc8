"""Trains `examples/quickstart.yaml` on each engine, and scores its model again with transformers alone."""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import rljob

EXAMPLES = Path(__file__).parents[1] / "examples"
TARGET_ACCURACY, TARGET_SECONDS = 0.75, 300


def accuracy(folder: Path) -> float:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    rows = [json.loads(line) for line in (EXAMPLES / "sums/heldout.jsonl").read_text().splitlines()]
    system = {"role": "system", "content": "Answer with only the number."}
    chats = [[system, {"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    correct = [re.findall(r"\d+", text)[-1:] == [row["answer"]] for text, row in zip(texts, rows, strict=True)]
    return sum(correct) / len(rows)


def measure(engine: str, overrides: list[str]) -> tuple[float, float]:
    """Returns the lower of the two accuracies, and the seconds of training."""
    with tempfile.TemporaryDirectory() as name:
        began = time.monotonic()
        rljob.run(EXAMPLES / "quickstart.yaml", output=name, overrides=[f"rollout.engine={engine}", *overrides])
        whole = time.monotonic() - began
        lines = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
        before, after = (line["eval/heldout/reward/avg"] for line in (lines[0], lines[-1]))
        training, alone = sum(line["time/step"] for line in lines[1:]), accuracy(Path(name, "model"))
    print(
        f"{engine}: accuracy {before:.2f} -> {after:.2f} ({alone:.2f} by transformers alone) in {training:.0f} s of "
        f"training, {whole:.0f} s in all; greatest staleness {max(line['staleness/max'] for line in lines[1:]):.0f}",
        flush=True,
    )
    return min(after, alone), training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=["transformers", "vllm"])
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    arguments = parser.parse_args()
    results = [measure(engine, arguments.set) for engine in arguments.engines]
    sys.exit(not all(reached >= TARGET_ACCURACY and seconds <= TARGET_SECONDS for reached, seconds in results))


if __name__ == "__main__":
    main()
