# shardmill build --config deployments/jobs/sample.yaml
# Relative paths start at this file's folder.
sources: [../../examples/sample.jsonl]
output: ../../demo-output
tokenizer: openai-community/gpt2
