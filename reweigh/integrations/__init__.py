"""The only importers of stable-baselines3, PyTorch, wandb and Dask, a module each."""
