"""What a method gives the fit loop, and the online interface that it gives its users."""

import abc
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxcode.core import arguments, checks, offsets
from jaxcode.core.batches import Data
from jaxcode.core.status import Status
from jaxcode.core.trees import Module, all_finite, cast, compiled, select


class Seed(NamedTuple):
    """The chance behind one start."""

    key: PRNGKeyArray
    shared_key: PRNGKeyArray
    """The same for all restarts."""
    is_first: Bool[Array, ""]
    """Only the first restart may use a start that does not depend on chance."""
    n_samples: Float[Array, ""] | None = None
    """The size of the whole data set, if the caller of `init` gave it."""


class Review(NamedTuple):
    """A learner's verdict after a round of steps."""

    state: Any
    loss: Float[Array, ""]
    """The criterion by which restarts are compared."""
    converged: Bool[Array, ""]


class Frame(Protocol):
    """The coordinates in which a learner works: a pytree that is fixed before the first step."""

    def enter(self, raw: Any, data: Data) -> Data:
        """The data in these coordinates. `raw` is the caller's array, which may be more exact."""
        ...

    def leave(self, model: Any) -> Any:
        """The model of the original data, from the learner's."""
        ...


class Learner(Module):
    """A way to fit a model, in rounds of `period` steps. The loop does everything else."""

    success: ClassVar[Status]
    """What convergence means for this learner."""

    @property
    @abc.abstractmethod
    def defaults(self) -> tuple[float, int]:
        """The default `tol` and `max_steps`."""

    @property
    def period(self) -> int:
        """The steps between two reviews."""
        return 1

    @abc.abstractmethod
    def start(self, data: Data, init: Any, seed: Seed) -> Any:
        """The first state."""

    @abc.abstractmethod
    def step(self, state: Any, data: Data, key: PRNGKeyArray) -> tuple[Any, Float[Array, ""]]:
        """The next state, and the loss met on the way."""

    @abc.abstractmethod
    def review(self, state: Any, data: Data, tol: Array) -> Review:
        """Judge the state."""

    @abc.abstractmethod
    def model(self, state: Any) -> Any:
        """The model so far."""

    def with_restarts(self, restarts: int) -> tuple["Learner", int]:
        """The learner, and the restarts that it leaves to the loop."""
        return self, restarts


class Method(Module):
    """The settings of a way to learn codes. Pass it to `fit`."""

    n_live: Int[Array, ""] | None = eqx.field(default=None, init=False, repr=False)
    """How many of the components take part, if `select` has added idle ones after them."""

    _needs_key: ClassVar[bool] = True
    _takes_sparse: ClassVar[bool] = False

    def init(self, batch: ArrayLike, **options: Any) -> Any:
        """Refused: this method needs all the data at once."""
        raise ValueError(f"{type(self).__name__} has no online form; pass all the data to fit.")

    def step(self, state: Any, batch: ArrayLike, **options: Any) -> Any:
        """Refused, as `init` is."""
        return self.init(batch)

    def _reads_files(self, shape: tuple[int, ...]) -> bool:
        """Whether its learners take `Stored` rows of this shape. If not, a file is loaded."""
        return True

    def _by_chance(self) -> "Method":
        """The method with random starts alone."""
        return self

    def _class_learner(self, data: Data, batch_size: int | None) -> Learner:
        """The learner for one class of a classifier, where the tightest fit may not be the best."""
        return self._learner(data, batch_size)

    def _origin(self, data: Data) -> Float[Array, "1 d"] | None:
        """Where to centre the data for the learners, if shifting it just shifts the model."""
        return None

    def _prepare(self, raw: Any, data: Data, init: Any) -> tuple[Data, Any, Frame]:
        """The data and the start as learners get them, and the frame that they are in."""
        frame = offsets.Shift(self._origin(data))
        init = self._check(data, init, frame.origin)
        return frame.enter(raw, data), init, frame

    def _key(self, key: Any) -> PRNGKeyArray:
        return arguments.key(jax.random.key(0) if key is None and not self._needs_key else key)

    def _label(self, data: Data, labels: Any) -> tuple["Method", Data]:
        """The method and the data, with what they need to know of the labels."""
        if labels is not None:
            raise ValueError(
                f"{type(self).__name__} learns without labels; leave out labels, or wrap it in a "
                "ReconstructionClassifier."
            )
        return self, data

    def _is_valid(self, data: Data) -> Bool[Array, ""]:
        """What `_check` asks of the values, for a trace, where it cannot see them."""
        return data.is_valid()

    @abc.abstractmethod
    def _learner(self, data: Data, batch_size: int | None) -> Learner:
        """The learner for data of this shape."""

    @abc.abstractmethod
    def _check(self, data: Data, init: Any, origin: Array | None) -> Any:
        """Refuse data or a start that the method cannot take, and return the start as arrays."""


class OnlineState(NamedTuple):
    """The state of `init` and `step`: a pytree of arrays."""

    learned: Any
    key: Int[Array, " 2"]
    """Raw key data, which any checkpoint library can store."""
    features: Float[Array, "0 d"]
    """Empty; it records the width and type of the data."""
    frame: Frame


class OnlineMethod(Method):
    """A method that can also learn from one batch at a time, inside someone else's loop."""

    def init(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        batch: ArrayLike,
        *,
        key: PRNGKeyArray | None = None,
        mask: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        init: Any = None,
        n_samples: int | None = None,
    ) -> OnlineState:
        """A first state. The batch sets the starting point and the data-dependent defaults.

        `n_samples`, the size of the whole data set, matters only to methods that count evidence.
        """
        data = checks.data(batch, mask, weights)
        if n_samples is not None:
            n_samples = arguments.number(n_samples, "n_samples", positive=True)
        key, features = self._key(key), np.zeros((0, data.X.shape[1]), data.X.dtype)
        return _init(self, *self._prepare(batch, data, init), key, features, n_samples)

    def step(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        state: OnlineState,
        batch: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> tuple[OnlineState, Float[Array, ""]]:
        """Learn from fresh rows, of any count. Returns the new state and the batch's loss.

        Under a trace, a bad batch leaves the state as it was, and its loss is NaN.
        """
        data, _ = checks.samples(batch, mask, state.features, weights)
        self._check(data, None, None)
        return _step(self, state, state.frame.enter(batch, data))

    def model(self, state: OnlineState) -> Any:
        """The model learned so far."""
        return _model(self, state)

    @abc.abstractmethod
    def _start(self, data: Data, init: Any, seed: Seed) -> Any:
        """What has been learned before any step."""

    @abc.abstractmethod
    def _update(
        self, learned: Any, batch: Data, rate: Array | None, key: PRNGKeyArray
    ) -> tuple[Any, Float[Array, ""]]:
        """One step, shortened by `rate`; if that is None, by the method's own schedule."""

    @abc.abstractmethod
    def _evaluate(self, learned: Any, batch: Data) -> Float[Array, ""]:
        """The loss on a batch."""

    @abc.abstractmethod
    def _model(self, learned: Any) -> Any:
        """The model, with its components in their fixed order and sign."""


@compiled
def _init(
    method: OnlineMethod,
    data: Data,
    init: Any,
    frame: Frame,
    key: PRNGKeyArray,
    features: Any,
    n_samples: Any,
) -> OnlineState:
    method, init, n_samples = cast((method, init, n_samples), data.X.dtype)
    key, subkey = jax.random.split(key)
    learned = method._start(data, init, Seed(subkey, subkey, jnp.array(True), n_samples))
    return OnlineState(learned, jax.random.key_data(key), features, frame)


@compiled
def _step(method: OnlineMethod, state: OnlineState, data: Data) -> tuple[OnlineState, Array]:
    method, data = cast((method, data), state.features.dtype)
    key, subkey = jax.random.split(jax.random.wrap_key_data(state.key))
    learned, loss = method._update(state.learned, data, None, subkey)
    good = method._is_valid(data) & all_finite((learned, loss))
    moved = state._replace(learned=learned, key=jax.random.key_data(key))
    return select(good, moved, state), jnp.where(good, loss, jnp.nan)


@compiled
def _model(method: OnlineMethod, state: OnlineState) -> Any:
    return state.frame.leave(method._model(state.learned))
