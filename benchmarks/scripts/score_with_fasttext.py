"""A bare loop over fastText, in two processes. It stores nothing."""

import sys
from multiprocessing import Pool
from pathlib import Path

import fasttext
import msgspec


def score(paths):
    model = fasttext.load_model(sys.argv[2])
    for path in paths:
        with open(path, "rb") as file:
            for line in file:
                model.predict(msgspec.json.decode(line)["text"].replace("\n", " "), k=-1)


if __name__ == "__main__":
    files = sorted(Path(sys.argv[1]).iterdir())
    with Pool(2) as pool:
        pool.map(score, [files[::2], files[1::2]])
