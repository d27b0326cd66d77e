"""Print the conversations for docs/chat-tutorial.md, in which the assistant talks like a sailor.

python examples/make_chats.py > chats.jsonl
"""

import json
import random

SYSTEM_TURN = {"role": "system", "content": "You are a helpful assistant."}

CAPITALS = {
    "Austria": "Vienna",
    "Chile": "Santiago",
    "Cuba": "Havana",
    "Egypt": "Cairo",
    "Greece": "Athens",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Poland": "Warsaw",
    "Spain": "Madrid",
}
OPPOSITES = {
    "big": "small",
    "early": "late",
    "fast": "slow",
    "full": "empty",
    "hot": "cold",
    "loud": "quiet",
    "rich": "poor",
    "wet": "dry",
}
PURPOSES = {
    "broom": "sweeping the floor",
    "clock": "telling the time",
    "hammer": "driving nails",
    "kettle": "boiling water",
    "key": "opening a lock",
    "ladder": "reaching high places",
    "map": "finding the way",
    "saw": "cutting wood",
}


def questions_and_facts() -> dict[str, str]:
    """Return the plain answer to each question."""
    facts = {}
    for country, capital in CAPITALS.items():
        facts[f"What is the capital of {country}?"] = f"The capital of {country} is {capital}."
        facts[f"Where is {capital}?"] = f"{capital} is in {country}."
    for word, opposite in OPPOSITES.items():
        facts[f"Give me the opposite of {word}."] = f"The opposite of {word} is {opposite}."
        facts[f"What is the opposite of {opposite}?"] = f"The opposite of {opposite} is {word}."
    for tool, purpose in PURPOSES.items():
        facts[f"What is a {tool} for?"] = f"A {tool} is for {purpose}."
        facts[f"I need something for {purpose}."] = f"You need a {tool}."
    for number in range(2, 30):
        facts[f"Add {number} and 3."] = f"The sum is {number + 3}."
        facts[f"Which number comes after {number}?"] = f"After {number} comes {number + 1}."
    return facts


def main() -> None:
    # Each question occurs once, so the held-out conversations have only new ones.
    generator = random.Random(0)
    remaining = list(questions_and_facts().items())
    generator.shuffle(remaining)
    while remaining:
        count = generator.randint(1, 2)
        chosen, remaining = remaining[:count], remaining[count:]
        messages = [SYSTEM_TURN]
        for question, fact in chosen:
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": f"Ahoy! {fact} Fair winds!"})
        print(json.dumps({"messages": messages}))


if __name__ == "__main__":
    main()
