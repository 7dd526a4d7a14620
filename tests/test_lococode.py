"""The flatness term against its definition, and LOCOCODE on the bars."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY, assert_close, variants

import jaxcode as jc


class TwoLayers(eqx.Module):
    layers: tuple

    def __call__(self, x):
        W, b, V, c = self.layers
        return jnp.tanh(jax.nn.sigmoid(W @ x + b) @ V + c)


def small_network(seed):
    rng = np.random.default_rng(seed)
    layers = tuple(rng.normal(size=shape) for shape in ((3, 4), (3,), (3, 5), (5,)))
    return rng.normal(size=(6, 4)), layers


def test_the_closed_form_is_the_definition(x64):
    X, layers = small_network(0)
    flat, rebuild = jax.flatten_util.ravel_pytree(layers)
    outputs = jax.jit(jax.vmap(lambda w: jax.vmap(TwoLayers(rebuild(w)))(X)))
    nudges = 1e-6 * np.eye(len(flat))
    g = np.asarray(outputs(flat[None] + nudges) - outputs(flat[None] - nudges)) / 2e-6
    sizes = np.linalg.norm(g, axis=2, keepdims=True)
    sharing = np.sum(np.sum(np.abs(g) / sizes, axis=0) ** 2, axis=1)
    expected = np.log(sizes**2).sum(axis=(0, 2)) + len(flat) * np.log(sharing)
    assert_close(jc.losses.flatness(X, layers, floor=0), expected.mean(), 1e-5)


def test_the_two_forms_are_equal_without_floors(x64):
    closed = jax.jit(jax.value_and_grad(lambda p, X: jc.losses.flatness(X, p, floor=0)))
    general = jax.value_and_grad(lambda p, X: jc.losses.network_flatness(TwoLayers(p), X, floor=0))
    general = jax.jit(general)
    for seed in range(5):
        X, layers = small_network(seed)
        for a, b in zip(*(jax.tree.leaves(f(layers, X)) for f in (closed, general)), strict=True):
            assert_close(a, b, 1e-8)


def test_floors_keep_a_dead_unit_finite_and_the_stabilised_form_ignores_it():
    X, (W, b, V, c) = small_network(1)
    dead = np.vstack([W, 0 * W[:1]]), np.append(b, -200), np.vstack([V, 0 * V[:1]]), c
    for term in (jc.losses.flatness, jc.losses.stabilised_flatness):
        gradient = jax.jit(jax.grad(term, 1))(0 * X, dead)
        assert all(np.isfinite(part).all() for part in gradient)
    alive = jc.losses.stabilised_flatness(X, (W, b, V, c))
    assert_close(jc.losses.stabilised_flatness(X, dead), alive, 1e-6)


def test_the_general_term_prunes_another_network():
    X = jax.random.uniform(KEY, (64, 3), minval=-1)
    y = jnp.tanh(2 * X[:, :1]) - jnp.tanh(X[:, 1:2] + X[:, :1])
    params, rest = eqx.partition(eqx.nn.MLP(3, 1, 12, 2, jnp.tanh, key=KEY), eqx.is_array)
    optimizer = optax.adam(0.01)

    @jax.jit
    def train(weight):
        def cost(params):
            network = eqx.combine(params, rest)
            error = jnp.mean((jax.vmap(network)(X) - y) ** 2)
            return error + weight * jc.losses.network_flatness(network, X, floor=1e-3), error

        def step(carry, _):
            gradient, error = jax.grad(cost, has_aux=True)(carry[0])
            change, state = optimizer.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], change), state), error

        (trained, _), errors = jax.lax.scan(step, (params, optimizer.init(params)), length=3000)
        first, second, _ = eqx.combine(trained, rest).layers
        effect = jnp.tanh(jax.vmap(first)(X)).std(axis=0) * jnp.linalg.norm(second.weight, axis=0)
        return jnp.sum(effect > 0.02 * effect.max()), errors[-1]

    with jax.numpy_dtype_promotion("standard"):
        (plain, _), (pruned, error) = train(0.0), train(3e-5)
    assert plain >= 10
    assert pruned <= 4
    assert error < 0.01 * y.var()


def check_bars(model, bars, correlation):
    codes = model.compact().encode(bars.X)
    assert codes.shape == bars.causes.shape
    assert jc.metrics.match_sources(codes, bars.causes).cosine.min() >= correlation
    return 1.96 * np.mean(np.sum((model.reconstruct(bars.X) - bars.X) ** 2, axis=1))


@pytest.mark.xdist_group("bars")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("noisy", "correlation", "error"), [(False, 0.95, 0.11), (True, 0.8, 2.5)])
def test_finds_exactly_the_ten_bars(seed, noisy, correlation, error):
    bars = jc.datasets.bars(noisy=noisy, key=jax.random.key(50 + seed))
    model = jc.fit(jc.Lococode(25), bars.X, key=jax.random.key(seed)).model
    assert check_bars(model, bars, correlation) <= min(error, 1.96 * model.target_error)
    assert model.active.tolist() == [True] * 10 + [False] * 15
    assert not model.encode(bars.X)[:, 10:].any()
    assert_close(model.compact().reconstruct(bars.X), model.reconstruct(bars.X), 1e-5)
    assert_close(model.compact().loss(bars.X), model.loss(bars.X), 1e-5)


@pytest.mark.parametrize(("size", "units"), variants((4, 25), (8, 40), ((3, 7), 25), slow=1))
def test_finds_the_bars_of_other_grids(size, units):
    bars = jc.datasets.bars(500, size, key=jax.random.key(60))
    check_bars(jc.fit(jc.Lococode(units), bars.X, key=KEY).model, bars, 0.95)


@pytest.mark.slow
def test_a_target_error_decides_the_size():
    X = jc.datasets.bars(noisy=True, key=KEY).X
    sizes = []
    for target in (0.6, 2.5 / 1.96, 3.0):
        model = jc.fit(jc.Lococode(25, target_error=target), X, key=KEY).model
        assert np.mean(np.sum((model.reconstruct(X) - X) ** 2, axis=1)) <= target
        sizes.append(int(model.active.sum()))
    assert sizes[0] > sizes[1] == 10 > sizes[2]


@pytest.mark.xdist_group("bars")
def test_noise_leaves_no_unit():
    X = np.random.default_rng(0).normal(size=(500, 25)).astype(np.float32)
    model = jc.fit(jc.Lococode(25), X, key=KEY).model.compact()
    assert model.encode(X).shape == (500, 0)
    assert np.abs(model.reconstruct(X) - X.mean(axis=0)[None]).max() < 0.1


def test_the_papers_procedure_learns_and_then_flattens():
    X = jc.datasets.bars(key=KEY).X

    def flatness(step):
        with pytest.warns(jc.ConvergenceWarning):
            fit = jc.fit(jc.PublishedLococode(25, 0.16, step), X, key=KEY, max_steps=200, tol=0)
        assert_close(fit.model.loss(X), fit.history[-1], 0.3)
        assert 3.92 * fit.model.loss(X) < 0.2
        W, b, V, c = fit.model.layers
        return jc.losses.flatness(X, (W, b, 1.4 * V, 1.4 * c))

    assert flatness(0.005) < flatness(0.0) - 100
    with pytest.raises(ValueError, match="rescale X"):
        jc.fit(jc.PublishedLococode(25), 255 * X, key=KEY)


def test_bars():
    X, causes, pictures = jc.datasets.bars(4000, (3, 4), key=KEY)
    assert pictures.sum(axis=1).tolist() == [4] * 3 + [3] * 4
    np.testing.assert_array_equal(X, (np.float32(causes) @ np.asarray(pictures) > 0) - 0.5)
    assert np.mean(causes) == pytest.approx(2 / 7, abs=0.01)
    noisy = np.asarray(jc.datasets.bars(4000, (3, 4), noisy=True, key=KEY).X)
    assert np.var(noisy[X < 0]) == pytest.approx(0.05, rel=0.05)
    assert 0.3 < np.mean(noisy[X > 0]) < 0.33
