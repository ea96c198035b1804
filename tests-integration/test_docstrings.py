"""Every public name has a docstring that lists its arguments, and every example runs."""

import doctest
import inspect
import pkgutil
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import resdag

PUBLIC_MODULES = """assimilation control core datasets dynamics engine export hpo hpo.losses layers
    layers.cells layers.readouts metrics models plugins plugins.conformance sklearn training viz
    weights""".split()
MODULES = [module.name for module in pkgutil.walk_packages(resdag.__path__, "resdag.")]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("resdag.")


def collect_public_objects():
    """Return the exported classes and functions, and the public members that resdag defines."""
    modules = [resdag, *(import_module(f"resdag.{name}") for name in PUBLIC_MODULES)]
    exported = [getattr(module, name) for module in modules for name in module.__all__]
    objects = [x for x in exported if is_ours(x) and (inspect.isclass(x) or inspect.isfunction(x))]
    for cls in [x for x in objects if inspect.isclass(x)]:
        for base in filter(is_ours, cls.__mro__):
            for name, member in vars(base).items():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if inspect.isfunction(function) and is_ours(function) and name[0] != "_":
                    objects.append(function)
    return {f"{x.__module__}.{x.__qualname__}": x for x in objects if "<" not in x.__qualname__}


def get_docstring(value):
    """A method inherits its docstring, but only from another class of resdag."""
    if value.__doc__ or inspect.isclass(value):
        return inspect.cleandoc(value.__doc__ or "")
    owner = pkgutil.resolve_name(f"{value.__module__}:{value.__qualname__.rpartition('.')[0]}")
    members = (
        vars(base).get(value.__name__) for base in filter(is_ours, getattr(owner, "__mro__", ()))
    )
    return next((inspect.cleandoc(x.__doc__) for x in members if x and x.__doc__), "")


PUBLIC_OBJECTS = collect_public_objects()


@pytest.mark.parametrize("module_name", sorted({x.__module__ for x in PUBLIC_OBJECTS.values()}))
def test_public_names_document_their_arguments(module_name):
    problems = []
    for name, value in PUBLIC_OBJECTS.items():
        if value.__module__ != module_name:
            continue
        docstring = get_docstring(value)
        constructor = value.__init__ if inspect.isclass(value) else value
        has_signature = is_ours(constructor) or hasattr(value, "_fields")
        arguments = set(inspect.signature(value).parameters if has_signature else ()) - {
            "self",
            "cls",
        }
        sections = "".join(
            re.findall(r"^(?:Args|Attributes):\n((?:(?: .*)?\n?)*)", docstring, re.M)
        )
        missing = arguments.difference(re.findall(r"^    \**(\w+):", sections, re.M))
        if missing or not docstring:
            problems.append(f"{name}: {sorted(missing) if docstring else 'no docstring'}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    "module_name",
    [name for name in MODULES if ">>>" in Path(find_spec(name).origin).read_text("utf-8")],
)
def test_examples_run(module_name, tmp_path, monkeypatch):
    """Examples may assume `resdag`, `torch` and `np`, and no other name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    torch.manual_seed(0)
    names = {"resdag": resdag, "torch": torch, "np": np}
    result = doctest.testmod(import_module(module_name), globs=names, optionflags=doctest.ELLIPSIS)
    assert result.attempted
    assert not result.failed
