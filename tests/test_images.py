import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jaxcode import images

Y, X = np.mgrid[:24, :40]
PICTURE = 0.5 + 0.25 * np.sin(X / 7) + 0.2 * np.cos(Y / 5)
BYTES = np.rint(PICTURE * 255).astype(np.uint8)
WORDS = np.rint(PICTURE * 65535).astype(np.uint16)


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[("a.png", mode) for mode in ("L", "LA", "P", "RGB", "RGBA")],
        *[("a.tif", mode) for mode in ("L", "CMYK", "RGBA", "F")],
        *[("a.jpg", mode) for mode in ("L", "RGB", "CMYK")],
        *[("a.pgm", "L"), ("a.ppm", "RGB"), ("a.bmp", "RGB"), ("a.gif", "L"), ("a.webp", "RGB")],
    ],
)
def test_every_format_gives_the_same_picture(tmp_path, name, mode):
    options = {"quality": 100} if name.endswith(("jpg", "webp")) else {}
    Image.fromarray(BYTES).convert(mode).save(tmp_path / name, **options)
    grey, colour = images.load(tmp_path / name), images.load(tmp_path / name, colour=True)
    assert grey.dtype == colour.dtype == np.float32
    np.testing.assert_allclose(grey, PICTURE, atol=0.015 if options else 0.002)
    np.testing.assert_allclose(colour, np.dstack([grey] * 3), atol=0.005)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *[(name, WORDS) for name in ("a.png", "a.tif", "a.pgm")],
        *[("a.tif", WORDS.astype(dtype)) for dtype in (">u2", "i4", "f4")],
        ("a.tif", PICTURE.astype("f4")),
    ],
)
def test_deep_images_keep_their_precision(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_allclose(images.load(tmp_path / name), PICTURE, atol=1e-5)


@pytest.mark.parametrize("maxval", [15, 255, 1023, 4095, 65535])
def test_pgm_with_any_maxval(tmp_path, maxval):
    values = np.rint(PICTURE * maxval).astype(">u2" if maxval > 255 else "u1")
    header = f"\n# a comment\n40 24\n{maxval}\n"
    (tmp_path / "raw.pgm").write_bytes(f"P5{header}".encode() + values.tobytes())
    (tmp_path / "text.pgm").write_text(f"P2{header}" + " ".join(map(str, values.ravel())))
    for image in images.load_folder(tmp_path):
        np.testing.assert_allclose(image, PICTURE, atol=1 / maxval)


def test_floats_out_of_range_are_scaled_not_clipped(tmp_path):
    Image.fromarray(np.float32([[-0.5, 0.5, 1.5]])).save(tmp_path / "a.tif")
    np.testing.assert_allclose(images.load(tmp_path / "a.tif"), [[0, 0.5, 1]])
    Image.fromarray(np.float32([[0, np.nan]])).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif.*\[0, 1\] is NaN"):
        images.load(tmp_path / "a.tif")


def test_grey_is_luma(tmp_path):
    Image.fromarray(255 * np.eye(3, dtype=np.uint8)[None]).save(tmp_path / "a.png")
    np.testing.assert_allclose(images.load(tmp_path / "a.png"), [[0.299, 0.587, 0.114]], 1e-6)
    np.testing.assert_array_equal(images.load(tmp_path / "a.png", colour=True)[0], np.eye(3))


def test_hidden_pixels_are_white(tmp_path):
    Image.fromarray(np.uint8([[[9, 80, 7, 0], [0, 0, 0, 255]]])).save(tmp_path / "alpha.png")
    Image.fromarray(np.uint8([[9, 0]])).save(tmp_path / "keyed.png", transparency=9)
    Image.fromarray(np.uint16([[900, 0]])).save(tmp_path / "deep.png", transparency=900)
    Image.fromarray(np.uint8([[9, 0]])).convert("P").save(tmp_path / "p.png", transparency=9)
    np.testing.assert_allclose(images.load_folder(tmp_path), [[[1, 0]]] * 4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "values"), [("a.jpg", BYTES), ("a.png", WORDS), ("a.tif", BYTES), ("a.tif", WORDS)]
)
@pytest.mark.parametrize(("tag", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, name, values, tag, turns):
    exif = Image.Exif()
    exif[274] = tag
    Image.fromarray(np.rot90(values, turns)).save(tmp_path / name, exif=exif)
    np.testing.assert_allclose(images.load(tmp_path / name), PICTURE, atol=0.03)
    small = images.load(tmp_path / name, max_side=10)
    np.testing.assert_allclose(small, PICTURE.reshape(6, 4, 10, 4).mean((1, 3)), atol=0.03)
    assert images.load(tmp_path / name, max_side=100).shape == PICTURE.shape


def test_folder_order_and_stray_files(tmp_path):
    names = ["a/1.png", "IMG2.JPG", "img10.TIFF", "img10b/é 1.pgm"]
    for width, name in enumerate([*names, ".cache/1.png", "@eaDir/1.png"], 1):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (width, 2)).save(tmp_path / name)
    for name in ["notes.txt", ".DS_Store", "._IMG2.JPG", "Thumbs.db", "paper.pdf"]:
        (tmp_path / name).write_text("not an image")
    assert [image.shape[1] for image in images.load_folder(tmp_path)] == [1, 2, 3, 4]
    assert [image.shape[1] for image in images.load_folder(tmp_path, max_images=2)] == [1, 3]
    (tmp_path / "phone.HEIC").touch()
    with pytest.warns(UserWarning, match="phone.HEIC"):
        assert len(images.load_folder(tmp_path)) == 4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["bad.png", "bad.jpg", "bad.tif", "bad.pgm"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.7])
def test_damaged_file_is_named(tmp_path, name, kept):
    path = tmp_path / name
    Image.fromarray(BYTES).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=name):
        images.load_folder(tmp_path)


def test_missing_and_empty(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        images.load_folder(tmp_path)
    with pytest.raises(ValueError, match="nowhere.*does not exist"):
        images.load_folder(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="nothing.png"):
        images.load(tmp_path / "nothing.png")


@pytest.mark.parametrize("shape", [(17, 30), (1, 9)])
def test_whiten_is_the_fourier_filter_on_the_mirrored_image(shape):
    image = noise(*shape)
    mirrored = np.pad(image.astype(float), [(0, side) for side in shape], "symmetric")
    f = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, mirrored.shape), indexing="ij"))
    full = np.fft.ifft2(np.fft.fft2(mirrored) * f * np.exp(-((f / 0.3) ** 4))).real
    expected = full[: shape[0], : shape[1]] * np.sqrt(2) / full.std()
    for scale in (1, 1e-30, 1e30):
        white = images.whiten(image * scale, cutoff=0.3, variance=2)
        assert white.dtype == np.float32
        np.testing.assert_allclose(white, expected, atol=1e-5)


def test_whiten_constant_images():
    flat = np.full((13, 21), 0.1, np.float32)
    jittered = np.where(noise(13, 21) > 0.5, flat, np.nextafter(flat, 1))
    for image in (flat, jittered, 0 * flat, flat[:1, :1], np.dstack([flat, 2 * flat, 7 * flat])):
        np.testing.assert_array_equal(images.whiten(image), np.zeros_like(image), strict=True)


def test_whiten_collections_and_colour():
    stack = noise(3, 10, 12)
    each = [images.whiten(image) for image in stack]
    np.testing.assert_array_equal(images.whiten(stack), each)
    np.testing.assert_array_equal(images.whiten(list(stack)), each)
    colour = images.whiten(np.dstack([stack[0], 2 * stack[0], 0 * stack[0]]))
    np.testing.assert_allclose(colour, np.dstack([each[0] * w * 0.6**0.5 for w in (1, 2, 0)]), 1e-4)


def test_sampling_is_uniform_over_valid_positions():
    small, large = np.arange(20).reshape(4, 5), 100 + np.arange(42).reshape(6, 7)
    pictures = [np.zeros((2, 9)), small, np.zeros((3, 3)), large]
    patches = images.sample_patches(pictures, 10_000, (2, 3), key=jax.random.key(0), border=1)
    assert patches.dtype == np.float32
    valid = [small[1:3, 1:4]] + [large[y : y + 2, x : x + 3] for y in (1, 2, 3) for x in (1, 2, 3)]
    seen, counts = np.unique(patches, axis=0, return_counts=True)
    np.testing.assert_array_equal(seen, np.reshape(valid, (10, 6)))
    np.testing.assert_allclose(counts, 1000, atol=120)
    assert 0.05 < np.mean(patches[:500, 0] < 100) < 0.15  # not grouped by image


def test_sampling_keys_stacks_and_colour():
    def draw(pictures, seed):
        return images.sample_patches(pictures, 9, 4, key=jax.random.key(seed), border=0)

    stack = noise(2, 9, 9)
    np.testing.assert_array_equal(draw(stack, 0), draw(list(stack), 0))
    assert not np.array_equal(draw(stack, 0), draw(stack, 1))
    np.testing.assert_array_equal(draw(noise(4, 4, 3), 0)[0], noise(4, 4, 3).ravel())


@pytest.mark.parametrize(
    ("shape", "size", "stride"), [((9, 11), 4, 1), ((9, 11, 3), (4, 3), 3), ((5, 5), 5, 9)]
)
def test_round_trip_is_exact(shape, size, stride):
    image = noise(*shape)
    patches = images.to_patches(image, size, stride=stride)
    np.testing.assert_array_equal(images.from_patches(patches, shape, size, stride=stride), image)


def test_patches_and_their_average_match_a_loop():
    image, patches = noise(6, 8), noise(12, 9)
    windows = [np.s_[y : y + 3, x : x + 3] for y in (0, 2, 3) for x in (0, 2, 4, 5)]
    total, cover = np.zeros((2, 6, 8))
    for window, patch in zip(windows, patches, strict=True):
        total[window] += patch.reshape(3, 3)
        cover[window] += 1

    def cut(image):
        return images.to_patches(image, 3, stride=2)

    def join(patches):
        return images.from_patches(patches, (6, 8), 3, stride=2)

    np.testing.assert_array_equal(jax.jit(cut)(image), [image[w].ravel() for w in windows])
    np.testing.assert_allclose(jax.jit(join)(patches), total / cover, atol=1e-6)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: cut(x).sum()))(image), cover)
    gradient = jax.jit(jax.grad(lambda p: join(p).sum()))(patches)
    np.testing.assert_allclose(gradient, [1 / cover[w].ravel() for w in windows], 1e-6)
    assert cut(image > 0.5).dtype == jnp.bool_
    np.testing.assert_array_equal(join(cut(image > 0.5)), image > 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: images.sample_patches(PICTURE, 5, 20, key=key), "needs 28x28.*24x40"),
        (lambda key: images.sample_patches([], 5, 2, key=key), "images is empty"),
        (lambda key: images.sample_patches([PICTURE, noise(9, 9, 3)], 5, 2, key=key), "mixes"),
        (lambda key: images.sample_patches(PICTURE, 5, 2.5, key=key), "size must"),
        (lambda key: images.sample_patches(PICTURE, 5, 2, key=0), "key must"),
        (lambda key: images.sample_patches("photos", 5, 2, key=key), "images.load"),
        (lambda key: images.whiten(noise(9, 9, 4)), "alpha"),
        (lambda key: images.whiten([[0, np.nan]]), r"NaN.*\[0, 1\]"),
        (lambda key: images.whiten(PICTURE, cutoff=0), "cutoff"),
        (lambda key: images.to_patches(PICTURE, 30), "does not fit"),
        (lambda key: images.to_patches(PICTURE, 3, stride=4), "gaps"),
        (lambda key: images.from_patches(noise(5, 9), (6, 8), 3), r"\(24, 9\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(jax.random.key(0))
