"""The model file: plain data that describes a model, and runs no code when it is loaded."""
