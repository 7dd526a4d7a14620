"""Implicit derivatives of codes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, is_finite, variants

import jaxcode as jc
from jaxcode import penalties as p

RNG = np.random.default_rng(0)
X, D, PROBE = RNG.normal(size=(6, 9)), RNG.normal(size=(6, 9)) / 2, RNG.normal(size=(6, 6))
MASK = np.arange(54).reshape(6, 9) % 5 > 0


class Hard(p.Penalty):
    """Counts the nonzero entries: not convex."""

    weight: float

    def value(self, z):
        return self.weight * jnp.sum(jnp.where(z != 0, 1.0, 0.0))

    def prox(self, z, step):
        return jnp.where(z**2 > 2 * step * self.weight, z, 0)


PENALTIES = {
    "l1": p.L1,
    "l1 nonnegative": lambda w: p.L1(w, nonnegative=True),
    "elastic": lambda w: p.ElasticNet(w, 2 * w),
    "group": lambda w: p.GroupL1(3 * w, 2),
    "log": lambda w: p.Log(w, 3 * w),
    "welsch": lambda w: p.Welsch(w, 3 * w),
    "pursuit": lambda _: p.TopK(3),
    "nonnegative": lambda _: p.NonNegative(),
    "simplex": lambda _: p.Simplex(),
    "affine": lambda _: p.SumToOne(),
    "one hot": lambda _: p.OneHot(),
    "own": Hard,
}
MAIN = ["l1", "group", "log", "pursuit", "simplex", "own"]


@pytest.mark.parametrize(
    "name", [*MAIN, *variants(*(name for name in PENALTIES if name not in MAIN))]
)
def test_gradients_match_finite_differences_or_are_finite(name, x64):
    mask = MASK if name in ("l1", "pursuit", "simplex") else None

    @jax.jit
    @jax.value_and_grad
    def task(inputs):
        X, D, weight = inputs
        return jnp.sum(PROBE * jc.encode(X, D, PENALTIES[name](weight), mask=mask, tol=1e-13))

    inputs = [X if mask is None else np.where(mask, X, np.nan), D, np.array(0.3)]
    gradients = task(inputs)[1]
    for i, gradient in enumerate(gradients):
        direction = np.random.default_rng(i).normal(size=gradient.shape)
        ahead, behind = (
            task([*inputs[:i], np.asarray(inputs[i] + h * direction), *inputs[i + 1 :]])[0]
            for h in (1e-4, -1e-4)
        )
        expected = (ahead - behind) / 2e-4
        np.testing.assert_allclose(np.sum(gradient * direction), expected, rtol=5e-3, atol=2e-3)

    # With duplicate and zero atoms the codes are not unique.
    degenerate = np.concatenate([D[:2], D[:2], 0 * D[:2]])
    assert is_finite(task([X * (np.arange(6) > 0)[:, None], degenerate, np.array(0.3)]))


def test_forward_and_reverse_mode_match_the_lassos_closed_form():
    x, atoms = np.float32(X[0]), np.float32(D)
    active = np.asarray(jc.encode(x, atoms, p.L1(0.3))) != 0
    expected = np.zeros((6, 9))
    expected[active] = np.linalg.solve(D[active] @ D[active].T, D[active])
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(jax.jit(jacobian(lambda x: jc.encode(x, atoms, p.L1(0.3))))(x), expected, 1e-4)


def test_memory_does_not_grow_with_the_steps():
    def temporaries(max_steps):
        def task(D):
            return jc.encode(np.float32(X), D, p.L1(0.3), max_steps=max_steps).sum()

        program = jax.jit(jax.grad(task)).lower(np.float32(D)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporaries(100_000) == temporaries(1000)
