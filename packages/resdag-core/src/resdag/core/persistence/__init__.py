"""Saving and loading models, on top of the file format in `resdag.storage`."""
