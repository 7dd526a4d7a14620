"""Describing image atoms by the Gabor functions that fit them best.

    g = exp(−u² / 2σ_u² − v² / 2σ_v²) (a cos 2πfu + b sin 2πfu)

with u across the stripes and v along them, from the centre (y, x). A row of parameters is
(y, x, θ, f, log σ_u, log σ_v, a, b), where θ is the direction of u.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcode.metrics._inputs import Components, component_rows, peak_scaled, tile_shape

_MAX_STEPS = 60
_CHUNK_PIXELS = 2**14  # of atoms fitted together, to keep their Jacobians in the cache


class GaborFit(NamedTuple):
    """One entry an atom. A constant atom has `r2` 0, and NaN in the other fields.

    Attributes:
        position: the centre as (row, column), in pixels.
        orientation: the direction across the stripes, in radians in [0, π): 0 for vertical
            stripes, growing from the column axis towards the row axis.
        frequency: in cycles a pixel.
        bandwidth: the full width of the frequency band at half amplitude, in octaves; infinite
            for a blob, whose band reaches zero.
        aspect_ratio: the envelope's length along the stripes over its width across them.
        r2: the share of the atom's variance that the fit explains, from 0 to 1.
    """

    position: Float[np.ndarray, "k 2"]
    orientation: Float[np.ndarray, " k"]
    frequency: Float[np.ndarray, " k"]
    bandwidth: Float[np.ndarray, " k"]
    aspect_ratio: Float[np.ndarray, " k"]
    r2: Float[np.ndarray, " k"]


def gabor_fit(components: Components, shape: int | Sequence[int] | None = None) -> GaborFit:
    """Fit a Gabor function to each atom by least squares, starting from its spectral peak.

    `shape` is an atom's (height, width), needed unless it is square. A colour atom is fitted
    along its main direction in colour space.
    """
    rows = peak_scaled(component_rows(components, "components"))
    height, width, channels = tile_shape(rows.shape[1], shape)
    if min(height, width) < 3:
        raise ValueError(f"A Gabor fit needs a shape of 3x3 or more, got {height}x{width}.")
    if channels == 3:
        pixels = rows.reshape(len(rows), -1, 3)
        rows = np.einsum("kpc,kc->kp", pixels, np.linalg.eigh(pixels.mT @ pixels)[1][..., -1])

    params, r2 = np.full((len(rows), 8), np.nan), np.zeros(len(rows))
    varied = np.flatnonzero(np.ptp(rows, axis=1) > 0)
    chunk = max(1, _CHUNK_PIXELS // rows.shape[1])
    for start in range(0, len(varied), chunk):
        index = varied[start : start + chunk]
        params[index], error = _fit(rows[index].reshape(-1, height, width))
        r2[index] = np.maximum(1 - error / (rows.shape[1] * rows[index].var(axis=1)), 0)

    theta, f, log_across, log_along = params[:, 2:6].T
    half_band = math.sqrt(2 * math.log(2)) / (2 * np.pi * np.exp(log_across))
    with np.errstate(divide="ignore"):
        bandwidth = np.log2((f + half_band) / np.maximum(f - half_band, 0))
    orientation = theta % np.pi % np.pi  # the first can round up to π
    return GaborFit(params[:, :2], orientation, f, bandwidth, np.exp(log_along - log_across), r2)


def _fit(atoms: Float[np.ndarray, "k h w"]) -> tuple[np.ndarray, np.ndarray]:
    """Each atom's best parameters over the starts, and their squared error."""
    k, height, width = atoms.shape
    starts = _starts(atoms)
    targets = np.tile(atoms.reshape(k, -1), (len(starts), 1))
    params, error = _least_squares(np.concatenate(starts), targets, (height, width))
    best = error.reshape(-1, k).argmin(axis=0) * k + np.arange(k)
    return params[best], error[best]


def _starts(atoms: Float[np.ndarray, "k h w"]) -> list[np.ndarray]:
    k, height, width = atoms.shape
    padded = (4 * height, 4 * width)
    spectrum = np.abs(np.fft.rfft2(atoms, padded)).reshape(k, -1)
    fy, fx = np.meshgrid(np.fft.fftfreq(padded[0]), np.fft.rfftfreq(padded[1]), indexing="ij")
    radius, angle = np.hypot(fy, fx).ravel(), np.arctan2(fy, fx).ravel()
    y, x = np.indices((height, width)).reshape(2, 1, -1)
    flat = atoms.reshape(k, -1)

    starts = []
    # A broadband atom can peak at zero frequency, which has no direction, so the second start
    # favours high frequencies. It also weights the strongest pixels, for small atoms in noise.
    for peak, power in ((spectrum.argmax(axis=1), 2), ((spectrum * radius).argmax(axis=1), 6)):
        theta, f = angle[peak, None], np.maximum(radius[peak, None], 1 / max(padded))
        weight = flat**power / np.sum(flat**power, axis=1, keepdims=True)
        y0, x0 = (np.sum(weight * axis, axis=1, keepdims=True) for axis in (y, x))
        u, v = _rotate(y - y0, x - x0, theta)
        # A Gaussian raised to a power has its variance divided by that power.
        log_sigmas = [
            np.log(np.maximum(power * np.sum(weight * t**2, axis=1, keepdims=True), 0.5)) / 2
            for t in (u, v)
        ]
        params = np.hstack([y0, x0, theta, f, *log_sigmas, np.zeros((k, 2))])
        params = np.clip(params, *_bounds(params, (height, width)))
        waves = _gabor(params, (height, width))[1][:, 6:]
        params[:, 6:] = (np.linalg.pinv(waves.mT, 1e-3) @ flat[..., None])[..., 0]
        starts.append(params)
    return starts


def _rotate(dy: np.ndarray, dx: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return dx * np.cos(theta) + dy * np.sin(theta), dy * np.cos(theta) - dx * np.sin(theta)


def _gabor(
    params: Float[np.ndarray, "k 8"], shape: tuple[int, int]
) -> tuple[Float[np.ndarray, "k d"], Float[np.ndarray, "k 8 d"]]:
    """Gabor functions on the pixel grid, and their derivatives in the parameters."""
    y0, x0, theta, f, log_across, log_along, a, b = params.T[..., None]
    y, x = np.indices(shape).reshape(2, 1, -1)
    u, v = _rotate(y - y0, x - x0, theta)
    pull_u, pull_v = u * np.exp(-2 * log_across), v * np.exp(-2 * log_along)
    envelope = np.exp(-np.minimum(u * pull_u + v * pull_v, 200) / 2)  # denormals are slow
    phase = 2 * np.pi * f * u
    even, odd = envelope * np.cos(phase), envelope * np.sin(phase)
    g, d_phase = a * even + b * odd, b * even - a * odd
    d_u, d_v = 2 * np.pi * f * d_phase - g * pull_u, -g * pull_v
    d_x, d_y = _rotate(-d_v, -d_u, -theta)
    d_theta, d_f = d_u * v - d_v * u, 2 * np.pi * u * d_phase
    return g, np.stack([d_y, d_x, d_theta, d_f, g * u * pull_u, g * v * pull_v, even, odd], axis=1)


def _bounds(params: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Keep the centre on the patch, the envelope resolvable, and the stripes from aliasing."""
    narrow, wide = math.log(0.3), math.log(2 * max(shape))
    low = np.array([-0.5, -0.5, -np.inf, 1e-3, narrow, narrow, -np.inf, -np.inf])
    high = np.full_like(params, np.inf)
    high[:, :2], high[:, 4:6] = np.subtract(shape, 0.5), wide
    high[:, 3] = 0.5 / np.maximum(np.abs(np.cos(params[:, 2])), np.abs(np.sin(params[:, 2])))
    return low, high


def _least_squares(
    params: np.ndarray, targets: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Bounded Levenberg-Marquardt on all rows at once: SciPy's spends its time on overhead."""

    def linearise(params: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        g, jacobian = _gabor(params, shape)
        residual = targets - g
        descent = (jacobian @ residual[..., None])[..., 0]
        return np.sum(residual**2, axis=1), descent, jacobian @ jacobian.mT

    error, descent, curvature = linearise(params, targets)
    damping = np.full(len(params), 1e-2)
    live = np.arange(len(params))
    for _ in range(_MAX_STEPS):
        now, push = params[live], descent[live]
        low, high = _bounds(now, shape)
        free = ~(((now <= low) & (push < 0)) | ((now >= high) & (push > 0)))
        system = curvature[live] * (free[:, :, None] & free[:, None, :])
        scale = np.diagonal(curvature[live], axis1=1, axis2=2)
        scale = scale + 1e-6 * scale.max(axis=1, keepdims=True)
        system += (damping[live, None] * scale)[..., None] * np.eye(8)
        trial = now + np.linalg.solve(system, (push * free)[..., None])[..., 0]
        trial = np.clip(trial, *_bounds(trial, shape))

        new_error, new_descent, new_curvature = linearise(trial, targets[live])
        better = new_error < error[live]
        settled = np.abs(new_error - error[live]) <= 1e-6 * error[live]
        moved = live[better]
        params[moved], error[moved] = trial[better], new_error[better]
        descent[moved], curvature[moved] = new_descent[better], new_curvature[better]
        damping[live] = np.maximum(damping[live] * np.where(better, 1 / 3, 5), 1e-9)
        live = live[~settled & (damping[live] < 1e6)]
        if not len(live):
            break
    return params, error
