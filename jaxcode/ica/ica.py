"""Independent component analysis."""

import equinox as eqx

from jaxcode.core import arguments, checks
from jaxcode.core.batches import Data
from jaxcode.core.method import Learner
from jaxcode.ica.fastica import FastICA
from jaxcode.ica.objectives import GAUSSIAN_VALUE
from jaxcode.ica.picard import FreePicard, OrthogonalPicard
from jaxcode.ica.whitened import WhitenedMethod


class ICA(WhitenedMethod):
    """Find independent sources `z` of unit variance with `x = z components + mean`.

    On whitened data it minimises the mean of `Σ sign · G(z)`. Each source takes its own sign, so
    sub- and super-Gaussian sources separate together.

    Args:
        n_components: how many principal directions to unmix; by default, the numerical rank.
        solver: `"picard"`, or `"fastica"`, which needs more steps on real recordings.
        contrast: `G`: `"logcosh"`, `"exp"` (`−exp(−z²/2)`) or `"cube"` (`−z⁴/4`).
        orthogonal: whether the sources must be uncorrelated. If not, Picard maximises the
            likelihood of extended Infomax.
    """

    solver: str = eqx.field(static=True)
    contrast: str = eqx.field(static=True)
    orthogonal: bool = eqx.field(static=True)

    def __init__(
        self,
        n_components: int | None = None,
        *,
        solver: str = "picard",
        contrast: str = "logcosh",
        orthogonal: bool = True,
    ):
        self.n_components = arguments.optional_count(n_components, "n_components")
        self.solver = arguments.choice(solver, "solver", ("picard", "fastica"))
        self.contrast = arguments.choice(contrast, "contrast", tuple(GAUSSIAN_VALUE))
        self.orthogonal = bool(orthogonal)
        if not orthogonal and (solver, contrast) != ("picard", "logcosh"):
            raise ValueError("orthogonal=False needs solver='picard' and contrast='logcosh'.")

    def _dimensions(self) -> tuple[int | None, int]:
        return self.n_components, self.n_components or 1

    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        checks.whole_batch(batch_size, data, self)
        if self.solver == "fastica":
            return FastICA(self.contrast)
        return (OrthogonalPicard if self.orthogonal else FreePicard)(self.contrast)
