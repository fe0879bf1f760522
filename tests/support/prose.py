"""Made-up documents that pass every filter, and share no run of words by chance."""

import random
from itertools import product

WORDS = ["".join(parts) for parts in product("bdfgklmnprstvz", "aeiou", "lmnrs", ["a", "en", "o", "ish"])]
ENGLISH = "The harbour was quiet that morning, and the fishermen had gone to mend their nets with the others."
GERMAN = "Der Hafen war an diesem Morgen ruhig, und die Fischer waren mit den anderen zu ihren Netzen gegangen."
CHINESE = "那天早上港口很安静，渔民们都和其他人一起去修补渔网了，孩子们在岸边等待着远方归来的船只。"


def words(seed, count):
    return random.Random(seed).choices(WORDS, k=count)


def sentence(seed):
    first, *rest = words(seed, 10)
    return " ".join([first.title(), "the", *rest[:4], "of", *rest[4:]]) + "."


def page(seed, lines=12):
    return "\n".join(sentence(f"{seed} {line}") for line in range(lines))


def edited(text, word="changed"):
    """A near-duplicate."""
    return f"{text} {word}."


def han(seed, count):
    return "".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x5E00), k=count)))
