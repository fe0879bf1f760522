# The recipe of DCLM-Baseline. It needs the extras curate, html and fasttext.
#
#     shardmill build --config deployments/jobs/dclm.yaml CRAWL --block-urls LISTS --output URL
#
# Where it differs from the published recipe:
# - The lists are yours to bring. DCLM's follow RefinedWeb's, and it also drops URLs for the words in them.
# - resiliparse leaves out alt texts and the bullets of lists here.
# - CLD2 finds the language, where DCLM takes fastText's English at 0.65 or more.
# - The rules are Gopher's, as datatrove has them. They ask for two different stop words, where DCLM takes any two.
# - DCLM also takes out URLs, and lines such as counters of likes, and drops a page that loses over 5% of its words to
#   that. None of this is done here.
# - Whole documents are deduplicated by MinHash, over the whole job. DCLM's Bloom filter also cuts out repeated
#   paragraphs, and works on one part of the crawl at a time.
# - The cut is DCLM's, which kept a tenth of its pool. Of other pages it keeps another share: see the score's
#   percentiles.
name: dclm

sources: [s3://raw/CC-MAIN-2024-22/]
output: s3://sets/dclm
read:
  keep: [text, id, url, date]
curate:
  extract: resiliparse
  block_urls: [s3://raw/ut1/adult/]
  language: [en]
  filter: [gopher]
  dedup: near
  score: [quality=mlfoundations/fasttext-oh-eli5:hq]
  where: [quality >= 0.018112]
encode:
  no_tokenize: true
run:
  worker_memory: 4GiB  # The model takes 2.4 GB in each worker.
