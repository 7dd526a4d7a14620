"""Textbook algorithms in plain JAX, as a user would write them without jaxcode.

They use JAX's default precision, which is TF32 on a GPU, and check neither input nor convergence.
`step_count` is traced, so a search over it compiles once.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax

KEY = jax.random.key(0)
TINY = 1e-12
jit_with_size = partial(jax.jit, static_argnames="k")


def normalise_rows(matrix):
    return matrix / (jnp.linalg.norm(matrix, axis=1, keepdims=True) + TINY)


def sample_rows(X, count, step=0):
    return X[jax.random.randint(jax.random.fold_in(KEY, step), (count,), 0, len(X))]


def shrink(Z, threshold):
    return jnp.sign(Z) * jnp.maximum(jnp.abs(Z) - threshold, 0)


def project_simplex(Z):
    descending = -jnp.sort(-Z, axis=1)
    thresholds = (jnp.cumsum(descending, axis=1) - 1) / jnp.arange(1, Z.shape[1] + 1)
    return jnp.maximum(Z - thresholds.max(axis=1, keepdims=True), 0)


def run_fista(X, D, Z, prox, step_count):
    """Accelerated proximal gradient on `½‖X − ZD‖²`, from `Z`."""
    gram = D @ D.T
    targets = X @ D.T
    probe = jax.lax.fori_loop(0, 10, lambda _, v: normalise_rows(v) @ gram, gram[:1])
    rate = 1 / (1.1 * jnp.linalg.norm(probe))

    def step(index, state):
        previous, extrapolated = state
        Z = prox(extrapolated + rate * (targets - extrapolated @ gram), rate)
        return Z, Z + index / (index + 3) * (Z - previous)

    return jax.lax.fori_loop(0, step_count, step, (Z, Z))[0]


def run_adam(loss, params, learning_rate, step_count, project=lambda params: params):
    """Adam on `loss(params, step)`, with a learning rate that decays linearly to zero."""
    optimizer = optax.adam(lambda step: learning_rate * (1 - step / step_count))

    def step(index, state):
        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(params, index), moments)
        return project(optax.apply_updates(params, updates)), moments

    return jax.lax.fori_loop(0, step_count, step, (params, optimizer.init(params)))[0]


@jax.jit
def encode_lasso(X, D, weight, step_count):
    zeros = jnp.zeros((len(X), len(D)))
    return run_fista(X, D, zeros, lambda Z, rate: shrink(Z, rate * weight), step_count)


@jit_with_size
def encode_omp(X, D, k):
    """Matching pursuit that keeps an orthonormal basis of each row's `k` atoms."""

    def step(index, state):
        residual, basis, support = state
        best = jnp.abs(residual @ D.T).argmax(axis=1)
        overlaps = jnp.sum(basis * D[best][:, None], axis=2, keepdims=True)
        direction = normalise_rows(D[best] - jnp.sum(overlaps * basis, axis=1))
        residual -= direction * jnp.sum(direction * residual, axis=1, keepdims=True)
        return residual, basis.at[:, index].set(direction), support.at[:, index].set(best)

    start = X, jnp.zeros((len(X), k, X.shape[1])), jnp.zeros((len(X), k), int)
    _, basis, support = jax.lax.fori_loop(0, k, step, start)
    triangle = jnp.einsum("nid,njd->nij", basis, D[support])
    values = jax.scipy.linalg.solve_triangular(triangle, basis @ X[..., None])[..., 0]
    return jnp.zeros((len(X), len(D))).at[jnp.arange(len(X))[:, None], support].add(values)


@jit_with_size
def fit_sparse_coding(X, k, weight, step_count):
    def loss(D, step):
        batch = sample_rows(X, 4096, step)
        codes = encode_lasso(batch, jax.lax.stop_gradient(D), weight, 40)
        return jnp.mean((batch - codes @ D) ** 2)

    start = normalise_rows(jax.random.normal(KEY, (k, X.shape[1])))
    return run_adam(loss, start, 0.03, step_count, normalise_rows)


@jit_with_size
def fit_kmeans(X, k, step_count):
    def step(_, centres):
        labels = jnp.argmax(X @ centres.T - jnp.sum(centres**2, axis=1) / 2, axis=1)
        sizes = jax.ops.segment_sum(jnp.ones((len(X), 1)), labels, k)
        return jnp.where(sizes > 0, jax.ops.segment_sum(X, labels, k) / sizes, centres)

    return jax.lax.fori_loop(0, step_count, step, sample_rows(X, k))


@jit_with_size
def fit_pca(X, k):
    """The mean, the leading variances and their directions."""
    mean = X.mean(axis=0)
    variances, axes = jnp.linalg.eigh((X - mean).T @ (X - mean) / len(X))
    return mean, variances[::-1][:k], axes.T[::-1][:k]


@jit_with_size
def fit_convex(X, k, step_count):
    mean = X.mean(axis=0)
    X = X - mean
    lower = X.min(axis=0)[:, None]
    upper = X.max(axis=0)[:, None]

    def step(_, factors):
        Z, D = factors
        Z = run_fista(X, D, Z, lambda Z, _: project_simplex(Z), 10)
        return Z, run_fista(X.T, Z.T, D.T, lambda D, _: D.clip(lower, upper), 10).T

    start = jnp.full((len(X), k), 1 / k), sample_rows(X, k)
    return jax.lax.fori_loop(0, step_count, step, start)[1] + mean


@jit_with_size
def fit_archetypes(X, k, step_count):
    def loss(logits, _):
        codes, blends = map(jax.nn.softmax, logits)
        return jnp.sum((X - codes @ (blends @ X)) ** 2)

    logits = jnp.zeros((len(X), k)), 5 * jax.random.normal(KEY, (k, len(X)))
    return jax.nn.softmax(run_adam(loss, logits, 0.3, step_count)[1]) @ X


def make_nonnegative_factors(X, k):
    codes, atoms = jnp.split(jax.random.uniform(KEY, (k, sum(X.shape))), [X.shape[0]], axis=1)
    return codes / k, atoms


@jit_with_size
def fit_nmf(X, k, step_count):
    """Hierarchical alternating least squares. `X` may be a `BCOO` matrix."""

    def sweep(factor, gram, targets):
        def update(j, factor):
            row = factor[j] + (targets[j] - gram[j] @ factor) / (gram[j, j] + TINY)
            return factor.at[j].set(jnp.maximum(row, TINY))

        return jax.lax.fori_loop(0, k, update, factor)

    def step(_, factors):
        Z, D = factors
        Z = sweep(Z, D @ D.T, (X @ D.T).T)
        return Z, sweep(D, Z @ Z.T, Z @ X)

    return jax.lax.fori_loop(0, step_count, step, make_nonnegative_factors(X, k))[1]


@jit_with_size
def fit_kl_nmf(X, k, step_count):
    """Multiplicative updates."""

    def step(_, factors):
        Z, D = factors
        Z *= D @ (X / (Z.T @ D + TINY)).T / D.sum(axis=1, keepdims=True)
        return Z, D * (Z @ (X / (Z.T @ D + TINY))) / Z.sum(axis=1, keepdims=True)

    return jax.lax.fori_loop(0, step_count, step, make_nonnegative_factors(X, k))[1]


def orthonormalise(W):
    values, vectors = jnp.linalg.eigh(W @ W.T)
    return (vectors / jnp.sqrt(values)) @ vectors.T @ W


def whiten(X):
    """The whitened rows, and the matrix that whitens centred rows."""
    mean, variances, axes = fit_pca(X, X.shape[1])
    whitener = axes / jnp.sqrt(variances)[:, None]
    return (X - mean) @ whitener.T, whitener


@jax.jit
def fit_ica(X, step_count):
    """Symmetric FastICA. Returns the filters."""
    white, whitener = whiten(X)

    def step(_, W):
        g = jnp.tanh(white @ W.T)
        return orthonormalise(g.T @ white / len(X) - jnp.mean(1 - g**2, axis=0)[:, None] * W)

    start = jnp.linalg.qr(jax.random.normal(KEY, whitener.shape))[0]
    return jax.lax.fori_loop(0, step_count, step, start) @ whitener


def compute_filter_loss(W, white, reconstruction_weight):
    responses = white @ W.T
    error = jnp.sum((responses @ W - white) ** 2) if reconstruction_weight else 0
    return (jnp.sqrt(responses**2 + 0.01).sum() + reconstruction_weight * error) / len(white)


@jit_with_size
def fit_sparse_filters(X, k, step_count):
    """Orthonormal ICA if `k` is the feature count, and otherwise RICA. Returns the filters."""
    white, whitener = whiten(X)
    is_square = k == X.shape[1]
    project = orthonormalise if is_square else normalise_rows

    def loss(W, step):
        return compute_filter_loss(W, sample_rows(white, 16_384, step), 0 if is_square else 1)

    start = project(jax.random.normal(KEY, (k, X.shape[1])))
    return run_adam(loss, start, 0.03, step_count, project) @ whitener


def make_layer(input_count, output_count):
    weights = jax.random.normal(KEY, (input_count, output_count)) / input_count**0.5
    return weights, jnp.zeros(output_count)


def apply_network(layers, X, activation):
    (first, first_bias), (second, second_bias) = layers
    return activation(X @ first + first_bias) @ second + second_bias


@jit_with_size
def fit_autoencoder(X, k, step_count):
    """One layer of logistic units. Returns the reconstruction."""
    mean = X.mean(axis=0)

    def loss(layers, step):
        batch = sample_rows(X, 1024, step) - mean
        return jnp.mean((apply_network(layers, batch, jax.nn.sigmoid) - batch) ** 2)

    layers = run_adam(loss, (make_layer(len(mean), k), make_layer(k, len(mean))), 0.01, step_count)
    return apply_network(layers, X - mean, jax.nn.sigmoid) + mean


@jit_with_size
def fit_nonlinear_factors(X, k, step_count):
    """Variational sources, with point estimates of the weights. Returns the reconstruction."""

    def loss(params, step):
        layers, means, log_stds, log_noise = params
        noise = jax.random.normal(jax.random.fold_in(KEY, step), means.shape)
        estimate = apply_network(layers, means + jnp.exp(log_stds) * noise, jnp.arcsinh)
        misfit = ((X - estimate) * jnp.exp(-log_noise)) ** 2 / 2 + log_noise
        return misfit.sum() + jnp.sum((means**2 + jnp.exp(2 * log_stds)) / 2 - log_stds)

    mean, variances, axes = fit_pca(X, k)
    means = (X - mean) @ axes.T / jnp.sqrt(variances)
    layers = make_layer(k, 50), make_layer(50, len(mean))
    params = layers, means, jnp.full_like(means, -2), jnp.zeros_like(mean)
    layers, means, _, _ = run_adam(loss, params, 0.02, step_count)
    return apply_network(layers, means, jnp.arcsinh)
