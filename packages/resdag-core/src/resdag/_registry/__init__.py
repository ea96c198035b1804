"""Component names and plugin hooks. Base classes are passed in, so this imports no layer."""
