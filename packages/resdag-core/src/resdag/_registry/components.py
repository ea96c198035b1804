"""Loads plugins lazily and looks up their components by name."""

import difflib
import inspect
import threading
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

import pluggy

from resdag._registry import hooks
from resdag._registry.hooks import HOOK_NAMES, Factory


class PluginError(ValueError):
    """A component's name is unknown, ambiguous or already in use, or its kind or type is invalid.

    Example:
        >>> try:
        ...     resdag.plugins.lookup("activation", "tahn")
        ... except resdag.plugins.PluginError as error:
        ...     print(error)
        Unknown activation 'tahn'. Did you mean 'tanh'...
    """


def parameters_of(factory: Factory) -> dict[str, inspect.Parameter]:
    """Return the named parameters of a component, excluding `self` and `rng`.

    Args:
        factory: A class or function. If a constructor takes `**options`, the parameters of the base
            class's constructor are included.

    Returns:
        The parameters by name, without annotations. Empty if `factory` has no signature.

    Example:
        >>> resdag.plugins.parameters_of(resdag.layers.ESNCell)["spectral_radius"].default
        0.9
    """
    functions = [factory]
    if isinstance(factory, type):
        functions = [vars(base)["__init__"] for base in factory.__mro__ if "__init__" in vars(base)]
    parameters: dict[str, inspect.Parameter] = {}
    for function in functions:
        try:
            declared = list(inspect.signature(function).parameters.values())
        except ValueError:  # a C function without a signature
            break
        for parameter in declared:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                parameters.setdefault(parameter.name, parameter.replace(annotation=parameter.empty))
        if not declared or declared[-1].kind != declared[-1].VAR_KEYWORD:
            break
    return {
        name: parameter for name, parameter in parameters.items() if name not in ("self", "rng")
    }


@dataclass(frozen=True)
class Component:
    """A registered cell, topology, initializer, activation or readout.

    Attributes:
        kind: `"cell"`, `"topology"`, `"initializer"`, `"activation"` or `"readout"`.
        name: The name that selects the component.
        source: The distribution that provides it, or `"this process"` after `register`.
        factory: The class or function.

    Example:
        >>> next(c for c in resdag.plugins.installed("cell") if c.name == "delay")
        cell delay(feedback_size, input_size=None, lags=1, dtype=None) from resdag-core
    """

    kind: str
    name: str
    source: str
    factory: Factory

    @property
    def arguments(self) -> str:
        """The factory's parameters and defaults as a string, or `"..."` if none is known."""
        return ", ".join(map(str, parameters_of(self.factory).values())) or "..."

    def __repr__(self) -> str:
        return f"{self.kind} {self.name}({self.arguments}) from {self.source}"


BASE_CLASSES: dict[str, type] = {}  # by component kind; filled by the defining modules
_lock = threading.RLock()
_load_errors: dict[str, str] = {}
_lookup_cache: dict[tuple[str, str], Factory] = {}  # torch.compile warns about functools.cache
_registered_components: dict[tuple[str, str], Component] = {}


def _report_load_error(plugin: str, error: Exception) -> None:
    _load_errors[plugin] = message = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"The resdag plugin {plugin!r} failed to load and is skipped. {message}", stacklevel=2
    )


def _require_marked_hooks(manager: pluggy.PluginManager, plugin: object) -> None:
    """Raise `PluginError` for a hook that pluggy would silently ignore."""
    for name in HOOK_NAMES.values():
        if hasattr(plugin, name) and manager.parse_hookimpl_opts(plugin, name) is None:
            raise PluginError(
                f"The hook {name} must be a function decorated with @hookimpl "
                "(from resdag.plugins import hookimpl)"
            )


@cache
def get_plugin_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("resdag")
    manager.add_hookspecs(hooks)
    # pluggy's loader stops at the first failure and silently skips a duplicate name.
    for entry in entry_points(group="resdag"):
        name = f"{entry.dist.name if entry.dist else entry.value}:{entry.name}"
        try:
            _require_marked_hooks(manager, plugin := entry.load())
            manager.register(plugin, name)
            manager.check_pending()
        except Exception as error:
            if manager.has_plugin(name):
                manager.unregister(name=name)
            _report_load_error(name, error)
    return manager


def _create_component(kind: str, name: str, source: str, factory: Factory) -> Component:
    if not isinstance(name, str) or not name or ":" in name:
        raise PluginError(
            f"A {kind}'s name must be a non-empty string without a colon, got {name!r}"
        )
    base_class = BASE_CLASSES.get(kind)
    if not (
        isinstance(factory, type) and issubclass(factory, base_class)
        if base_class
        else callable(factory)
    ):
        expected = f"a subclass of {base_class.__name__}" if base_class else "callable"
        raise PluginError(f"The {kind} {name!r} must be {expected}, got {factory!r}")
    return Component(kind, name, source, factory)


@cache
def _load_components(kind: str) -> list[Component]:
    components: list[Component] = []
    for plugin in getattr(get_plugin_manager().hook, HOOK_NAMES[kind]).get_hookimpls():
        source = plugin.plugin_name.partition(":")[0]
        try:
            components += [
                _create_component(kind, name, source, f) for name, f in plugin.function().items()
            ]
        except Exception as error:
            _report_load_error(plugin.plugin_name, error)
    return components


def _validate_kind(kind: str) -> str:
    if kind not in HOOK_NAMES:
        raise PluginError(f"kind must be one of {list(HOOK_NAMES)}, got {kind!r}")
    return kind


def installed(kind: str | None = None) -> list[Component]:
    """List the components of installed plugins, followed by those added with `register`.

    Args:
        kind: `"cell"`, `"topology"`, `"initializer"`, `"activation"` or `"readout"`; None for all.

    Returns:
        A new list. A plugin that fails to load is omitted, with a warning on first use.

    Raises:
        PluginError: If `kind` is invalid.

    Example:
        >>> "ridge" in [component.name for component in resdag.plugins.installed("readout")]
        True
    """
    kinds = list(HOOK_NAMES) if kind is None else [_validate_kind(kind)]
    with _lock:
        components = [
            component for selected_kind in kinds for component in _load_components(selected_kind)
        ]
        return components + [
            component for component in _registered_components.values() if component.kind in kinds
        ]


def lookup(kind: str, name: str) -> Factory:
    """Return the class or function that is registered under a name.

    Args:
        kind: `"cell"`, `"topology"`, `"initializer"`, `"activation"` or `"readout"`.
        name: The component's name, or `"source:name"` if several sources define it.

    Raises:
        PluginError: If `kind` is invalid, or `name` is unknown or ambiguous.

    Example:
        >>> resdag.plugins.lookup("cell", "esn") is resdag.layers.ESNCell
        True
    """
    if (kind, name) in _lookup_cache:
        return _lookup_cache[kind, name]
    components = installed(kind)
    matches = [c for c in components if name in (c.name, f"{c.source}:{c.name}")]
    if len(matches) == 1:
        return _lookup_cache.setdefault((kind, name), matches[0].factory)
    if matches:
        choices = " or ".join(repr(f"{c.source}:{c.name}") for c in matches)
        raise PluginError(f"Several plugins define the {kind} {name!r}. Use {choices}.")
    names = sorted({component.name for component in components})
    suggestions = " or ".join(map(repr, difflib.get_close_matches(name, names)))
    raise PluginError(
        f"Unknown {kind} {name!r}. {f'Did you mean {suggestions}? ' if suggestions else ''}"
        f"Installed: {', '.join(names)}."
        + "".join(
            f" The plugin {p!r} failed to load ({message})." for p, message in _load_errors.items()
        )
    )


def register(kind: str, name: str, factory: Factory, *, replace: bool = False) -> None:
    """Register a component for the current process.

    Args:
        kind: `"cell"`, `"topology"`, `"initializer"`, `"activation"` or `"readout"`.
        name: A non-empty name without a colon.
        factory: A subclass of `ReservoirCell` or `ReadoutLayer`, or a callable for other kinds.
        replace: If True, replace a component that `register` added under `name`, as when a notebook
            cell runs again. An installed plugin's component cannot be replaced.

    Raises:
        PluginError: If an argument is invalid, or `name` is already in use.

    Example:
        >>> resdag.plugins.register("activation", "cosine", torch.cos)
        >>> resdag.ESNLayer(20, 3, activation="cosine").activation
        'cosine'
        >>> resdag.plugins.unregister("activation", "cosine")
    """
    with _lock:
        for existing in installed(kind):
            if existing.name == name and not (replace and (kind, name) in _registered_components):
                hint = (
                    "pass replace=True"
                    if (kind, name) in _registered_components
                    else "choose another name"
                )
                raise PluginError(
                    f"The {kind} {name!r} is already defined by {existing.source}; {hint}"
                )
        _registered_components[kind, name] = _create_component(kind, name, "this process", factory)
        _lookup_cache.clear()


def unregister(kind: str, name: str) -> None:
    """Remove a component that `register` added.

    Args:
        kind: The kind that was passed to `register`.
        name: The name that was passed to `register`.

    Raises:
        PluginError: If `register` added no such component.

    Example:
        >>> resdag.plugins.register("activation", "cosine", torch.cos)
        >>> resdag.plugins.unregister("activation", "cosine")
    """
    with _lock:
        if _registered_components.pop((kind, name), None) is None:
            raise PluginError(f"No {kind} {name!r} was registered in this process")
        _lookup_cache.clear()
