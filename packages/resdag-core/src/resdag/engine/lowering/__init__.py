"""Traces one torch step, and lowers it to the instructions that fused backends run."""
