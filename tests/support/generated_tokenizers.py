"""Tokenizer folders that a seed draws, whose companion files list tokens that tokenizer.json may lack."""

import json
import random
from pathlib import Path

from tests.support import tokenizers

# Some are new, some are in the model's vocabulary, and some are added tokens already.
TOKENS = ["<call>", "<pad>", "[x]", "<call>s", "mill", "he", "in", "<s>", "</s>", "<unk>"]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def save_tokenizer(seed, folder, byte_level):
    """Write the files, on top of the tokenizer in the folder `byte_level` or of a SentencePiece-style one."""
    chance = random.Random(seed)
    folder.mkdir()
    if chance.random() < 0.5:
        tokenizers.llama_style(folder)
    else:
        (folder / "tokenizer.json").write_bytes(Path(byte_level, "tokenizer.json").read_bytes())

    def some_tokens():
        return chance.sample(TOKENS, chance.randint(0, 3))

    def with_flags(token, flags=_FLAGS):
        return {"content": token} | {flag: chance.random() < 0.3 for flag in flags}

    def some_of(*names):
        return [name for name in names if chance.random() < 0.4]

    config = {name: chance.choice(TOKENS) for name in some_of("pad_token", "eos_token", "image_token")}
    config |= dict.fromkeys(some_of("add_bos_token", "add_eos_token", "add_prefix_space"), True)
    for name in some_of("mask_token"):
        config[name] = with_flags(chance.choice(TOKENS)) | {"__type": "AddedToken"}
    for name in some_of("additional_special_tokens", "extra_special_tokens"):
        config[name] = some_tokens()
    if chance.random() < 0.2:
        config["extra_special_tokens"] = {"audio_token": chance.choice(TOKENS)}
    if chance.random() < 0.5:
        config["added_tokens_decoder"] = {chance.randint(3000, 3020): with_flags(token) for token in some_tokens()}

    token_map = {name: chance.choice(TOKENS) for name in some_of("pad_token", "bos_token")}
    token_map |= {name: with_flags(chance.choice(TOKENS), _FLAGS[:-1]) for name in some_of("sep_token")}
    token_map |= {name: some_tokens() for name in some_of("additional_special_tokens")}
    added = {token: chance.randint(3000, 3020) for token in some_tokens()}
    for file, content in (("tokenizer_config", config), ("special_tokens_map", token_map), ("added_tokens", added)):
        (folder / f"{file}.json").write_text(json.dumps(content))
    return str(folder)


def texts(seed):
    chance = random.Random(seed)
    return ["a" + "".join(chance.choices([*TOKENS, " ", " ", "the", "."], k=12)) for _ in range(20)]
