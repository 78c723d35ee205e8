# @package _global_
# Hydra's own folders, and plain messages on standard error. This replaces Hydra's configs for logging.
hydra:
  run:
    dir: ${logs:}/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: ${logs:}/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
  job_logging:
    version: 1
    disable_existing_loggers: false
    formatters:
      timed: {format: "[%(asctime)s] %(message)s"}
    handlers:
      console: {class: logging.StreamHandler}
      file:
        class: logging.FileHandler
        formatter: timed
        filename: ${hydra.runtime.output_dir}/${hydra.job.name}.log
        encoding: utf-8
        errors: backslashreplace
    root: {level: WARNING, handlers: [console, file]}
    loggers:
      lmprep_common: {level: INFO}
      __main__: {level: INFO}
  hydra_logging:  # of a sweep's launcher
    version: 1
    disable_existing_loggers: false
    handlers:
      console: {class: logging.StreamHandler}
    root: {level: WARNING, handlers: [console]}
