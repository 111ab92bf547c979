"""Prompts of the kind that the tiny target was trained on."""

import random

TASKS = ["note", "letter", "story", "report"]
FIELDS = [
    ["quito", "doha", "delhi", "paris", "lima", "accra", "cairo", "bern", "rome", "riga", "oslo", "tokyo"],
    ["rosa", "hugo", "gia", "dan", "ada", "sam", "leo", "jon", "mia", "finn", "kira", "olga", "tess", "cleo"],
    ["bell", "rope", "flute", "coat", "cart", "comb", "kite", "chair", "box", "vase", "lamp", "drum"],
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"],
    ["two", "three", "four", "five", "six", "seven", "eight", "nine"],
    ["white", "black", "pink", "brown", "green", "blue", "red", "grey"],
]


def write_records(path, count):
    rng = random.Random(0)
    lines = [f"write a {rng.choice(TASKS)} : {' '.join(map(rng.choice, FIELDS))}" for _ in range(count)]
    path.write_text("\n".join(lines))
    return path
