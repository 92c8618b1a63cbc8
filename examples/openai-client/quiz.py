import random
import re

from openai import AsyncOpenAI

QUESTIONS = 3


async def run(row, base_url, api_key):
    """Asks for a sum, and then adds to it, until an answer is wrong. Each right one earns an equal share of 1."""
    numbers = random.Random(str(row["seed"]))  # so that all episodes of a group get the same questions
    total = numbers.randint(1, 9)
    messages = [{"role": "system", "content": "Answer with only the number."}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for answered in range(QUESTIONS):
            added = numbers.randint(1, 9)
            messages.append({"role": "user", "content": f"What is {total} + {added}?"})
            total += added
            [choice] = (await client.chat.completions.create(model="policy", messages=messages)).choices
            messages.append(choice.message)
            if re.findall(r"\d+", choice.message.content)[-1:] != [str(total)]:
                return answered / QUESTIONS
            if choice.finish_reason == "length":
                return (answered + 1) / QUESTIONS
    return 1.0
