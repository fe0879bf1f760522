"""Small images, sounds and archives for the tests of code and media."""

import gzip
import io
import json
import tarfile
import wave
import zipfile

import numpy as np
from PIL import Image

from tests.support.building import write


def png(seed):
    content = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)).save(content, "PNG")
    return content.getvalue()


def wav(seed, seconds=0.01, rate=16_000):
    content = io.BytesIO()
    with wave.open(content, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(np.random.default_rng(seed).integers(-9999, 9999, int(seconds * rate), np.int16).tobytes())
    return content.getvalue()


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def tar(files, mode="w"):
    """`files` is a dict, or pairs of a name and its content."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(data))
            archive.addfile(member, io.BytesIO(as_bytes(data)))
    return content.getvalue()


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def write_folder(folder, files):
    for name, data in files.items():
        write(folder / name, data)
    return folder


def random_samples(generator, count):
    """Return the files of a WebDataset archive, as pairs of a name and its content."""
    makers = {
        "png": png,
        "seg.png": lambda number: png(number + 1),
        "wav": wav,
        "txt": lambda number: f"é {number}\r\n",
        "cls": lambda number: f"{number}\n",
        "json": lambda number: json.dumps({"caption": f"no. {number}", "size": [number, 2]}),
        "json.gz": lambda number: gzip.compress(b'{"n": %d}' % number),
        "npy": npy,
        "bin": lambda number: bytes([number % 256, 0]),
    }
    suffixes = [
        generator.choice(["png", "wav"]),
        *generator.sample(["seg.png", "txt", "cls", "json", "json.gz", "npy", "bin"], 3),
    ]
    folder = generator.choice(["", "./", "v1.0/part/"])
    files = []
    for number in generator.sample(range(1000), count):
        generator.shuffle(suffixes)
        files += [(f"{folder}{number:04}.{suffix}", makers[suffix](number)) for suffix in suffixes]
    return files


def npy(seed):
    content = io.BytesIO()
    np.save(content, np.arange(seed, seed + 6).reshape(2, 3))
    return content.getvalue()
