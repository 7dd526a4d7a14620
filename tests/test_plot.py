from types import SimpleNamespace

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from jaxcode import plot


@pytest.fixture
def ax():
    return Figure(figsize=(3, 3), dpi=30).subplots()


def mosaic(ax):
    return np.asarray(ax.images[-1].get_array())


def test_signed_tiles_are_symmetric_about_zero(ax):
    model = SimpleNamespace(
        components=jnp.array([[2e-9, -1e-9, 0, 0], [0, 0, 0, 0], [0, 0, -4, 2]])
    )
    assert plot.atoms(model, ax=ax) is ax
    assert mosaic(ax).shape == (7, 7)
    np.testing.assert_allclose(mosaic(ax)[1:3, 1:3], [[1, 0.25], [0.5, 0.5]])
    np.testing.assert_allclose(mosaic(ax)[1:3, 4:6], 0.5)
    np.testing.assert_allclose(mosaic(ax)[4:6, 1:3], [[0.5, 0.5], [0, 0.75]])


def test_nonnegative_oblong_and_colour_tiles(ax):
    plot.atoms([[0, 1, 2, 4, 4, 4]] * 3, (2, 3), ax=ax, columns=3)
    assert mosaic(ax).shape == (4, 13)
    np.testing.assert_allclose(mosaic(ax)[1:3, 5:8], [[0, 0.25, 0.5], [1, 1, 1]])
    plot.atoms([[7, 0, 0] * 4], ax=ax)
    np.testing.assert_allclose(mosaic(ax)[1:3, 1:3], np.tile([1, 0, 0], (2, 2, 1)))


@pytest.mark.parametrize(
    ("fits", "curves"),
    [
        (SimpleNamespace(history=np.array([3, 2, np.nan])), [[3, 2]]),
        (SimpleNamespace(history=np.array([[3, 2], [1, np.nan]])), [[3, 2], [1]]),
        ([SimpleNamespace(history=[3, 2]), np.array([5, 4, 1])], [[3, 2], [5, 4, 1]]),
        ([3.0, np.float32(2)], [[3, 2]]),
        (np.full(2, np.nan), [[]]),
    ],
)
def test_history_takes_fits_and_arrays(ax, fits, curves):
    plot.history(fits, ax=ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == curves


def test_text_stays_literal(ax):
    labels = ["_first", r"$\nonsense{$"]
    for label in labels:
        plot.history([2, 1], ax=ax, labels=label)
    plot.atoms(np.eye(4), ax=ax, title=labels[1])
    ax.figure.draw_without_rendering()  # raises if the text is parsed
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels
    assert ax.get_title() == labels[1]


def test_new_axes_leave_settings_alone():
    matplotlib.use("agg")
    before = dict(matplotlib.rcParams)
    first, second = plot.atoms(np.eye(4)), plot.history([2, 1])
    assert first.figure is not second.figure
    assert dict(matplotlib.rcParams) == before
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.atoms(np.ones((2, 10))), "Pass shape"),
        (lambda: plot.atoms(np.eye(4), columns=0), "columns"),
        (lambda: plot.atoms(SimpleNamespace(model=None)), "fit.model"),
        (lambda: plot.history([]), "empty"),
        (lambda: plot.history("fit"), "fits must"),
        (lambda: plot.history([2, 1], labels=["a", "b"]), "labels has 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_signals_are_stacked_from_the_top_in_seconds(ax):
    labels = ["_Fz", r"$\nonsense{$"]
    plot.signals([[1, 5e6], [-1, 5e6], [0, 5e6]], 2, ax=ax, labels=labels)
    ax.figure.draw_without_rendering()
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0.48, -0.48, 0], [-1, -1, -1]]
    assert ax.lines[0].get_xdata().tolist() == [0, 0.5, 1]
    assert [text.get_text() for text in ax.get_yticklabels()] == labels
    with pytest.raises(ValueError, match="transpose"):
        plot.signals(np.eye(2, 1000))


def test_scatter_matches_order_and_sign(ax):
    true = np.random.default_rng(0).normal(size=(50, 2))
    plot.scatter(-3 * true[:, ::-1], true, ax=ax)
    assert [np.corrcoef(*line.get_data())[0, 1] for line in ax.lines] == pytest.approx([1, 1])


def test_hinton_areas_and_colours(ax):
    plot.hinton([[4, -1], [0, 0]], (1, 2), ax=ax)
    squares = ax.collections[1]
    sides = [np.ptp(path.vertices[:, 0]) for path in squares.get_paths()]
    assert sides == pytest.approx([0.9, 0.45, 0, 0])
    assert squares.get_facecolor()[:2, 0].tolist() == [1, 0]
