"""What the speed table times: each method, its three data sets, and its peers."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable

import jax
import numpy as np
import spams
from scipy.sparse import issparse
from sklearn import cluster, datasets, decomposition, neural_network

import jaxcode as jc

CORES = os.cpu_count()
KEY = jax.random.key(8)
SIZES = "small", "medium", "large"


@functools.cache
def pictures(size):
    """scikit-learn's digits, and colour patches of its two photographs; with a code size."""
    if size == "small":
        return np.float32(datasets.load_digits().data / 16), 8
    n, side, k = {"medium": (15_000, 6, 16), "large": (60_000, 8, 32)}[size]
    photos = [np.float32(photo / 255) for photo in datasets.load_sample_images().images]
    return jc.images.sample_patches(photos, n, side, key=KEY), k


def details(size):
    """The same rows less their own means, at unit variance, with four times the atoms."""
    X, k = pictures(size)
    X = X - X.mean(axis=1, keepdims=True)
    return X / X.std(), 4 * k


def bars(size):
    n, side = {"small": (500, 5), "medium": (5000, 6), "large": (100_000, 8)}[size]
    return np.asarray(jc.datasets.bars(n, side, key=KEY).X), 5 * side


def factors(size):
    n = {"small": 300, "medium": 1500, "large": 20_000}[size]
    return np.asarray(jc.datasets.independent_factors(n, key=KEY).X), 8


def dense(codes):
    return codes.T.toarray() if issparse(codes) else codes


def loss(model, X):
    return float(model.loss(X))


def with_atoms(model, atoms):
    return jc.Dictionary(np.float32(atoms), model.penalty, beta=model.beta)


def objective(model, X, Z, mask):
    """What a dictionary's encoders minimise."""
    Z = np.eye(len(model.components))[Z] if Z.ndim == 1 else Z
    Z, atoms, penalty = np.float32(dense(Z)), model.components, model.penalty
    if not isinstance(penalty, jc.penalties.L1):  # rounding may break a constraint
        penalty = jc.penalties.L1(0)
    return float(jc.losses.sparse_coding(X, Z, atoms, penalty, loss=model.beta, mask=mask))


def stationarity(sources):
    """The largest entry of the log cosh contrast's gradient in a rotation."""
    y = np.asarray(sources, np.float64)
    y = (y - y.mean(axis=0)) / y.std(axis=0)
    g = np.tanh(y)
    coupling = g.T @ y / len(y)
    coupling *= np.sign(1 - np.mean(g**2, axis=0) - np.diag(coupling))[:, None]
    return np.abs(coupling - coupling.T).max() / 2


def squared_error(X, estimate):
    return float(np.mean(np.square(X - estimate), dtype=float))


@contextlib.contextmanager
def silence():
    """SPAMS prints from C++."""
    saved = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    yield
    os.dup2(saved, 1)
    os.close(saved)


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable
    """From a code size to the method."""
    data: Callable = pictures
    masks: bool = True
    peer: str = ""
    fit: Callable | None = None
    """The peer's fit, from the rows, the code size and our model, whose penalty it may read."""
    score: Callable = loss
    """How good our model is on the rows. Lower is better."""
    peer_score: Callable = lambda peer, model, X: loss(with_atoms(model, peer.components_), X)
    encoders: Callable = lambda peer, model, X, mask: {}
    """The peers' calls that encode these rows."""
    fit_sizes: tuple = SIZES
    """The sizes that the peer can fit in minutes."""
    batch: Callable = lambda n: n
    """How many of `n` rows a step takes."""


def transform(peer, model, X, mask):
    return {} if mask is not None else {"`transform`": functools.partial(peer.transform, X)}


def lasso(peer, model, X, mask):
    options = {"numThreads": CORES, "D": np.asarray(model.components).T}
    if isinstance(model.penalty, jc.penalties.L1):
        options["lambda1"] = float(model.penalty.weight)
    else:
        options |= {"lambda1": 0, "pos": True}
    if mask is None:
        return {"`spams.lasso`": functools.partial(spams.lasso, X.T, **options)}
    # It scales the weight by each row's share of observed entries, which here is the same for all.
    options["lambda1"] /= mask.mean()
    return {"`spams.lassoMask`": functools.partial(spams.lassoMask, X.T, B=mask.T, **options)}


def simplex(peer, model, X, mask):
    # In float32 its active sets cycle, and it takes hundreds of times as long.
    arrays = np.float64(X).T, np.float64(model.components).T
    call = functools.partial(spams.decompSimplex, *arrays, computeXtX=True, numThreads=CORES)
    return {} if mask is not None else {"`spams.decompSimplex`": call}


def on_our_atoms(name, method, field="components_"):
    def encoders(peer, model, X, mask):
        if mask is not None:
            return {}
        setattr(peer, field, np.array(model.components))
        return {name: functools.partial(getattr(peer, method), X)}

    return encoders


def train_dl(X, k, model):
    """One pass over the rows, or 100 batches if that is more."""
    options = {"lambda1": float(model.penalty.weight), "numThreads": CORES, "verbose": False}
    return spams.trainDL(X.T, K=k, batchsize=256, iter=max(len(X) // 256, 100), **options).T


def spams_archetypes(X, k, model=None):
    with silence():
        return spams.archetypalAnalysis(np.asfortranarray(X.T, float), k, numThreads=CORES).T


def fast_ica(X, k, model):
    # Its quicker whitening gives NaN on the digits, which have constant pixels.
    solver = "svd" if X is pictures("small")[0] else "eigh"
    return decomposition.FastICA(k, whiten_solver=solver, random_state=0).fit(X)


def atoms_score(atoms, model, X):
    return loss(with_atoms(model, atoms), X)


def reconstruction_case(make, peer, fit, rebuild, **traits):
    return Case(
        make,
        peer=peer,
        fit=fit,
        score=lambda model, X: squared_error(X, model.reconstruct(X)),
        peer_score=lambda peer, model, X: squared_error(X, rebuild(peer, X)),
        **traits,
    )


def pca_case(make, fewer):
    return reconstruction_case(
        make,
        "`PCA`",
        lambda X, k, model: decomposition.PCA(k - fewer).fit(X),
        lambda peer, X: peer.inverse_transform(peer.transform(X)),
        encoders=transform,
    )


def nmf_case(make, encoders, **options):
    return Case(
        make,
        peer="`NMF`",
        fit=lambda X, k, model: decomposition.NMF(k, random_state=0, **options).fit(X),
        encoders=encoders,
    )


CASES = {
    "sparse_coding": Case(
        jc.SparseCoding,
        details,
        peer="`spams.trainDL`",
        fit=train_dl,
        peer_score=atoms_score,
        encoders=lasso,
        batch=lambda n: 256 if n < 60_000 else 512,
    ),
    "vq": Case(
        jc.VQ,
        peer="`KMeans`",
        fit=lambda X, k, model: cluster.KMeans(k, random_state=0).fit(X),
        peer_score=lambda peer, model, X: atoms_score(peer.cluster_centers_, model, X),
        encoders=on_our_atoms("`predict`", "predict", "cluster_centers_"),
    ),
    "affine": pca_case(jc.Affine, 1),
    "convex": Case(jc.Convex, encoders=simplex),
    "archetypes": Case(
        jc.Archetypes,
        peer="`spams.archetypalAnalysis`",
        fit=spams_archetypes,
        peer_score=atoms_score,
        encoders=simplex,
        fit_sizes=SIZES[:2],
    ),
    "conic": nmf_case(jc.Conic, lasso),
    "nmf": nmf_case(jc.NMF, lasso),
    "kl_nmf": nmf_case(
        lambda k: jc.NMF(k, "kl"),
        on_our_atoms("`transform`", "transform"),
        solver="mu",
        beta_loss=1,
    ),
    "pca": pca_case(jc.PCA, 0),
    "ica": Case(
        jc.ICA,
        masks=False,
        peer="`FastICA`",
        fit=fast_ica,
        score=lambda model, X: stationarity(model.encode(X)),
        peer_score=lambda peer, model, X: stationarity(peer.transform(X)),
        encoders=transform,
    ),
    "orthonormal_ica": Case(lambda k: jc.OrthonormalICA(k, n_dimensions=k), masks=False),
    "rica": Case(lambda k: jc.RICA(2 * k, n_dimensions=k), masks=False),
    "autoencoder": reconstruction_case(
        jc.Autoencoder,
        "`MLPRegressor`",
        lambda X, k, _: neural_network.MLPRegressor(
            hidden_layer_sizes=(k,), activation="logistic", random_state=0
        ).fit(X, X),
        lambda peer, X: peer.predict(X),
        masks=False,
        batch=lambda n: 64,
    ),
    "lococode": Case(jc.Lococode, bars, masks=False, batch=lambda n: 64),
    "nonlinear_fa": Case(jc.NonlinearFA, factors, batch=lambda n: n if n <= 5000 else 512),
    "nonlinear_ifa": Case(jc.NonlinearIFA, factors, batch=lambda n: n if n <= 5000 else 512),
}
