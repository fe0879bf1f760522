# shardmill serve deployments/jobs/web.yaml, or shardmill deploy deployments/jobs/web.yaml --pool NAME
name: web
cron: "0 2 * * *"
timezone: UTC

sources: [s3://raw/web/]
output: s3://sets/web
tokenizer: openai-community/gpt2
read:
  keep: [url]
  validation_fraction: 0.001
run:
  worker_memory: 2GiB
