# A build whose workers are Slurm jobs. Run it on a host that has sbatch, and that the compute nodes can reach:
#
#   shardmill build --config deployments/jobs/slurm.yaml
#
# It needs the extra jobqueue, and the nodes must see this Python environment and your home folder at the same paths.
sources: [s3://raw/web/]
output: s3://sets/web
tokenizer: openai-community/gpt2

run:
  workers: 256          # 16 jobs with 16 workers each
  worker_memory: 1GiB   # so each job asks for 16 GiB
  cluster:
    class: dask_jobqueue.SLURMCluster
    cores: 16
    walltime: "01:00:00"  # A job that reaches this is replaced.
    # queue: cpu
    # account: my-project
    # interface: ib0
    # log_directory: /scratch/me/shardmill-logs
