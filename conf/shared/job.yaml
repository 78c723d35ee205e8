# @package _global_
# The keys of every script that reads a corpus.
input: ???  # A file, folder, glob or [list,of,them]; always taken in sorted order.
output_dir: ???  # By default a folder under outputs/, named after the script and the settings that change the data.
data_root: ${oc.env:LMPREP_DATA,data}  # The folder under which dataset presets look for their corpus.
download_from: null  # Where to get a preset's corpus; shown when it is missing.
overwrite: false  # Replace an output made from other settings, inputs or code. Matching work is always kept.
dry_run: false  # Sample the input and print the tokens, disk and time to expect; write no data.
on_bad_record: fail  # fail, or skip: count it and list its file, line and reason.
max_record_bytes: 268435456  # A larger record is a bad record.
batch_bytes: 2097152  # The unit of work and of resuming. Lower it for a slow filter, raise it past a few terabytes.
workers: null  # Worker processes; null for the CPUs this job may use, 0 to run in this process for a debugger.
world_size: 1  # How many ranks share the work. -m runs them all.
rank: null  # Do only this rank's share, counting from 0; null does everything.
cluster:
  name: local  # Set by cluster=local or cluster=slurm.
  partition: null  # Slurm partition; null for the site's default.
  account: null  # Slurm account.
  qos: null  # Slurm quality of service.
  cpus: 4  # CPUs, and so workers, for each task.
  mem_gb: 8  # Memory for each task; allow about 1 GB a CPU, and 2 more.
  time_min: 240  # Time limit for each task. One that runs out is requeued and resumes.
  array_parallelism: 256  # The most tasks that run at once.
  max_requeues: 20  # How often a task may run out of time. Preemptions do not count.

hydra:
  sweeper:
    params:
      rank: range(0,${world_size})
