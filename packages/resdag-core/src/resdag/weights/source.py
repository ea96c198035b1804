"""Converts names, callables and arrays into the weights of a cell."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from resdag._checks import validate_integer, validate_positive
from resdag._memory import require_memory
from resdag._registry.components import lookup
from resdag.weights.seeding import call_with_seed, get_parameters, seed_global_generators
from resdag.weights.sparse import share_sparse_edits

if TYPE_CHECKING:
    from networkx import Graph
    from scipy.sparse import sparray

# A registered name, a callable, a `(name or callable, options)` pair, explicit weights, or None
# for the default.
type Spec = str | Callable[..., object] | Sequence[object] | ArrayLike | sparray | Graph | None
type Matrix = NDArray[np.float64] | sparray

# A sparse matrix up to this size is stored as a dense tensor, which more torch operations support.
MAX_DENSE_SIZE = 4096


def resolve(kind: str, spec: Spec) -> tuple[Any, Mapping[str, Any]]:
    """Return the callable or array that `spec` denotes, and its options.

    Args:
        kind: The registry in which to look up a name: `"cell"`, `"topology"`, `"initializer"`,
            `"activation"` or `"readout"`.
        spec: A name, a callable, an array, or a pair of one of these and a mapping of options.

    Returns:
        `(target, options)`. A name is replaced by its registered callable. `options` is empty
        unless `spec` is a pair.

    Raises:
        PluginError: If the name is unknown or ambiguous.

    Example:
        >>> function, options = resdag.weights.resolve("topology", ("erdos_renyi", {"p": 0.1}))
        >>> function.__name__, options
        ('erdos_renyi', {'p': 0.1})
    """
    target: object = spec
    options: Mapping[str, object] = {}
    if isinstance(spec, tuple | list) and len(spec) == 2 and isinstance(spec[1], Mapping):
        target, options = spec[0], spec[1]
    return lookup(kind, target) if isinstance(target, str) else target, options


class WeightSource:
    """Generates the random weights of one cell in float64 from one seed, and casts them to `dtype`.

    Args:
        seed: A non-negative integer. If None, it is drawn from torch's global generator.
        dtype: The dtype of the parameters. Defaults to torch's default dtype.
        stream: The index of an independent random stream of `seed`. With its own stream, a
            subclass can add weights that are independent of those of its base class.

    Attributes:
        rng: The NumPy generator from which all weights are drawn.

    Example:
        >>> first, second = (resdag.weights.WeightSource(seed=0) for _ in range(2))
        >>> torch.equal(first.recurrent(20), second.recurrent(20))
        True
    """

    def __init__(
        self, seed: int | None = None, dtype: torch.dtype | None = None, stream: int = 0
    ) -> None:
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self.rng = np.random.default_rng(validate_integer("seed", seed, 0))
        if stream:
            self.rng = self.rng.spawn(stream)[-1]
        self.dtype = dtype or torch.get_default_dtype()

    def parameter(self, values: "ArrayLike | sparray") -> nn.Parameter:
        """Copy `values` into a frozen parameter of this source's dtype.

        Args:
            values: An array or a SciPy sparse matrix.

        Returns:
            A parameter with `requires_grad=False`. It is a sparse COO tensor if `values` is sparse
            and has more than 4,096 rows or columns, and dense otherwise.

        Example:
            >>> resdag.weights.WeightSource(0).parameter(np.eye(2)).requires_grad
            False
        """
        if _is_sparse(values):
            coo = values.tocoo()
            indices = torch.tensor(np.stack([coo.row, coo.col]), dtype=torch.int64)
            weights = torch.tensor(coo.data, dtype=self.dtype)
            tensor = torch.sparse_coo_tensor(indices, weights, coo.shape, check_invariants=False)
            tensor = tensor.to_dense() if max(coo.shape) <= MAX_DENSE_SIZE else tensor.coalesce()
        else:
            tensor = torch.tensor(values, dtype=self.dtype)
        return share_sparse_edits(nn.Parameter(tensor, requires_grad=False))

    def uniform(self, size: int, low: float, high: float) -> nn.Parameter:
        """Draw a vector from a uniform distribution.

        Args:
            size: Number of entries.
            low: Lower bound.
            high: Upper bound.

        Returns:
            A frozen parameter of shape `(size,)`.

        Example:
            >>> resdag.weights.WeightSource(0).uniform(5, -1.0, 1.0).shape
            torch.Size([5])
        """
        return self.parameter(self.rng.uniform(low, high, size))

    def input(
        self, rows: int, columns: int, spec: Spec = None, scale: ArrayLike = 1.0
    ) -> nn.Parameter:
        """Generate an input weight matrix.

        Args:
            rows: Number of units.
            columns: Number of input channels.
            spec: The initializer: a name, a `(name, options)` pair, a callable or an array.
                Defaults to `"fan_in"`.
            scale: A factor for the whole matrix, or one factor per column.

        Returns:
            A frozen, dense parameter of shape `(rows, columns)`.

        Raises:
            ValueError: If `scale` or the initializer's matrix has the wrong shape or is not
                finite, or if the matrix is complex.
            MemoryError: If the matrix does not fit in the available memory.

        Example:
            >>> resdag.weights.WeightSource(0).input(2, 2, "signs", [1, 5]).abs().tolist()
            [[1.0, 5.0], [1.0, 5.0]]
        """
        scale = np.asarray(scale, np.float64)
        if scale.shape not in ((), (columns,)) or not np.isfinite(scale).all():
            raise ValueError(
                f"An input scale must be a finite scalar or {columns} finite numbers, got {scale}"
            )
        require_memory(f"A {rows} x {columns} matrix", 24 * rows * columns)
        spec = "resdag-core:fan_in" if spec is None else spec
        matrix = self._generate_matrix("initializer", spec, rows, columns)
        return self.parameter((matrix.toarray() if _is_sparse(matrix) else matrix) * scale)

    def recurrent(self, size: int, spec: Spec = None, radius: float | None = None) -> nn.Parameter:
        """Generate a recurrent weight matrix, whose entry `[i, j]` connects unit `j` to unit `i`.

        Args:
            size: Number of units.
            spec: The topology: a name, a `(name, options)` pair, a callable, an array, a SciPy
                sparse matrix or a networkx graph. Defaults to `"diagonals"`.
            radius: The spectral radius to scale the matrix to, within 0.1%. If None, the matrix
                is not scaled.

        Returns:
            A frozen parameter of shape `(size, size)`, with the layout that `parameter` selects.

        Raises:
            ValueError: If `radius` is negative or not finite; if the matrix has the wrong shape or
                is not real and finite; or if `radius` is positive and the matrix's own spectral
                radius is 0 or too ill-conditioned to compute.

        Example:
            >>> weights = resdag.weights.WeightSource(0).recurrent(20, "cycle", radius=0.9)
            >>> round(torch.linalg.eigvals(weights).abs().max().item(), 3)
            0.9
        """
        from resdag.weights.spectrum import compute_spectral_radius  # SciPy is slow to import

        if radius is not None:
            validate_positive("spectral_radius", radius, allow_zero=True)
        spec = "resdag-core:diagonals" if spec is None else spec
        matrix = self._generate_matrix("topology", spec, size)
        if radius:
            if not (unscaled_radius := compute_spectral_radius(matrix)):
                raise ValueError(
                    f"The topology has no cycle, so its spectral radius is 0 and cannot be scaled "
                    f"to {radius}. Add connections, or pass spectral_radius=None to skip scaling."
                )
            matrix = matrix * (radius / unscaled_radius)
        return self.parameter(matrix * 0.0 if radius == 0 else matrix)

    def _generate_matrix(self, kind: str, spec: Spec, *sizes: int) -> Matrix:
        target, options = resolve(kind, spec)
        shape = (sizes[0], sizes[-1])
        value = self._call_factory(target, sizes, options) if callable(target) else target
        matrix = _convert_to_matrix(value)
        if matrix.shape != shape:
            raise ValueError(f"The {kind} must give a matrix of shape {shape}, got {matrix.shape}")
        if not np.isfinite(matrix.data if _is_sparse(matrix) else matrix).all():
            raise ValueError(f"The {kind} must give finite weights, got NaN or infinity")
        return matrix

    def _call_factory(
        self, factory: Callable[..., object], sizes: tuple[int, ...], options: Mapping[str, object]
    ) -> object:
        parameters = list(get_parameters(factory))
        if "rng" in parameters:
            return factory(*sizes, rng=self.rng, **options)
        if parameters[:1] != ["tensor"]:
            return call_with_seed(factory, self.draw_seed(), *sizes, **options)
        # The functions of torch.nn.init fill a tensor in place.
        tensor = torch.empty(sizes[0], sizes[-1], dtype=torch.float64, device="cpu")
        call_with_seed(factory, self.draw_seed(), tensor, **options)
        return tensor

    def draw_seed(self) -> int:
        """Draw a seed for another generator.

        Returns:
            An integer in `[0, 2**32)`.

        Example:
            >>> generator = torch.Generator().manual_seed(resdag.weights.WeightSource(0).draw_seed())
            >>> torch.rand(3, generator=generator).shape
            torch.Size([3])
        """
        return int(self.rng.integers(2**32))

    def seed_global_generators(self) -> AbstractContextManager[None]:
        """Seed the global generators of torch (CPU), NumPy and Python from this source.

        Other threads draw from the same generators, so use this only for code that accepts neither
        a generator nor a seed.

        Returns:
            A context manager that restores the generators' previous states on exit.

        Example:
            >>> def draw_sample():
            ...     with resdag.weights.WeightSource(0).seed_global_generators():
            ...         return torch.rand(3)
            >>> torch.equal(draw_sample(), draw_sample())
            True
        """
        return seed_global_generators(self.draw_seed())


def _is_sparse(value: object) -> "TypeGuard[sparray]":
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def _convert_to_matrix(value: Any) -> Matrix:
    """Return a float64 array or CSR array. A graph's edge from `j` to `i` becomes entry `[i, j]`."""
    from scipy import sparse

    if (networkx := sys.modules.get("networkx")) and isinstance(value, networkx.Graph):
        value = networkx.to_scipy_sparse_array(value).T
    elif isinstance(value, Tensor) and value.layout != torch.strided:
        coo = value.detach().cpu().to_sparse_coo().coalesce().clone()
        value = sparse.coo_array((coo.values().numpy(), coo.indices().numpy()), coo.shape)
    elif isinstance(value, Tensor):
        value = value.detach().cpu().clone().numpy()
    if np.iscomplexobj(value):
        raise ValueError("Weights must be real, got complex numbers")
    is_sparse = sparse.issparse(value)
    return sparse.csr_array(value, dtype=np.float64) if is_sparse else np.asarray(value, np.float64)
