# FineWeb's recipe, for one dump of Common Crawl. It needs the extras curate and trafilatura.
#
#     shardmill build --config deployments/jobs/fineweb.yaml CRAWL --block-urls LISTS --output URL
#
# Where it differs from the published recipe:
# - URLs are looked up after extraction, and not before. That changes only the funnel.
# - The lists are yours to bring. FineWeb's came from UT1, and it also drops URLs for the words in them.
# - FineWeb's trafilatura has a time limit and remembers repeated passages. Here a page's text depends on the page alone.
# - CLD2 finds the language, where FineWeb takes fastText's English at 0.65 or more. For that, use the lines below.
# - Gopher's rules of quality come before those of repetition. That changes the reasons, and not what is kept.
# - Lines may end in CRLF.
# - Near-duplicates are confirmed, so pages that only share a template stay. FineWeb takes one shared band for proof.
# - IPv6 addresses are masked too, and each kind of address has one replacement, where FineWeb rotates through several.
name: fineweb

sources: [s3://raw/CC-MAIN-2024-22/]
output: s3://sets/fineweb
read:
  keep: [text, id, url, date]
curate:
  extract: trafilatura
  block_urls: [s3://raw/ut1/adult/]
  language: [en]
  filter: [gopher, c4, fineweb]
  thresholds:
    no_terminal_punct: off
  dedup: near
  mask_pii: true
  # For FineWeb's own test of the language, which here runs after deduplication:
  # score: [english=lid.176.bin:en]
  # where: [english >= 0.65]
  # For FineWeb-Edu, which keeps the scores that round to 3 or more:
  # score: [edu=HuggingFaceFW/fineweb-edu-classifier]
  # where: [edu >= 2.5]
encode:
  no_tokenize: true
run:
  worker_memory: 2GiB
