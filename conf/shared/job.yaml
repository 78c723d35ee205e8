# @package _global_
# With -m, every rank of a job is run. The shared keys and their defaults are in lmprep_common/settings.py.
hydra:
  sweeper:
    params:
      rank: range(0,${world_size})
