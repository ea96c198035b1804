"""Runs any step on a GPU, by replaying blocks of torch operations as CUDA graphs."""
