# @package _global_
hydra:  # a look at an output leaves no log folder behind
  run:
    dir: .
  output_subdir: null
  job_logging:
    handlers:
      file: {delay: true}
    root:
      handlers: [console]
