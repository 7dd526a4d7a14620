"""A task-driven dictionary (Mairal et al. 2012), trained through `encode` with optax.

The label depends on two faint directions, which a dictionary learned without labels ignores.
"""

import jax
import jax.numpy as jnp
import optax

import jaxcode as jc

data_key, fit_key = jax.random.split(jax.random.key(0))
loudness = jnp.array([[0.6] * 2 + [1.0] * 10])
X = jax.random.laplace(data_key, (2000, 12)) * loudness
y = jnp.where(X[:, 0] + X[:, 1] > 0, 1.0, 0.0)
train, test = slice(1000), slice(1000, None)

model = jc.fit(jc.SparseCoding(6), X[train], key=fit_key).model


def logits(params, X):
    atoms, head = params
    return jc.encode(X, atoms, model.penalty) @ head


def learn(atom_rate):
    optimizer = optax.partition({0: optax.sgd(atom_rate), 1: optax.sgd(1.0)}, (0, 1))

    def loss(params):
        return optax.sigmoid_binary_cross_entropy(logits(params, X[train]), y[train]).mean()

    @jax.jit
    def step(params, state):
        change, state = optimizer.update(jax.grad(loss)(params), state)
        atoms, head = optax.apply_updates(params, change)
        return (jc.projections.unit_ball(atoms), head), state

    params = model.components, jnp.zeros(6)
    state = optimizer.init(params)
    for _ in range(200):
        params, state = step(params, state)
    return float(jnp.mean((logits(params, X[test]) > 0) == (y[test] > 0)))


fixed, trained = learn(atom_rate=0.0), learn(atom_rate=1.0)
print(f"Test accuracy: {fixed:.0%} with the atoms fixed, {trained:.0%} with the atoms trained")
