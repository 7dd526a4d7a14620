import json

import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_identical

import jaxcode as jc
from jaxcode import penalties as p

ATOMS = jnp.arange(12.0).reshape(4, 3)
MODEL = jc.Dictionary(ATOMS, p.L1(0.5, nonnegative=True))


class L1(p.SmoothPenalty):
    """A user's penalty that happens to share a name with one of the library's."""

    weight: float
    shape: tuple

    def value(self, z):
        return self.weight * jnp.sum(z**2)


@pytest.fixture
def path(tmp_path):
    jc.save(tmp_path / "model", MODEL)
    return tmp_path / "model"


@pytest.mark.parametrize(
    "penalty",
    [
        *(p.L1(0.1), p.Log(0.1, 2), p.Welsch(0.1, 2), p.ElasticNet(0.1, 2), p.GroupL1(0.1, 2)),
        *(p.TopK(2), p.NonNegative(), p.Simplex(), p.SumToOne(), p.OneHot()),
    ],
)
def test_every_penalty_round_trips(path, penalty):
    jc.save(path, jc.Dictionary(ATOMS, penalty))
    assert_identical(jc.load(path), jc.Dictionary(ATOMS, penalty))
    assert [file.name for file in path.parent.iterdir()] == ["model"]


def test_a_users_penalty_loads_through_custom(path):
    model = jc.Dictionary(ATOMS, L1(0.25, (1, "a")))
    jc.save(path, model)
    with pytest.raises(ValueError, match=r"pass custom=\[L1\]"):
        jc.load(path)
    for custom in ([L1], {"L1": L1}):
        assert_identical(jc.load(path, custom=custom), model)


def test_float64_survives_a_process_without_x64(path):
    jc.save(path, jc.Dictionary(np.full((2, 2), np.pi), p.TopK(1)))
    assert jc.load(path).components[0, 0] == np.pi


def test_damage_anywhere_is_reported_or_harmless(path):
    whole = path.read_bytes()
    cut = [whole[:size] for size in range(0, len(whole), 97)]
    flipped = [whole[:i] + bytes([whole[i] ^ 255]) + whole[i + 1 :] for i in range(len(whole))]
    messages = []
    for content in cut + flipped:
        path.write_bytes(content)
        try:
            assert_identical(jc.load(path), MODEL)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > len(whole) / 2
    assert all("is damaged" in message for message in messages)


def test_other_files_and_newer_versions_are_refused(path):
    arrays = dict(np.load(path))
    description = json.loads(str(arrays["description"])) | {"version": 99}
    np.savez(path.with_suffix(".npz"), **arrays | {"description": json.dumps(description)})
    with pytest.raises(ValueError, match="version 99.*upgrade jaxcode"):
        jc.load(path.with_suffix(".npz"))
    np.save(path.with_suffix(".npy"), ATOMS)
    with pytest.raises(ValueError, match="not a saved jaxcode model"):
        jc.load(path.with_suffix(".npy"))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def disk_full(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="No space"):
        jc.save(path, jc.Dictionary(2 * ATOMS, p.TopK(1)))
    assert_identical(jc.load(path), MODEL)
    assert [file.name for file in path.parent.iterdir()] == ["model"]
    with pytest.raises(ValueError, match=r"save\(path, fit.model\)"):
        jc.save(MODEL, path)
