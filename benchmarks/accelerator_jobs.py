"""What the accelerator table times: data that fills the chip, and each job's three contenders."""

import dataclasses
import functools
from collections.abc import Callable

import baselines
import jax
import jax.numpy as jnp
import numpy as np
import spams
from jax.experimental.sparse import BCOO
from jobs import CORES
from scipy.sparse import csr_array
from sklearn import cluster, datasets, decomposition

import jaxcode as jc

SEED = 19
LASSO_WEIGHT = 1.0
NONZERO_COUNT = 32
# A peer's iterations are capped, since its defaults would run for minutes at these sizes.
PEER_STEPS = 20
multiply = functools.partial(jnp.matmul, precision="highest")


@dataclasses.dataclass(frozen=True)
class Job:
    """Each contender returns a result that `score` takes."""

    title: str
    run: Callable
    """From `max_steps`, or None for the default, to jaxcode's result."""
    score: Callable
    """Lower is better."""
    baseline: Callable | None = None
    """From a step count to the plain-JAX result."""
    baseline_steps: int = 1
    """The most steps that the baseline gets."""
    peer_name: str = ""
    peer: Callable | None = None
    convert: Callable = lambda result: result
    """From jaxcode's result to what `score` takes."""


def load_photos():
    return [np.float32(photo / 255) for photo in datasets.load_sample_images().images]


def make_key():
    return jax.random.key(SEED)


@functools.cache
def make_patches(row_count, side):
    return jnp.asarray(jc.images.sample_patches(load_photos(), row_count, side, key=make_key()))


@functools.cache
def make_whitened_patches():
    photos = [jc.images.whiten(photo.mean(axis=2)) for photo in load_photos()]
    X = jc.images.sample_patches(photos, 131_072, 16, key=make_key())
    return jnp.asarray(X / X.std())


@functools.cache
def make_atoms():
    return baselines.fit_sparse_coding(make_whitened_patches(), 1024, LASSO_WEIGHT, 300)


@functools.cache
def make_mixtures(row_count=1_000_000, source_count=64):
    rng = np.random.default_rng(SEED)
    sources = rng.standard_exponential((row_count, source_count), np.float32)
    sources *= rng.integers(2, size=sources.shape, dtype=np.int8) * 2 - 1
    mixing = np.linalg.qr(rng.normal(size=(source_count,) * 2))[0] * np.geomspace(
        1, 10, source_count
    )
    return jnp.asarray(sources @ np.float32(mixing.T))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def make_counts(key, row_count, column_count, k, mean):
    """Poisson counts, for small `mean` mostly zeros, from `k` topics."""
    code_key, atom_key, count_key = jax.random.split(key, 3)
    codes = jax.random.exponential(code_key, (row_count, k)) ** 3
    rates = codes @ jax.random.exponential(atom_key, (k, column_count)) ** 3
    return jax.random.poisson(count_key, rates * mean / rates.mean()).astype(jnp.float32)


def describe(name, X, k):
    return f"{name}, {X.shape[0]:,} x {X.shape[1]:,}, k = {k:,}"


def make_fit_job(name, method, X, k, score, convert, **traits):
    def run(max_steps):
        return jc.fit(method, X, key=make_key(), max_steps=max_steps, progress=False)

    return Job(describe(name, X, k), run, score, convert=lambda fit: convert(fit.model), **traits)


def make_dictionary_job(name, method, X, penalty, baseline, baseline_steps, beta=2.0, **traits):
    """Atoms are scored by the loss of optimal codes."""

    def score(atoms):
        return jc.Dictionary(jnp.asarray(atoms, jnp.float32), penalty, beta=beta).loss(X)

    traits |= {"baseline": baseline, "baseline_steps": baseline_steps}
    k = method.n_components
    return make_fit_job(name, method, X, k, score, lambda model: model.components, **traits)


@jax.jit
def compute_code_loss(X, Z, D, weight):
    return jnp.mean(
        jnp.sum((X - multiply(Z, D)) ** 2, axis=1) / 2 + weight * jnp.abs(Z).sum(axis=1)
    )


def make_encoding_job(name, penalty, weight, peer, **traits):
    X = make_whitened_patches()
    D = make_atoms()

    def score(Z):
        Z = Z if isinstance(Z, jax.Array) else Z.T.toarray()
        return compute_code_loss(X, Z, D, weight)

    peer = functools.partial(peer, np.array(X).T, D=np.array(D).T, numThreads=CORES)
    title = describe(name, X, len(D))
    return Job(title, lambda _: jc.encode(X, D, penalty), score, peer=peer, **traits)


def make_lasso_job():
    return make_encoding_job(
        "Lasso codes",
        jc.penalties.L1(LASSO_WEIGHT),
        LASSO_WEIGHT,
        functools.partial(spams.lasso, lambda1=LASSO_WEIGHT),
        peer_name="`spams.lasso`",
        baseline=functools.partial(
            baselines.encode_lasso, make_whitened_patches(), make_atoms(), LASSO_WEIGHT
        ),
        baseline_steps=400,
    )


def make_omp_job():
    return make_encoding_job(
        f"OMP codes, {NONZERO_COUNT} nonzeros",
        jc.penalties.TopK(NONZERO_COUNT),
        0.0,
        functools.partial(spams.omp, L=NONZERO_COUNT, eps=0.0),
        peer_name="`spams.omp`",
        baseline=lambda _: baselines.encode_omp(
            make_whitened_patches(), make_atoms(), NONZERO_COUNT
        ),
    )


def make_sparse_coding_job(k=1024):
    X = make_whitened_patches()
    penalty = jc.penalties.L1(LASSO_WEIGHT)
    rows = np.array(X).T
    options = {"lambda1": LASSO_WEIGHT, "numThreads": CORES, "verbose": False}
    return make_dictionary_job(
        "`SparseCoding`",
        jc.SparseCoding(k, penalty),
        X,
        penalty,
        functools.partial(baselines.fit_sparse_coding, X, k, LASSO_WEIGHT),
        300,
        peer_name="`spams.trainDL`",
        peer=lambda: spams.trainDL(rows, K=k, batchsize=2048, iter=PEER_STEPS, **options).T,
    )


def make_vq_job(k=256):
    X = make_patches(500_000, 8)
    rows = np.array(X)
    peer = cluster.KMeans(k, init="random", n_init=1, max_iter=PEER_STEPS, random_state=0)
    return make_dictionary_job(
        "`VQ`",
        jc.VQ(k),
        X,
        jc.penalties.OneHot(),
        functools.partial(baselines.fit_kmeans, X, k),
        300,
        peer_name="`KMeans`",
        peer=lambda: peer.fit(rows).cluster_centers_,
    )


def make_hull_job(name, method, baseline, baseline_steps):
    X = make_patches(100_000, 8)
    baseline = functools.partial(baseline, X, method.n_components)
    return make_dictionary_job(name, method, X, jc.penalties.Simplex(), baseline, baseline_steps)


def make_convex_job():
    return make_hull_job("`Convex`", jc.Convex(16), baselines.fit_convex, 300)


def make_archetypes_job():
    return make_hull_job("`Archetypes`", jc.Archetypes(16), baselines.fit_archetypes, 1000)


def make_factorisation_job(name, method, X, baseline, rows, **options):
    k = method.n_components
    peer = decomposition.NMF(k, max_iter=PEER_STEPS, random_state=0, **options)
    traits = {"peer_name": "`NMF`", "peer": lambda: peer.fit(rows).components_}
    penalty = jc.penalties.NonNegative()
    return make_dictionary_job(name, method, X, penalty, baseline, 300, method.beta, **traits)


def make_nmf_job(k=32):
    X = make_patches(100_000, 16)
    baseline = functools.partial(baselines.fit_nmf, X, k)
    return make_factorisation_job("`NMF`", jc.NMF(k), X, baseline, np.array(X))


def make_conic_job(k=32):
    X = make_patches(100_000, 16)
    baseline = functools.partial(baselines.fit_nmf, X, k)
    return make_dictionary_job("`Conic`", jc.Conic(k), X, jc.penalties.NonNegative(), baseline, 300)


def make_kl_nmf_job(k=20):
    X = make_counts(make_key(), 25_000, 2000, k, 1.0)
    baseline = functools.partial(baselines.fit_kl_nmf, X, k)
    method = jc.NMF(k, "kl")
    return make_factorisation_job(
        "`NMF`, KL", method, X, baseline, np.array(X), solver="mu", beta_loss=1
    )


def make_sparse_nmf_job(k=20):
    dense = make_counts(make_key(), 40_000, 5000, k, 0.06)
    X = csr_array(np.asarray(dense))
    baseline = functools.partial(baselines.fit_nmf, BCOO.from_scipy_sparse(X), k)
    job = make_factorisation_job(
        f"`NMF`, {X.nnz / dense.size:.0%} nonzero", jc.NMF(k), X, baseline, X
    )
    return dataclasses.replace(
        job, score=lambda atoms: jc.Dictionary(atoms, jc.penalties.NonNegative()).loss(dense)
    )


@jax.jit
def compute_subspace_loss(X, directions):
    centred = X - X.mean(axis=0)
    basis = directions / jnp.linalg.norm(directions, axis=1, keepdims=True)
    return jnp.mean((centred - multiply(multiply(centred, basis.T), basis)) ** 2)


def make_subspace_job(name, method, k, get_directions):
    X = make_patches(500_000, 8)
    rows = np.array(X)
    return make_fit_job(
        name,
        method,
        X,
        method.n_components,
        functools.partial(compute_subspace_loss, X),
        get_directions,
        baseline=lambda _: baselines.fit_pca(X, k)[2],
        peer_name="`PCA`",
        peer=lambda: decomposition.PCA(k).fit(rows).components_,
    )


def make_pca_job():
    return make_subspace_job("`PCA`", jc.PCA(32), 32, lambda model: model.components)


def make_affine_job():
    def get_directions(model):
        return model.components[1:] - model.components[:1]

    return make_subspace_job("`Affine`", jc.Affine(33), 32, get_directions)


@jax.jit
def compute_contrast(X, filters):
    """The mean of `log cosh` over standardised sources, which are all super-Gaussian."""
    sources = multiply(X - X.mean(axis=0), filters.T)
    sources /= sources.std(axis=0)
    return jnp.mean(jnp.logaddexp(sources, -sources) - jnp.log(2))


def make_ica_job():
    X = make_mixtures()
    rows = np.array(X)
    peer = decomposition.FastICA(whiten_solver="eigh", random_state=0)
    return make_fit_job(
        "`ICA`",
        jc.ICA(X.shape[1]),
        X,
        X.shape[1],
        functools.partial(compute_contrast, X),
        lambda model: model.filters,
        baseline=functools.partial(baselines.fit_ica, X),
        baseline_steps=50,
        peer_name="`FastICA`",
        peer=lambda: peer.fit(rows).components_,
    )


@functools.partial(jax.jit, static_argnums=1)
def compute_filter_loss(X, reconstruction_weight, filters):
    with jax.default_matmul_precision("highest"):
        white, whitener = baselines.whiten(X)
        W = baselines.normalise_rows(filters @ jnp.linalg.inv(whitener))
        return baselines.compute_filter_loss(W, white, reconstruction_weight)


def make_filter_job(name, method, reconstruction_weight):
    X = make_mixtures()
    k = method.n_components
    score = functools.partial(compute_filter_loss, X, reconstruction_weight)
    traits = {
        "baseline": functools.partial(baselines.fit_sparse_filters, X, k),
        "baseline_steps": 500,
    }
    return make_fit_job(name, method, X, k, score, lambda model: model.filters, **traits)


def make_orthonormal_ica_job():
    return make_filter_job("`OrthonormalICA`", jc.OrthonormalICA(64), 0)


def make_rica_job():
    return make_filter_job("`RICA`", jc.RICA(128), 1)


def make_network_job(name, method, X, k, baseline):
    """Networks are scored by their reconstruction error."""
    return make_fit_job(
        name,
        method,
        X,
        k,
        lambda estimate: jnp.mean((X - estimate) ** 2),
        lambda model: model.reconstruct(X),
        baseline=functools.partial(baseline, X, k),
        baseline_steps=4000,
    )


def make_autoencoder_job(k=64):
    X = make_patches(500_000, 8)
    return make_network_job("`Autoencoder`", jc.Autoencoder(k), X, k, baselines.fit_autoencoder)


def make_lococode_job(k=40):
    X = jnp.asarray(jc.datasets.bars(100_000, 8, key=make_key()).X)
    return make_network_job("`Lococode`", jc.Lococode(k), X, k, baselines.fit_autoencoder)


def make_factor_job(name, method):
    X = jnp.asarray(jc.datasets.independent_factors(100_000, key=make_key()).X)
    return make_network_job(name, method, X, method.n_sources, baselines.fit_nonlinear_factors)


def make_nonlinear_fa_job():
    return make_factor_job("`NonlinearFA`", jc.NonlinearFA(8))


def make_nonlinear_ifa_job():
    return make_factor_job("`NonlinearIFA`", jc.NonlinearIFA(8))


JOB_FACTORIES = [
    make_lasso_job,
    make_omp_job,
    make_vq_job,
    make_nmf_job,
    make_kl_nmf_job,
    make_sparse_nmf_job,
    make_ica_job,
    make_sparse_coding_job,
    make_pca_job,
    make_affine_job,
    make_conic_job,
    make_convex_job,
    make_archetypes_job,
    make_orthonormal_ica_job,
    make_rica_job,
    make_autoencoder_job,
    make_lococode_job,
    make_nonlinear_fa_job,
    make_nonlinear_ifa_job,
]
