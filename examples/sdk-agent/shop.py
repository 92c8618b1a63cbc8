import random
import re

from openai import AsyncOpenAI

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIResponsesModel, Runner, function_tool

ITEMS = ("bolts", "hinges", "nails", "screws", "washers")


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


async def run(row, base_url, api_key):
    """A clerk prices an order. Only a second agent can look prices up."""
    chance = random.Random(str(row["seed"]))  # so that all episodes of a group get the same order
    prices = {item: chance.randint(11, 99) for item in ITEMS}
    ordered, count = chance.choice(ITEMS), chance.randint(101, 999)

    @function_tool
    def price(item: str) -> str:
        """Looks up what one piece of an item costs."""
        return f"{prices[item]} cents" if item in prices else f"No such item. We have: {', '.join(ITEMS)}."

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = OpenAIResponsesModel("policy", client)
        keeper = Agent("keeper", instructions="Look prices up, and answer briefly.", tools=[price], model=model)
        ask_keeper = keeper.as_tool("ask_keeper", "Asks the storekeeper, who knows the prices.")
        clerk = Agent("clerk", instructions="End with the total in cents.", tools=[ask_keeper, multiply], model=model)
        try:
            result = await Runner.run(clerk, f"What do {count} {ordered} cost?", max_turns=6)
        except (MaxTurnsExceeded, ModelBehaviorError):  # the policy's own mistakes, from which it should learn
            return 0.0
    numbers = re.findall(r"\d+", result.final_output.replace(",", ""))
    return float(numbers[-1:] == [str(count * prices[ordered])])
