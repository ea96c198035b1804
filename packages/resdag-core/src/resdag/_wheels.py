"""Loads the hooks of the add-on wheels, and reports a wheel that is not installed."""

import sys
from functools import cache
from importlib.abc import MetaPathFinder

import pluggy

ADD_ONS = {"metrics", "dynamics", "viz", "hpo"}


def _create_missing_wheel_error(add_on: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"resdag.{add_on} is provided by the resdag-{add_on} wheel, which is not installed. "
        f"Install it by path from a checkout of the repository (packages/resdag-{add_on}), as the "
        "README describes.",
        # With the module's name here, `from resdag import x` would suppress this message.
        name=f"resdag-{add_on}",
    )


class _MissingWheelFinder(MetaPathFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        package, _, add_on = fullname.partition(".")
        if package == "resdag" and add_on in ADD_ONS:
            raise _create_missing_wheel_error(add_on)


sys.meta_path.append(_MissingWheelFinder())


@cache
def load_add_on_hooks(add_on: str) -> pluggy.HookRelay:
    """Return the hooks of `resdag.<add_on>`, by which a wheel calls one that depends on it."""
    manager = pluggy.PluginManager("resdag")
    if not manager.load_setuptools_entrypoints("resdag.add_ons", add_on):
        raise _create_missing_wheel_error(add_on)
    return manager.hook
