"""Every form that data comes in, and the preprocessing of photos."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from tvmprec import Error, Images
from tvmprec.data.samples import samples
from tvmprec.runtime.info import TensorInfo

X = TensorInfo("x", "float32", (2, 3))
IDS = TensorInfo("ids", "int32", (2,))
ROWS = np.arange(18, dtype="float32").reshape(6, 3)
BATCHES = ROWS.reshape(3, 2, 3)


def read(data, *inputs):
    """Each input, stacked over the samples."""
    found = list(samples(data, inputs))
    stacks = [np.stack([sample[tensor.name] for sample in found]) for tensor in inputs]
    assert [(s.dtype, s.shape[1:]) for s in stacks] == [(t.dtype, t.shape) for t in inputs]
    return stacks if len(stacks) > 1 else stacks[0]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "array",
    [ROWS, BATCHES, np.asfortranarray(ROWS), ROWS.astype(">f8"), ROWS.astype("float16")],
    ids=["rows", "stack", "column-major", "big-endian doubles", "halves"],
)
def test_npz_is_cut_into_samples(save, array, tmp_path):
    labels = np.array(["cat", None], object)
    save(tmp_path / "data.npz", x=array, ids=np.arange(6), label=labels)
    x, ids = read(tmp_path / "data.npz", X, IDS)
    assert np.array_equal(x, BATCHES)
    assert ids.tolist() == [[0, 1], [2, 3], [4, 5]]


def test_an_unnamed_array_feeds_the_only_input(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    np.savez(tmp_path / "b.npz", ROWS)
    for path in tmp_path.iterdir():
        assert np.array_equal(read(str(path), X), BATCHES)
        with pytest.raises(Error, match=r"unnamed.*'x', 'ids'"):
            read(path, X, IDS)


def test_an_npy_whose_numbers_look_like_the_end_of_an_archive(tmp_path):
    array = np.frombuffer(b"PK\x05\x06" + bytes(20), "float32").reshape(2, 3)
    np.save(tmp_path / "a.npy", array)
    assert np.array_equal(read(tmp_path / "a.npy", X), [array])


def test_folder_of_samples_is_read_in_the_order_of_its_numbers(tmp_path):
    np.save(tmp_path / "s9.npy", BATCHES[0])
    np.savez(tmp_path / "s10.npz", x=BATCHES[1:], label=[1, 2])
    for stray in ("notes.txt", "._s9.npy"):
        (tmp_path / stray).write_text("stray")
    (tmp_path / "more").mkdir()
    with pytest.warns(UserWarning, match=r"Skipping 'more', 'notes\.txt' in"):
        assert np.array_equal(read(tmp_path, X), BATCHES)


def test_data_in_memory(tmp_path):
    np.savez(tmp_path / "data.npz", x=ROWS)
    with np.load(tmp_path / "data.npz") as archive:
        generated = ({"x": batch.tolist(), "label": "cat"} for batch in BATCHES)
        for data in ({"x": ROWS}, [{"x": ROWS[:2]}, {"x": ROWS[2:]}], generated, archive):
            assert np.array_equal(read(data, X), BATCHES)


def test_scalars_a_missing_batch_axis_and_an_input_named_label(tmp_path):
    label, row = TensorInfo("label", "int64", ()), TensorInfo("row", "float32", (1, 3))
    for arrays in ({"label": 7, "row": ROWS[0]}, {"label": [7, 8], "row": ROWS[:2]}):
        np.savez(tmp_path / "data.npz", **arrays)
        for data in (arrays, tmp_path / "data.npz"):
            labels, rows = read(data, label, row)
            assert np.array_equal(labels, np.ravel(arrays["label"]))
            assert np.array_equal(rows.ravel(), arrays["row"].ravel())


def test_a_file_is_never_held_whole(tmp_path):
    np.savez_compressed(tmp_path / "data.npz", x=np.zeros((400, 10_000), "float32"))
    tracemalloc.start()
    count = sum(1 for _ in samples(tmp_path / "data.npz", [TensorInfo("x", "float32", (10_000,))]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 400
    assert peak < 2e6


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ROWS, "id": np.arange(6)}, "'id'.*'x', 'ids'"),
        ({"x": ROWS.T, "ids": np.arange(6)}, "3x6.*2x3"),
        ({"x": ROWS[:5], "ids": np.arange(6)}, "5 rows.*batches of 2"),
        ({"x": ROWS, "ids": np.arange(4)}, "3 of 'x', 2 of 'ids'"),
        ({"x": ROWS.astype("uint8"), "ids": np.arange(6)}, "'x'.*uint8.*float32"),
        ({"x": ROWS, "ids": np.arange(6) << 32}, "'ids'.*int64.*int32"),
        ({"x": ROWS.astype(object), "ids": np.arange(6)}, "object"),
    ],
)
def test_wrong_arrays_are_refused_with_their_source(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(Error, match=rf"data\.npz.*{message}"):
        read(tmp_path / "data.npz", X, IDS)
    with pytest.raises(Error, match=f"Sample 1.*{message}"):
        read([{"x": ROWS, "ids": np.arange(6)}, arrays], X, IDS)


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
@pytest.mark.parametrize("kept", [0, 3, 40, -5])
def test_a_truncated_file_is_refused(name, save, kept, tmp_path):
    save(path := tmp_path / name, ROWS)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(Error, match=f"{name}.*truncated"):
        read(path, X)


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b"}", b" "), (b"(6", b"(4"), (b"(6, ", b"(-6,"), (b"<f4", b"<f2"), (b"<f4", b",f4")],
)
def test_a_damaged_header_is_refused(sound, damaged, tmp_path):
    np.save(path := tmp_path / "a.npy", ROWS)
    path.write_bytes(path.read_bytes().replace(sound, damaged, 1))
    with pytest.raises(Error, match=r"Cannot read.*a\.npy"):
        read(path, X)


def test_no_changed_byte_of_an_archive_goes_unnoticed(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", x=ROWS)
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        path.write_bytes(whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :])
        with contextlib.suppress(Error):
            assert np.array_equal(read(path, X), BATCHES)


def test_absent_or_empty_data_is_refused(tmp_path):
    for data in ([], {"x": ROWS[:0]}, tmp_path):
        with pytest.raises(Error, match="no samples"):
            read(data, X)
    with pytest.raises(Error, match=r"absent\.npz.*No such file"):
        read(tmp_path / "absent.npz", X)
    for data in (ROWS, [ROWS], 5):
        with pytest.raises(Error, match=r"\{input name: array\}"):
            read(data, X)


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), "uint8")
PHOTO = TensorInfo("x", "float32", (1, 3, 6, 8))


def pixels_of(folder, tensor=PHOTO, **options):
    return read(Images(folder, scale=1, **options), tensor)[:, 0].transpose(0, 2, 3, 1)


def test_every_kind_of_photo_becomes_upright_rgb(tmp_path):
    grey, indices = PIXELS[..., 0], np.arange(48, dtype="uint8").reshape(6, 8)
    palette, exif = Image.fromarray(indices), Image.Exif()
    palette.putpalette(PIXELS.tobytes())
    exif[0x0112] = 6  # The camera was on its side.
    Image.fromarray(PIXELS).save(tmp_path / "0.BMP")
    Image.fromarray(np.dstack([PIXELS, indices])).save(tmp_path / "1.png")
    palette.save(tmp_path / "2.png", transparency=bytes(range(48)))
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "3.png", exif=exif)
    Image.fromarray(PIXELS).convert("CMYK").save(tmp_path / "4.tif")
    Image.fromarray(grey).save(tmp_path / "5.png")
    Image.fromarray(grey.astype("uint16") * 257).save(tmp_path / "6.png")
    assert np.array_equal(pixels_of(tmp_path), [PIXELS] * 5 + [np.dstack([grey] * 3)] * 2)


def test_stray_files_are_passed_over_and_corrupt_ones_named(tmp_path):
    for name in ("cats/a.png", "dogs/b.png", ".cache/c.png"):
        (tmp_path / name).parent.mkdir()
        Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / "cut.png").write_bytes((tmp_path / "cats/a.png").read_bytes()[:100])
    for name in ("labels.txt", "._a.jpg", "fake.jpg"):
        (tmp_path / name).write_text("stray")
    with pytest.warns(UserWarning) as caught:
        assert len(pixels_of(tmp_path)) == 2
    others, corrupt = (str(warning.message) for warning in caught)
    assert "'labels.txt' in" in others
    assert all(name in corrupt for name in ("cut.png", "fake.jpg"))


def test_linked_folders_are_read_once_and_loops_end(tmp_path):
    names = ("set/a/0.png", "set/a/1.jfif", "store/b/0.tga", "store/b/1.pcx", "beside.png")
    for at, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 6), 40 * at).save(tmp_path / name)
    links = {"b": "../store/b", "0": "a", "a/loop": "..", "up": "..", "b/back": "../../set"}
    for name, target in (links | {"gone.png": "absent", "self": "self"}).items():
        (tmp_path / "set" / name).symlink_to(target)
    with pytest.warns(UserWarning, match=r"Skipping 'gone\.png', 'self' in"):
        assert pixels_of(tmp_path / "set")[:, 0, 0, 0].tolist() == [0, 40, 80, 120]


def test_further_pages_are_not_dropped_in_silence(tmp_path):
    page = Image.fromarray(PIXELS)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    with pytest.warns(UserWarning, match=r"first page.*a\.tif"):
        assert np.array_equal(pixels_of(tmp_path), [PIXELS])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "dtype", "white", "scale"),
    [
        ("a.tif", "int32", 255, 255),
        ("a.tif", "int32", 100_000, 100_000),
        ("a.tif", "float32", 255, 255),
        ("a.tif", "float32", -1, -1),
        ("a.tif", "float32", 1, 1),
        ("a.tif", "uint16", 4095, 4095),
        ("a.png", "uint16", 65535, 65535),
        ("a.pgm", "int32", 65535, 255),
    ],
)
def test_deep_pixels_keep_their_values(name, dtype, white, scale, tmp_path):
    pixels = np.linspace(0, white, 48).reshape(6, 8).astype(dtype)
    Image.fromarray(pixels).save(tmp_path / name)
    assert np.allclose(read(Images(tmp_path, scale=scale), PHOTO), pixels / white)


@pytest.mark.parametrize(
    ("dtype", "white", "scale"),
    [("float32", 1, 255), ("uint16", 4095, 255), ("int32", 65535, 255), ("uint8", 255, 65535)],
)
def test_a_scale_that_does_not_suit_the_pixels_is_named(dtype, white, scale, tmp_path):
    Image.fromarray(np.full((6, 8), white, dtype)).save(tmp_path / "a.tif")
    with pytest.warns(UserWarning, match=r"a\.tif.*--scale"):
        read(Images(tmp_path, scale=scale), PHOTO)


def test_deep_pixels_for_an_integer_input(tmp_path):
    Image.fromarray(np.full((6, 8), 1000, "uint16")).save(tmp_path / "a.tif")
    assert (read(Images(tmp_path), TensorInfo("x", "uint16", (1, 6, 8))) == 1000).all()
    assert (read(Images(tmp_path), TensorInfo("x", "uint8", (1, 6, 8))) == 3).all()
    for value in (0.5, 1000):
        Image.fromarray(np.full((6, 8), value, "float32")).save(tmp_path / "a.tif")
        with pytest.raises(Error, match="uint8"):
            read(Images(tmp_path), TensorInfo("x", "uint8", (1, 6, 8)))


def test_a_bare_path_to_photos_warns_of_the_default_scale(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    for path in (tmp_path, tmp_path / "a.png"):
        with pytest.warns(UserWarning, match="0 to 1"):
            assert np.allclose(read(path, PHOTO), PIXELS.transpose(2, 0, 1) / 255)


def test_labels_beside_photos_do_not_hide_them(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    np.save(tmp_path / "labels.npy", [3])
    with pytest.warns(UserWarning, match="labels"):
        assert np.array_equal(pixels_of(tmp_path), [PIXELS])


def test_mean_std_and_channel_order(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.25, 2]
    images = Images(tmp_path, mean=mean, std=std, channel_order="BGR")
    want = (PIXELS[..., [2, 1, 0]] / 255 - mean) / std
    assert np.allclose(read(images, PHOTO), want.transpose(2, 0, 1))
    assert np.allclose(read(images, TensorInfo("x", "float32", (6, 8, 3))), want)


@pytest.mark.parametrize(
    ("options", "top", "left", "step"),
    [
        ({}, 0, 0, (8, 8)),
        ({"resize": 16}, 6, 9, (2, 2)),
        ({"resize": (8, 24), "crop": (4, 6)}, 2, 9, (4, 2)),
        ({"crop": (4, 6)}, 14, 21, (1, 1)),
    ],
)
def test_resize_and_crop_pick_the_right_places(options, top, left, step, tmp_path):
    """Each pixel holds its own row and column, which a linear filter keeps but for the border."""
    rows, columns = np.indices((32, 48), "uint8") * 4
    Image.fromarray(np.dstack([rows, columns, rows])).save(tmp_path / "a.png")
    got = pixels_of(tmp_path, TensorInfo("x", "float32", (1, 3, 4, 6)), **options)[0]
    centres = (np.moveaxis(np.indices((4, 6)), 0, -1) + np.array([top, left]) + 0.5) * step - 0.5
    assert np.abs(got[..., :2] - centres * 4)[1:-1, 1:-1].max() <= 1


def test_grey_inputs_byte_inputs_and_a_short_last_batch(tmp_path):
    for at in range(3):
        Image.fromarray(PIXELS // (at + 1)).save(tmp_path / f"{at}.png")
    grey = pixels_of(tmp_path, TensorInfo("x", "float32", (1, 1, 6, 8)))[0, ..., 0]
    assert np.abs(grey - PIXELS @ [0.299, 0.587, 0.114]).max() <= 0.51
    raw = TensorInfo("x", "uint8", (2, 6, 8, 3))
    assert np.array_equal(read(Images(tmp_path), raw), [[PIXELS, PIXELS // 2], [PIXELS // 3] * 2])
    with pytest.raises(Error, match=r"'x'.*uint8.*mean"):
        read(Images(tmp_path, mean=0.5), raw)


@pytest.mark.parametrize(
    "options",
    [
        {"resize": 0},
        {"resize": ()},
        {"crop": (1, 2, 3)},
        {"crop": 0.875},
        {"std": (1, 0, 1)},
        {"mean": (1, 2)},
        {"mean": "imagenet"},
        {"scale": (1, 2)},
        {"channel_order": "gbr"},
    ],
    ids=str,
)
def test_a_wrong_image_option_is_named(options, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    with pytest.raises(Error, match=next(iter(options)).replace("_", " ")):
        read(Images(tmp_path, **options), PHOTO)


def test_photos_need_a_folder_and_an_image_input(tmp_path):
    with pytest.raises(Error, match="absent"):
        read(Images(tmp_path / "absent"), PHOTO)
    with pytest.raises(Error, match=r"1 or 3 channels.*'x'"):
        read(Images(tmp_path), X)
