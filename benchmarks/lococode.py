"""LOCOCODE: how often it finds the bars, and what it and its flatness term cost."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from harness import clock, duration, header, main, race, row, versus

import jaxcode as jc


class TwoLayers(eqx.Module):
    layers: tuple

    def __call__(self, x):
        W, b, V, c = self.layers
        return jnp.tanh(jax.nn.sigmoid(W @ x + b) @ V + c)


def reliability():
    header("Task", "Exact", "Worst correlation", "Worst error", "Warm fit")
    for size, noisy, units in ((5, False, 25), (5, True, 25), (4, False, 25), (8, False, 40)):
        results = []
        for data_key, key in jax.random.split(jax.random.key(2027), (20, 2)):
            X, causes, _ = jc.datasets.bars(500, size, noisy=noisy, key=data_key)
            fit, seconds = clock(partial(jc.fit, jc.Lococode(units), X, key=key))
            codes = fit.model.compact().encode(X)
            least = jc.metrics.match_sources(codes, causes).cosine.min()
            error = 1.96 * np.mean(np.sum((fit.model.reconstruct(X) - X) ** 2, axis=1))
            exact = codes.shape[1] == 2 * size and least >= (0.8 if noisy else 0.95)
            results.append((exact, least, error, seconds))
        exact, least, error, seconds = np.transpose(results)
        name = f"{size}x{size}, {'noisy' if noisy else 'clean'}, from {units} units"
        cells = f"{least.min():.2f}", f"{error.max():.2f}", duration(np.median(seconds))
        row(name, f"{exact.sum():.0f} of 20", *cells)


def whole_fit():
    X, key = jc.datasets.bars(key=jax.random.key(1)).X, jax.random.key(2)
    paper = partial(jc.fit, jc.PublishedLococode(25), X, key=key, tol=0)
    paper(max_steps=1)
    jax.block_until_ready(X)
    _, first, warm = race({"jaxcode": partial(jc.fit, jc.Lococode(25), X, key=key)}, 2)["jaxcode"]
    header("Default fit", "First call", "The paper's 5,000 epochs")
    row(duration(warm), duration(first), versus(clock(paper)[1], warm))


def flatness():
    """Value and gradient on 500 rows."""
    header("Network", "Closed form", "Backpropagation", "A weight and row", "Jacobian")
    for n in (25, 100, 400):
        keys = jax.random.split(jax.random.key(0), 3)
        W, V = jax.random.normal(keys[0], (2, n, n)) / n**0.5
        X, network = jax.random.normal(keys[1], (500, n)), TwoLayers((W, W[0], V, V[0]))
        costs = {
            "jaxcode": lambda net, X: jc.losses.flatness(X, net.layers),
            "plain": lambda net, X: jc.losses.reconstruction(X, jax.vmap(net)(X)),
        }
        if n == 25:
            costs["jacobian"] = jc.losses.network_flatness
        calls = {k: partial(jax.jit(jax.value_and_grad(f)), network, X) for k, f in costs.items()}
        times = {name: found[2] for name, found in race(calls).items()}
        ours = times["jaxcode"]
        row(
            f"{n}-{n}-{n}",
            duration(ours),
            f"{duration(times['plain'])} (1/{ours / times['plain']:.1f})",
            f"{1e9 * ours / (500 * 2 * n * (n + 1)):.2f} ns",
            versus(times["jacobian"], ours) if n == 25 else "",
        )


if __name__ == "__main__":
    main(whole_fit, flatness, reliability)
