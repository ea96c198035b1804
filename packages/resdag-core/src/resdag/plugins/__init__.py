"""The component registry. Built-in and third-party components use the same plugin hooks."""

from resdag._registry.components import (
    Component,
    PluginError,
    installed,
    lookup,
    parameters_of,
    register,
    unregister,
)
from resdag._registry.hooks import hookimpl

__all__ = [
    "Component",
    "PluginError",
    "hookimpl",
    "installed",
    "lookup",
    "parameters_of",
    "register",
    "unregister",
]
