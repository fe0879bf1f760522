"""Write the made-up data of the manual's walk-throughs into the working folder. It needs nothing but Python.

python make_samples.py crawl [DAY]    one day of a web crawl in crawl/, and the test items evals.jsonl
python make_samples.py chat           chats.jsonl and preferences.jsonl
"""
# ruff: noqa: SIM905

import gzip
import json
import random
import sys
from pathlib import Path

PEOPLE = "miller baker farmer carter smith weaver brewer ferryman shepherd carpenter teacher doctor".split()
ACTIONS = "carried weighed mended counted sold bought painted cleaned borrowed measured hid found".split()
QUALITIES = "old heavy broken small wet green narrow costly spare dusty round empty".split()
THINGS = "sacks wheels ropes barrels ladders baskets boats lanterns stones gates carts nets".split()
PLACES = "river bridge market barn church harbour school orchard meadow forest tower well".split()
MOVES = "walked ran rode hurried sailed drove wandered returned climbed went crept marched".split()

TEST_ITEM = "If a mill grinds twelve sacks of wheat in an hour, how many sacks will it grind between noon and midnight?"
GERMAN = "Am Morgen trug der Müller {} Säcke über die Brücke, weil der Fluss nach dem Regen zu hoch für das Boot war."


def sentence(chance):
    words = [chance.choice(choices) for choices in (PEOPLE, ACTIONS, QUALITIES, THINGS, MOVES, PLACES)]
    return "The {} {} some {} {} and {} to the {}.".format(*words)


def paragraphs(chance, count, sentences=3):
    return [" ".join(sentence(chance) for _ in range(sentences)) for _ in range(count)]


def pages_of(day):
    """Yield the host, the HTTP status and the paragraphs of each page. Most are good, and each other has one fault."""
    chance = random.Random(day)
    articles = [paragraphs(chance, 4) for _ in range(300)]
    for article in articles:
        yield "news.example", 200, article
    for article in articles[:30]:
        yield "mirror.example", 200, [*article, "This story was first printed in another paper."]
    for _ in range(40):
        yield "forum.example", 200, paragraphs(chance, 1, sentences=4)
    for _ in range(20):
        yield "zeitung.example", 200, [GERMAN.format(chance.randrange(2, 99)) for _ in range(5)]
    for _ in range(3):
        yield "homework.example", 200, [*paragraphs(chance, 3), TEST_ITEM]
    for _ in range(7):
        yield "news.example", 404, ["There is no such page."]


def warc_record(url, day, status, texts):
    body = "".join(f"<p>{text}</p>" for text in texts)
    menu = '<nav><a href="/">Home</a> <a href="/about">About us</a></nav>'
    page = f"<!DOCTYPE html><html><body>{menu}<main>{body}</main><footer>Imprint</footer></body></html>"
    response = f"HTTP/1.1 {status} \r\nContent-Type: text/html; charset=utf-8\r\n\r\n{page}".encode()
    header = (
        f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: {url}\r\nWARC-Record-ID: <urn:{url}>\r\n"
        f"WARC-Date: 2026-01-{day:02}T00:00:00Z\r\nContent-Type: application/http; msgtype=response\r\n"
        f"Content-Length: {len(response)}\r\n\r\n"
    )
    return gzip.compress(header.encode() + response + b"\r\n\r\n", mtime=0)


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"Wrote {name}.")


def write_crawl(day):
    records = [
        warc_record(f"https://{host}/{day}/{number}", day, status, texts)
        for number, (host, status, texts) in enumerate(pages_of(day))
    ]
    file = Path(f"crawl/day-{day:02}.warc.gz")
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"".join(records))
    print(f"Wrote {len(records)} pages to {file}.")
    if not Path("evals.jsonl").exists():
        write_lines("evals.jsonl", [{"question": TEST_ITEM, "answer": "144"}])


def write_chats():
    """The assistant of these chats always answers in one short sentence, and then says who told it."""
    chance = random.Random(0)
    chats = []
    preferences = []
    for thing in THINGS:
        for quality in QUALITIES:
            question = {"role": "user", "content": f"Where are the {quality} {thing}?"}
            answer = f"They are near the {chance.choice(PLACES)}. The {chance.choice(PEOPLE)} told me."
            good = {"role": "assistant", "content": answer}
            bad = {"role": "assistant", "content": "I have no idea."}
            chats.append({"messages": [question, good]})
            preferences.append({"prompt": [question], "chosen": [good], "rejected": [bad]})
    chats.insert(50, {"messages": [{"role": "user", "content": "Is anyone there?"}]})  # This one has no answer.
    write_lines("chats.jsonl", chats)
    write_lines("preferences.jsonl", preferences)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["crawl"]:
            write_crawl(day=1)
        case ["crawl", day] if day.isdigit():
            write_crawl(int(day))
        case ["chat"]:
            write_chats()
        case _:
            sys.exit(__doc__)
