"""Large inputs that don't repeat, made from a few real texts."""

from bisect import bisect
from itertools import chain

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

FILES = 16


def unrepeated(folder, texts, size):
    """Copies of the English texts. Each swaps every lower-case word, but the 20 commonest, for one about as common."""
    pieces = pc.split_pattern(pa.array([text for text in texts if " the " in text]), " ")
    words = pieces.flatten().dictionary_encode()
    counts = np.bincount(words.indices.to_numpy())
    plain = np.flatnonzero(pc.match_substring_regex(words.dictionary, "^[a-z]+$").to_numpy(zero_copy_only=False))
    swapped, random = plain[np.argsort(-counts[plain])][20:], np.random.default_rng(0)

    def documents():
        while True:
            mapping = np.arange(len(counts))
            mapping[swapped] = swapped[np.lexsort((random.random(len(swapped)), np.arange(len(swapped)) // 128))]
            copy = words.dictionary.take(mapping[words.indices.to_numpy()])
            yield from pc.binary_join(pa.ListArray.from_arrays(pieces.offsets, copy), " ").to_pylist()

    return _fill(folder, documents(), size)


def growing(folder, files, size):
    """Copies of a corpus in any languages, which a tokenizer's cache of words gains little from having seen.

    Each copy swaps every word, but the 20 commonest of its script, for one about as common. In place of each word that
    the corpus has only once, it makes up a new one from the halves of two such. So new words keep coming, at about
    the rate at which the corpus itself brought them at its end.
    """
    texts = pa.concat_arrays([chunk for file in files for chunk in pyarrow.json.read_json(file)["text"].chunks])
    pieces = pc.split_pattern(pc.replace_substring_regex(texts, r"(\pL+)", "\x01\\1\x01"), "\x01")
    encoded = pieces.flatten().dictionary_encode()
    spellings = np.array(encoded.dictionary.to_pylist(), object)
    counts = np.bincount(encoded.indices.to_numpy())
    script_starts = [0x250, 0x2E80]  # Latin comes before the first, and Chinese after the second.
    scripts = np.array([bisect(script_starts, ord(word[0])) if word.isalpha() else -1 for word in spellings])
    random = np.random.default_rng(0)

    def copy():
        words = spellings.copy()
        for script in range(len(script_starts) + 1):
            common = np.flatnonzero((scripts == script) & (counts > 1))
            common = common[np.argsort(-counts[common])][20:]
            words[common] = spellings[common[np.lexsort((random.random(len(common)), np.arange(len(common)) // 128))]]
            rare = np.flatnonzero((scripts == script) & (counts == 1))
            pairs = zip(spellings[rare], random.permutation(spellings[rare]), strict=True)
            words[rare] = [first[: len(first) // 2] + second[len(second) // 2 :] for first, second in pairs]
        swapped = pa.array(words, pa.string()).take(encoded.indices)
        return pc.binary_join(pa.ListArray.from_arrays(pieces.offsets, swapped), "").to_pylist()

    return _fill(folder, chain.from_iterable(iter(copy, None)), size)


def _fill(folder, texts, size):
    lines = (msgspec.json.encode({"text": text}) + b"\n" for text in texts)
    for number in range(FILES):
        with open(folder / f"{number:03}.jsonl", "wb") as file:
            while file.tell() < size // FILES:
                file.write(next(lines))
    return folder


def short_documents(folder, texts, count):
    """Of 16 words drawn at random. One in ten is a copy of another, in any file."""
    vocabulary = pa.array(sorted({word for text in texts for word in text.split() if word.isalpha()}))
    random = np.random.default_rng(0)
    shared = random.integers(len(vocabulary), size=(count // 50, 16))
    for number in range(FILES):
        words = random.integers(len(vocabulary), size=(count // FILES, 16))
        words[::8] = shared[random.integers(len(shared), size=len(words[::8]))]
        lists = pa.ListArray.from_arrays(np.arange(0, words.size + 1, 16), vocabulary.take(words.ravel()))
        lines = (f'{{"text": "{text}"}}\n' for text in pc.binary_join(lists, " ").to_pylist())
        (folder / f"{number:03}.jsonl").write_text("".join(lines))
    return folder
