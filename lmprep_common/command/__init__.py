"""The command line. Hydra and OmegaConf are used here and nowhere else."""
