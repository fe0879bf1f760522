# A workflow: from a crawl to Megatron's files, each night. Each build keeps a dataset that you can look into.
#
#   shardmill run deployments/jobs/workflow.yaml --dry-run
#   shardmill serve deployments/jobs/workflow.yaml
cron: "0 3 * * *"

builds:
  text:
    sources: s3://crawl/
    output: s3://sets/text
    encode: {no_tokenize: true}
  clean:
    sources: s3://sets/text
    output: s3://sets/clean
    curate: {dedup: near}
    encode: {no_tokenize: true}
  tokens:
    sources: s3://sets/clean
    output: s3://sets/web
    tokenizer: HuggingFaceTB/SmolLM2-135M

exports:
  megatron:
    dataset: s3://sets/web
    output: /data/web
    to: megatron
