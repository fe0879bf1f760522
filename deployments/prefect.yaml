# Register these from this folder, with PREFECT_API_URL set:
#
#   prefect work-pool create shardmill --type process
#   prefect deploy --all
#
# Workers import the flows from their own install of shardmill, so there is no code to pull.
name: shardmill

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

deployments:
  - name: on-demand
    description: Build any dataset. Fill in the form, or pass parameters with -p.
    entrypoint: shardmill.flows.build_dataset
    work_pool: {name: shardmill}

  - name: nightly
    description: Publish a new version when the sources have changed. Only what changed is built.
    entrypoint: shardmill.flows.build_dataset
    work_pool: {name: shardmill}
    concurrency_limit: 1
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    parameters:
      sources: [s3://raw/web/]
      output: s3://sets/web
      tokenizer: openai-community/gpt2

  - name: weekly
    description: Check every file of the latest version.
    entrypoint: shardmill.flows.verify_dataset
    work_pool: {name: shardmill}
    concurrency_limit: 1
    schedules:
      - {cron: "0 6 * * 0", timezone: UTC}
    parameters:
      output: s3://sets/web
