"""Make Whisper's input features and token ids from a folder of speech, and stream them.

pip install soundfile scipy
python examples/whisper_features.py FOLDER OUTPUT

FOLDER has clips of up to 30 seconds, and a metadata.csv with the columns file_name and text.
The features are computed with NumPy, since PyTorch would take much of a worker's memory.
"""

import argparse
import io
from functools import cache

import numpy as np
import soundfile

import shardmill

TOKENIZER = "openai/whisper-tiny.en"
RATE = 16_000  # samples a second
SECONDS = 30
WINDOW = 400  # samples
HOP = 160  # samples
MELS = 80  # Whisper large-v3 has 128.
FRAMES = SECONDS * RATE // HOP


def add_features(batch: dict[str, list]) -> dict[str, list]:
    """This is the transform. The result has as many rows as the batch, so the text stays with them."""
    return {"input_features": [log_mel(decode(audio)) for audio in batch["audio"]]}


def decode(audio: dict) -> np.ndarray:
    """Return a clip's samples, in one channel at Whisper's rate."""
    with soundfile.SoundFile(io.BytesIO(audio["bytes"])) as clip:
        if clip.frames > SECONDS * clip.samplerate:
            raise ValueError(f"{audio['path']} is over {SECONDS} seconds. Cut it, and its text, into shorter clips.")
        samples = clip.read(dtype="float32", always_2d=True).mean(axis=1)
        if clip.samplerate == RATE:
            return samples
        from scipy.signal import resample_poly

        return resample_poly(samples, RATE, clip.samplerate)


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Return the log-mel spectrogram of a clip that is padded to 30 seconds, scaled as Whisper has it."""
    padded = np.pad(samples, (0, SECONDS * RATE - len(samples)))
    centred = np.pad(padded, WINDOW // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(centred, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    logs = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    logs = np.maximum(logs, logs.max() - 8)
    return ((logs + 4) / 4).astype(np.float32)


@cache
def mel_filters() -> np.ndarray:
    """Return triangles of equal area on Slaney's mel scale, which is linear up to 1,000 Hz and logarithmic above."""
    mels_at_1000_hz = 15
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, mels_at_1000_hz + np.log(RATE / 2 / 1000) / log_step, MELS + 2)
    above = mels - mels_at_1000_hz
    corners = 1000 * np.where(above < 0, mels / mels_at_1000_hz, np.exp(above * log_step))
    frequencies = np.fft.rfftfreq(WINDOW, 1 / RATE)
    filters = []
    for number in range(MELS):
        low, peak, high = corners[number : number + 3]
        filters.append(np.interp(frequencies, [low, peak, high], [0, 2 / (high - low), 0]))
    return np.array(filters)


def main() -> None:
    from shardmill.flows import build_dataset  # Workers load this file too, and have no use for Prefect.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("output")
    args = parser.parse_args()

    read = {"transform": f"{__file__}:add_features", "tensor": [f"input_features:float32:{MELS},{FRAMES}"]}
    build_dataset(sources=[args.folder], output=args.output, tokenizer=TOKENIZER, read=read)

    for batch in shardmill.Stream(shardmill.Dataset(args.output), batch_size=8):
        print(batch["input_features"].shape, batch["input_ids"].shape)


if __name__ == "__main__":
    main()
