"""Writes one step of a model as C or ONNX, to run it without Python."""

from resdag.export.files import export_c, export_onnx

__all__ = ["export_c", "export_onnx"]
