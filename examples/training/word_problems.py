"""Prints made-up arithmetic word problems, one on each line: a narrow dataset for `make demo-train`."""

import random

NUM_PROBLEMS = 3000
NAMES = ["Ana", "Ben", "Chloe", "David", "Emma", "Farid", "Grace", "Hugo", "Ivy", "Jack", "Kim", "Leo", "Maya", "Noah"]
THINGS = ["apples", "books", "stamps", "cookies", "pencils", "marbles", "shells", "tickets", "eggs", "flowers", "cards"]
PLACES = ["shop", "library", "bakery", "school", "farm", "market", "museum"]
FORMS = [
    "{name} has {big} {things}, gives {small} to {other} and then buys {mid} more. How many does {name} have now?",
    "A {place} sells {things} for ${small} each. {name} buys {mid} and pays with ${big}. How much change is there?",
    "{name} collects {mid} {things} a day for {small} days, and {other} collects {big}. How many have they in all?",
    "A {place} has {small} boxes of {mid} {things}. If {few} are lost from each box, how many are left?",
    "{name} has {small} times as many {things} as {other}, who has {mid}. How many do they have together?",
    "{name} earns ${mid} an hour at a {place}, and works {small} hours a day. What does {name} earn in {few} days?",
    "{name} drives at {big} km an hour for {few} hours, and then walks {small} km. How far is that in total?",
    "{name} shares {big} {things} equally among {small} friends. How many does each get, and how many remain?",
    "A {place} had {big} {things}. It sold {mid} on Monday, and half as many on Tuesday. How many remain?",
    "{name} wants to save ${big}, and has ${mid}. If {name} saves ${small} a week, how many weeks will it take?",
]


def make_problem(rng: random.Random) -> str:
    name, other = rng.sample(NAMES, 2)
    return rng.choice(FORMS).format(
        name=name,
        other=other,
        things=rng.choice(THINGS),
        place=rng.choice(PLACES),
        few=rng.randint(2, 4),
        small=rng.randint(3, 9),
        mid=2 * rng.randint(3, 12),
        big=10 * rng.randint(8, 30),
    )


if __name__ == "__main__":
    generator = random.Random(0)
    print("\n".join(make_problem(generator) for _ in range(NUM_PROBLEMS)))
