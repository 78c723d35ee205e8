# @package _global_
# Hydra's own folders, and plain messages on standard error.
hydra:
  run:
    dir: ${logs:}/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: ${logs:}/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
  job:
    chdir: false
  job_logging:
    formatters:
      plain: {format: "%(message)s"}
    handlers:
      console: {formatter: plain, stream: "ext://sys.stderr"}
      file: {encoding: utf-8, errors: backslashreplace}
    root: {level: WARNING}
    loggers:
      lmprep_common: {level: INFO}
      __main__: {level: INFO}
  hydra_logging:
    handlers:
      console: {stream: "ext://sys.stderr"}
    root: {level: WARNING}
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
