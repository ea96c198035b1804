"""Runs a lowered step on a GPU, in one Triton kernel that holds the time loop."""
