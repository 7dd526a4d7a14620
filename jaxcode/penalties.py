"""Penalties on codes: the second term of `½‖x − zD‖² + penalty(z)`.

To add one, subclass `Penalty` and write `value` and `prox` for one code of shape `(k,)`.
"""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxcode import projections
from jaxcode.core import arguments
from jaxcode.core.linalg import divide, epsilon, row_norm
from jaxcode.core.saving import Saveable
from jaxcode.core.trees import all_finite

__all__ = [
    "L1",
    "ElasticNet",
    "GroupL1",
    "Log",
    "NonNegative",
    "OneHot",
    "Penalty",
    "Simplex",
    "SmoothPenalty",
    "SumToOne",
    "TopK",
    "Welsch",
]

Code = Float[Array, " k"]
Scalar = Float[Array, ""]


class Penalty(Saveable):
    """A cost on one code. A constraint costs zero where it holds and infinity elsewhere."""

    separable: ClassVar[bool] = False
    """Whether `prox` also takes one step an entry, which speeds up atoms of unequal length."""
    sums_to_one: ClassVar[bool] = False
    """Whether codes sum to one, so that data and atoms may be shifted together."""

    @abc.abstractmethod
    def value(self, z: Code) -> Scalar:
        """The cost of the code `z`."""

    @abc.abstractmethod
    def prox(self, z: Code, step: Array) -> Code:
        """The `u` that minimises `½‖u − z‖² + step·value(u)`."""

    @property
    def signless(self) -> bool:
        """Whether flipping the sign of any entry leaves the value unchanged."""
        return False

    @property
    def swappable(self) -> int | None:
        """The size of the runs of entries that may change places, or None if none may."""
        return None

    def check_size(self, n_atoms: int) -> None:
        """Refuse a code size that the penalty cannot take."""

    def is_valid(self) -> Bool[Array, ""]:
        """Whether the settings are possible, which a trace hides from the constructor."""
        return all_finite(self)


class SmoothPenalty(Penalty):
    """A differentiable penalty. It needs only `value`: solvers follow its gradient."""

    separable: ClassVar[bool] = True

    def prox(self, z: Code, step: Array) -> Code:
        """Nothing is left for the proximal step to do."""
        return z


class _BuiltIn(Penalty):
    """Treats all atoms alike, and has no negative setting."""

    @property
    def signless(self) -> bool:
        return not self.sums_to_one

    @property
    def swappable(self) -> int | None:
        return 1

    def is_valid(self) -> Bool[Array, ""]:
        settings = jnp.array([0, *jax.tree.leaves(self)])
        return super().is_valid() & (settings.min() >= 0)


class CertifiedPenalty(_BuiltIn):
    """A convex penalty that can bound how far a code's objective is from the optimum."""

    @abc.abstractmethod
    def gap(self, z: Code, pull: Code, error: Scalar, reach: Code) -> Scalar:
        """The duality gap at `z`, given `pull = rDᵀ` and `error = ½‖r‖²` of its residual `r`.

        Where the penalty does not bound the code, the gap is to the best of the codes `u` with
        `Σ |u − z| / reach ≤ 1`.
        """


def _norm_gap(slack: Scalar, z: Code, pull: Code, error: Scalar, shrink: Scalar) -> Scalar:
    """The gap at the dual point `shrink·r`; `slack` is the penalty plus its conjugate there."""
    return (1 - shrink) ** 2 * error + slack - shrink * jnp.sum(z * pull)


def _weighted_norm_gap(
    penalty: "L1 | GroupL1", sizes: Code, z: Code, pull: Code, error: Scalar, reach: Code
) -> Scalar:
    """The gap for `weight·norm(z)`, where the dual norm of `pull` is the largest of `sizes`."""
    shrink = divide(penalty.weight, jnp.maximum(sizes.max(), penalty.weight))
    bounded = _norm_gap(penalty.value(z), z, pull, error, shrink)
    return jnp.where(penalty.weight > 0, bounded, _cone_gap(sizes, z, pull, reach))


def _cone_gap(sizes: Code, z: Code, pull: Code, reach: Code) -> Scalar:
    return jnp.max(reach * jnp.maximum(sizes, 0)) + jnp.abs(jnp.sum(z * pull))


def _weight(value: ArrayLike) -> Scalar:
    return arguments.setting(value, "weight")


def _scale(value: ArrayLike) -> Scalar:
    return arguments.setting(value, "scale", positive=True)


def _indicator(holds: Array, z: Code) -> Scalar:
    return jnp.where(holds, 0, jnp.inf).astype(z.dtype)


def _sums_to_one(z: Code) -> Bool[Array, ""]:
    return jnp.abs(z.sum() - 1) <= epsilon(z) ** 0.5 * jnp.abs(z).sum()


class L1(CertifiedPenalty):
    """`weight·Σ|z|`: the lasso. With `nonnegative`, also `z ≥ 0`."""

    weight: Scalar
    nonnegative: bool = eqx.field(static=True)
    separable: ClassVar[bool] = True

    def __init__(self, weight: ArrayLike, nonnegative: bool = False):
        self.weight = _weight(weight)
        self.nonnegative = bool(nonnegative)

    def value(self, z: Code) -> Scalar:
        cost = self.weight * jnp.abs(z).sum()
        return cost + _indicator(z.min() >= 0, z) if self.nonnegative else cost

    def prox(self, z: Code, step: Array) -> Code:
        if self.nonnegative:
            return projections.nonnegative(z - step * self.weight)
        return z - jnp.clip(z, -step * self.weight, step * self.weight)

    def gap(self, z: Code, pull: Code, error: Scalar, reach: Code) -> Scalar:
        sizes = pull if self.nonnegative else jnp.abs(pull)
        return _weighted_norm_gap(self, sizes, z, pull, error, reach)

    @property
    def signless(self) -> bool:
        return not self.nonnegative


class ElasticNet(CertifiedPenalty):
    """`l1·Σ|z| + ½·l2·Σz²`. With `nonnegative`, also `z ≥ 0`."""

    l1: Scalar
    l2: Scalar
    nonnegative: bool = eqx.field(static=True)
    separable: ClassVar[bool] = True

    def __init__(self, l1: ArrayLike, l2: ArrayLike, nonnegative: bool = False):
        self.l1 = arguments.setting(l1, "l1")
        self.l2 = arguments.setting(l2, "l2")
        self.nonnegative = bool(nonnegative)

    def value(self, z: Code) -> Scalar:
        return self._lasso.value(z) + self.l2 * jnp.sum(z**2) / 2

    def prox(self, z: Code, step: Array) -> Code:
        return self._lasso.prox(z, step) / (1 + step * self.l2)

    def gap(self, z: Code, pull: Code, error: Scalar, reach: Code) -> Scalar:
        excess = self._lasso.prox(pull, jnp.ones_like(error))
        conjugate = divide(jnp.sum(excess**2), 2 * self.l2, jnp.inf)
        direct = self.value(z) + conjugate - jnp.sum(z * pull)
        # As l2 vanishes, the lasso's gap on data padded with a ridge is the tighter one.
        ridge = self.l2 * jnp.sum(z**2) / 2
        return jnp.minimum(direct, self._lasso.gap(z, pull - self.l2 * z, error + ridge, reach))

    @property
    def signless(self) -> bool:
        return not self.nonnegative

    @property
    def _lasso(self) -> L1:
        return eqx.tree_at(lambda lasso: lasso.weight, L1(0, self.nonnegative), self.l1)


class GroupL1(CertifiedPenalty):
    """`weight·Σ‖z_group‖`, over consecutive groups of `size` entries."""

    weight: Scalar
    size: int = eqx.field(static=True)

    def __init__(self, weight: ArrayLike, size: int):
        self.weight = _weight(weight)
        self.size = arguments.count(size, "size")

    def _lengths(self, z: Code) -> Code:
        """The length of each entry's group."""
        return jnp.repeat(row_norm(z.reshape(-1, self.size))[:, 0], self.size)

    def value(self, z: Code) -> Scalar:
        return self.weight * row_norm(z.reshape(-1, self.size)).sum()

    def prox(self, z: Code, step: Array) -> Code:
        return z * projections.nonnegative(1 - divide(step * self.weight, self._lengths(z), 1))

    def gap(self, z: Code, pull: Code, error: Scalar, reach: Code) -> Scalar:
        return _weighted_norm_gap(self, self._lengths(pull), z, pull, error, reach)

    @property
    def swappable(self) -> int | None:
        return self.size

    def check_size(self, n_atoms: int) -> None:
        if n_atoms % self.size:
            raise ValueError(f"size={self.size} must divide the number of atoms, {n_atoms}.")


class _Saturating(_BuiltIn, SmoothPenalty):
    weight: Scalar = eqx.field(converter=_weight)
    scale: Scalar = eqx.field(converter=_scale)


class Log(_Saturating):
    """`weight·Σ log(1 + (z/scale)²)`: Olshausen and Field's choice. Codes are small, not zero."""

    def value(self, z: Code) -> Scalar:
        return self.weight * jnp.log1p((z / self.scale) ** 2).sum()


class Welsch(_Saturating):
    """`weight·Σ (1 − exp(−(z/scale)²))`. Codes are small, not zero."""

    def value(self, z: Code) -> Scalar:
        return -self.weight * jnp.expm1(-((z / self.scale) ** 2)).sum()


class TopK(_BuiltIn):
    """At most `n` nonzero entries, chosen by orthogonal matching pursuit."""

    n: int = eqx.field(static=True)

    def __init__(self, n: int):
        self.n = arguments.count(n, "n")

    def value(self, z: Code) -> Scalar:
        return _indicator(jnp.count_nonzero(z) <= self.n, z)

    def prox(self, z: Code, step: Array) -> Code:
        kept = jax.lax.top_k(jnp.abs(z), self.n)[1]
        return jnp.zeros_like(z).at[kept].set(z[kept])

    def check_size(self, n_atoms: int) -> None:
        if self.n > n_atoms:
            raise ValueError(f"TopK's n={self.n} must be at most the number of atoms, {n_atoms}.")


class NonNegative(CertifiedPenalty):
    """`z ≥ 0`: conic coding, or nonnegative least squares."""

    separable: ClassVar[bool] = True

    def value(self, z: Code) -> Scalar:
        return _indicator(z.min() >= 0, z)

    def prox(self, z: Code, step: Array) -> Code:
        return projections.nonnegative(z)

    def gap(self, z: Code, pull: Code, error: Scalar, reach: Code) -> Scalar:
        return _cone_gap(pull, z, pull, reach)

    @property
    def signless(self) -> bool:
        return False


class Simplex(CertifiedPenalty):
    """`z ≥ 0` and `Σz = 1`: convex coding."""

    sums_to_one: ClassVar[bool] = True

    def value(self, z: Code) -> Scalar:
        return _indicator((z.min() >= 0) & _sums_to_one(z), z)

    def prox(self, z: Code, step: Array) -> Code:
        return projections.simplex(z)

    def gap(self, z: Code, pull: Code, error: Scalar, reach: Code) -> Scalar:
        return jnp.sum(z * (pull.max() - pull))


class SumToOne(CertifiedPenalty):
    """`Σz = 1`: affine coding."""

    sums_to_one: ClassVar[bool] = True

    def value(self, z: Code) -> Scalar:
        return _indicator(_sums_to_one(z), z)

    def prox(self, z: Code, step: Array) -> Code:
        return z - z.mean() + 1 / len(z)

    def gap(self, z: Code, pull: Code, error: Scalar, reach: Code) -> Scalar:
        return jnp.max(reach * jnp.abs(pull - pull.mean()))


class OneHot(_BuiltIn):
    """One entry is one and the others zero: vector quantisation."""

    sums_to_one: ClassVar[bool] = True

    def value(self, z: Code) -> Scalar:
        return _indicator((jnp.count_nonzero(z) == 1) & (z.sum() == 1), z)

    def prox(self, z: Code, step: Array) -> Code:
        return jax.nn.one_hot(jnp.argmax(z), len(z), dtype=z.dtype)


def keeps_nonnegative(penalty: Penalty) -> bool:
    """Whether this is a penalty that acts entry by entry, and allows no negative one."""
    return isinstance(penalty, NonNegative) or (
        isinstance(penalty, L1 | ElasticNet) and penalty.nonnegative
    )
