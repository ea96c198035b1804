"""Gathers the evidence that a trace may stand for the Python code that produced it."""
