# @package _global_
# Submit every rank of every point of the sweep as one job array. A site's values go in conf/local/site.yaml.
defaults:
  - override /hydra/launcher: submitit_slurm

cluster:
  name: slurm

hydra:
  mode: MULTIRUN  # or forgetting -m would run the job on the login node
  launcher:
    submitit_folder: ${hydra.sweep.dir}/slurm/%j
    stderr_to_stdout: true
    partition: ${cluster.partition}
    account: ${cluster.account}
    qos: ${cluster.qos}
    cpus_per_task: ${cluster.cpus}
    mem_gb: ${cluster.mem_gb}
    timeout_min: ${cluster.time_min}
    array_parallelism: ${cluster.array_parallelism}
    max_num_timeout: ${cluster.max_requeues}
    signal_delay_s: 30  # a task needs only a moment to stop
    additional_parameters:
      requeue: true
    setup:
      - export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # Slurm 22.05's srun does not inherit it
