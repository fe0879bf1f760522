"""Large inputs that don't repeat, made from a few real texts."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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

    lines = (msgspec.json.encode({"text": text}) + b"\n" for text in documents())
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
