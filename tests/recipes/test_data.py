import dataclasses
import json
import unicodedata

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import only_on

from recipes import resnet, transformer
from recipes.config import RecipeError
from recipes.data import batches, catalogue, images, pixels, text


def load_text(path):
    return text.load(transformer.PRESETS["quick"].with_flags({"data_path": str(path)}))


def load_images(path):
    flags = {"data_path": str(path), "output_dir": str(path.parent / "run"), "image_size": 4}
    return images.load(resnet.PRESETS["fashion_mnist"].with_flags(flags))


def test_a_byte_order_mark_crlf_and_split_accents_change_nothing(text_file):
    clean = load_text(text_file)
    text_file.write_text(unicodedata.normalize("NFD", text_file.read_text("utf-8")), "utf-8")
    text_file.write_bytes(b"\xef\xbb\xbf" + text_file.read_bytes().replace(b"\n", b"\r\n"))
    assert (load_text(text_file).checksum, "🙂" in clean.labels) == (clean.checksum, True)


def test_validation_predicts_each_of_the_last_tenth_once(text_file):
    data, whole = load_text(text_file), text_file.read_text("utf-8")
    served = batches.validation(data, 4)
    x, y, weights = map(np.concatenate, zip(*(served[i] for i in range(len(served))), strict=True))
    tenth = whole[len(whole) * 9 // 10 :]
    assert "".join(map(chr, x[weights > 0])) == tenth[:-1]
    assert "".join(data.labels[i] for i in y[weights > 0]) == tenth[1:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "has 0 characters"),
        (b"short", "has 5 characters, and a run needs 128"),
        ("é".encode("cp1252") * 200, "not UTF-8"),
        ("text".encode("utf-16") * 200, "not UTF-8"),
        ("text".encode("utf-16-le") * 200, "NUL bytes"),
        (b"x" * 2001, "limit of 2,000 bytes"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_text_that_cannot_be_used(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text, "LARGEST", 2000)
    if content is not None:
        (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(RecipeError, match=f"mine.txt.* {message}"):
        load_text(tmp_path / "mine.txt")


@pytest.fixture
def photos(tmp_path):
    files = {
        "grey/a.PNG": Image.new("L", (9, 5), 100),
        "grey/b.bmp": Image.new("RGB", (3, 3), (100,) * 3),
        "grey/c.png": Image.fromarray(np.full((6, 6), 100 * 257, "uint16")),
        "grey/more/d.JPG": Image.new("RGB", (64, 48), (100,) * 3),
        "grey/e.gif": Image.new("L", (5, 5), 100),
        "White ☃/a.png": Image.new("RGBA", (7, 7), (0, 0, 0, 0)),
        "White ☃/b.tiff": Image.new("CMYK", (7, 7)),
    }
    for name, image in files.items():
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    for name in ["README.md", "grey/Thumbs.db", "grey/._a.PNG", "__MACOSX/x.png", ".cache/x.png"]:
        (path := tmp_path / "photos" / name).parent.mkdir(exist_ok=True)
        path.write_text("stray")
    return tmp_path / "photos"


def test_a_folder_as_users_have_it(photos):
    data = load_images(photos)
    assert (data.labels, data.flip) == (["grey", "White ☃"], False)
    assert [np.unique(image).tolist() for image in data.pixels] == [[100]] * 5 + [[255]] * 2
    assert data.classes[data.held_out].tolist() == [0, 1]
    assert isinstance(data.pixels, np.memmap)


def test_a_photo_is_turned_upright(photos):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(np.repeat(np.uint8([[0], [0], [0], [255]]), 4, 1)).save(
        photos / "grey/a.PNG", exif=exif
    )
    assert load_images(photos).pixels[0, :, 0, 0].tolist() == [255, 0, 0, 0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: (p / "grey/b.bmp").write_bytes(b"BM"), "b.bmp cannot be read"),
        (lambda p: (p / "White ☃/a.png").unlink(), "White ☃ needs two images"),
        (lambda p: (p / "grey").rename(p / ".grey"), "two or more subfolders.*has 1"),
        (lambda p: p.rename(p.with_name("moved")), "does not exist"),
    ],
)
def test_a_folder_that_cannot_be_used(photos, spoil, message):
    spoil(photos)
    with pytest.raises(RecipeError, match=message):
        load_images(photos)


def test_each_epoch_serves_each_training_image_once(tiny_resnet):
    data = images.load(dataclasses.replace(tiny_resnet, shift=0))
    served = batches.training(data, 0, 479, 0, 6)  # three batches are an epoch
    epochs = np.concatenate([served[i][0] for i in range(6)]).reshape(2, 1437, -1)
    expected = np.unique(data.pixels[data.train].reshape(1437, -1), axis=0)
    assert all(np.array_equal(np.unique(epoch, axis=0), expected) for epoch in epochs)
    assert not np.array_equal(*epochs)


def test_an_unknown_dataset_and_a_failed_download(tiny_resnet, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    with pytest.raises(RecipeError, match="--dataset=fashion: TFDS has no"):
        images.load(tiny_resnet.with_flags({"dataset": "fashion"}))

    def fail(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", fail)
    with pytest.raises(RecipeError, match="--dataset=mnist could not be prepared: no route"):
        images.load(tiny_resnet.with_flags({"dataset": "mnist", "data_dir": str(tmp_path)}))


RAMP = np.linspace(0, 1, 16).reshape(4, 4)


def write_png(path, array):
    path.write_bytes(catalogue.tensorflow().io.encode_png(np.atleast_3d(array)).numpy())


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.tif", np.float32(RAMP)),
        ("a.tif", np.float32(RAMP * 255)),
        ("a.tif", np.int16(RAMP * 2000 - 1000)),
        ("a.tif", np.uint16(RAMP * 4095)),
        ("a.png", np.uint16(RAMP * 4095)),
        ("a.png", np.uint16(RAMP * 65535)),
    ],
)
def test_a_deep_image_keeps_its_picture(tmp_path, name, values, channels):
    values = values if channels == 1 else np.dstack([values] * 3)
    (write_png if name == "a.png" else tifffile.imwrite)(tmp_path / name, values)
    read = pixels.read(tmp_path / name, (4, 4, 3))
    np.testing.assert_allclose(read, np.dstack([RAMP * 255] * 3), atol=1.01)


def test_heic_and_links_are_read_and_a_loop_of_links_ends(photos, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for name in ("a.HEIC", "b.png"):
        Image.new("RGB", (64, 64), (50,) * 3).save(elsewhere / name)
    (photos / "dark").symlink_to(elsewhere)
    (photos / "grey/linked").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(photos)
    data = load_images(photos)
    assert np.bincount(data.classes).tolist() == [2, 7, 2]
    np.testing.assert_allclose(data.pixels[:2], 50, atol=2)


def test_a_class_named_train_is_no_split(photos):
    (photos / "grey").rename(photos / "train")
    assert load_images(photos).labels == ["train", "White ☃"]


def own_dataset(folder, label_feature, label_of):
    import tensorflow_datasets as tfds

    features = tfds.features.FeaturesDict(
        {"scan": tfds.features.Image(shape=(4, 4, 1), dtype=np.uint16), "kind": label_feature}
    )
    scan = np.uint16(RAMP * 65535)[..., None]
    splits = {
        s: [(i, {"scan": scan, "kind": label_of(s, i)}) for i in range(20)]
        for s in ("train", "test")
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        "my_scans", "1.0.0", features, splits, data_dir=folder
    )
    flags = {"dataset": "my_scans", "data_dir": str(folder), "output_dir": str(folder / "run")}
    return resnet.PRESETS["quick"].with_flags(flags)


@only_on("tensorflow")
def test_ones_own_tfds_dataset_is_read_and_is_decoded_once(tmp_path, monkeypatch):
    from tensorflow_datasets import features

    kinds = features.ClassLabel(names=["a", "b"])
    config = own_dataset(tmp_path, kinds, lambda split, i: i % 2 if split == "train" else -1)
    data = images.load(config)
    assert (data.labels, len(data.train), len(data.held_out)) == (["a", "b"], 18, 2)
    np.testing.assert_allclose(data.pixels[0, ..., 0], RAMP * 255, atol=1)
    (tmp_path / "run").mkdir()
    data.keep_for_a_resume()
    monkeypatch.setattr(pixels, "fitted", None)
    assert np.array_equal(images.load(config).pixels, data.pixels)


@only_on("tensorflow")
def test_supervised_keys_choose_among_a_datasets_labels(tmp_path):
    import tensorflow_datasets as tfds

    features = {name: tfds.features.ClassLabel(names=[name, "other"]) for name in ("age", "kind")}
    features["scan"] = tfds.features.Image(shape=(4, 4, 1))
    scan = np.zeros((4, 4, 1), "uint8")
    tfds.dataset_builders.store_as_tfds_dataset(
        "two_labels",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {"train": [(i, {"scan": scan, "age": 0, "kind": 1}) for i in range(20)]},
        data_dir=tmp_path,
    )
    path = next(tmp_path.rglob("dataset_info.json"))
    keys = {"supervisedKeys": {"input": "scan", "output": "kind"}}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | keys))
    flags = {"dataset": "two_labels", "data_dir": str(tmp_path), "output_dir": str(tmp_path)}
    data = images.load(resnet.PRESETS["quick"].with_flags(flags))
    assert (data.labels, set(data.classes)) == (["kind", "other"], {1})


@only_on("tensorflow")
def test_a_tfds_dataset_with_several_labels_an_image(tmp_path):
    from tensorflow_datasets import features

    config = own_dataset(
        tmp_path, features.Sequence(features.ClassLabel(num_classes=2)), lambda *_: [0, 1]
    )
    with pytest.raises(RecipeError, match="my_scans has several labels"):
        images.load(config)


@only_on("jax")
def test_tensorflow_leaves_the_gpu_to_another_backend(monkeypatch):
    hidden = []
    monkeypatch.setattr("tensorflow.config.set_visible_devices", lambda *x: hidden.append(x))
    catalogue.tensorflow.__wrapped__()
    assert hidden == [([], "GPU")]
