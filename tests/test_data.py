import gzip
import hashlib
import io
import os
import pickle
import shutil
import struct
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR10

from isofast.data import open_dataset, read_attributes
from isofast.images import to_uint8


def png(level):
    file = io.BytesIO()
    Image.new("L", (9, 7), level).save(file, "PNG")
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def levels(dataset):
    return [int(to_uint8(image)[0, 0, 0]) for image in dataset]


def test_a_folder_as_people_have_them(tmp_path):
    images = {"cats/deep/er/b.PNG": png(2), "cats/a é.png": png(1), "dogs.jpg/c.JPEG": png(3)}
    strays = [".DS_Store", "cats/._a.jpg", "cats/a.txt", "__MACOSX/a.png", ".thumbnails/a.png", "Thumbs.db"]
    root = write(tmp_path / "[pets]", images | dict.fromkeys(strays, b"stray"))
    (root / "linked").symlink_to(write(tmp_path / "elsewhere", {"d.webp": png(4)}))
    (root / "cats" / "loop").symlink_to(root)
    dataset = open_dataset(root, (4, 6))
    assert levels(dataset) == [1, 2, 3, 4]
    assert dataset[-1].shape == (3, 4, 6)
    assert dataset.labels.tolist() == [0, 0, 1, 2]


def test_a_fingerprint_follows_the_files_not_the_place(tmp_path):
    first = write(tmp_path / "first", {"a.png": png(1), "b.png": png(2)})
    second = shutil.copytree(first, tmp_path / "second")
    dataset = open_dataset(first, (4, 4))
    assert dataset.labels is None
    assert dataset.fingerprint == open_dataset(second, (4, 4)).fingerprint
    (second / "a.png").rename(second / "c.png")
    assert dataset.fingerprint != open_dataset(second, (4, 4)).fingerprint


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{}", "holds no images"),
        ("{}/missing", "missing is not a folder"),
        ("cifar10:{}", "cannot read cifar10 from"),
        ("fashion-mnist:{}", "cannot read fashion-mnist from"),
        ("cifar10@valid:{}", "is not one of"),
        ("lsun", "is not one of"),
        ("hf", "is not one of"),
    ],
)
def test_a_bad_source_is_named(tmp_path, spec, message):
    write(tmp_path, {"notes.txt": b""})
    with pytest.raises((ValueError, OSError), match=message):
        open_dataset(spec.format(tmp_path), (4, 4))


@pytest.mark.parametrize("layout", ["gzipped", "torchvision"])
def test_fashion_mnist(tmp_path, layout):
    files = {}
    for stem, values in {"train": [10, 20, 30], "t10k": [40]}.items():
        pixels = np.repeat(np.array(values, np.uint8), 28 * 28).tobytes()
        files[f"{stem}-images-idx3-ubyte"] = struct.pack(">4I", 0x803, len(values), 28, 28) + pixels
        files[f"{stem}-labels-idx1-ubyte"] = struct.pack(">2I", 0x801, len(values)) + bytes(
            v // 10 for v in values
        )
    if layout == "gzipped":
        write(tmp_path, {f"{name}.gz": gzip.compress(content) for name, content in files.items()})
    else:
        write(tmp_path / "FashionMNIST" / "raw", files)
    dataset = open_dataset(f"fashion-mnist:{tmp_path}", (32, 32), 1)
    assert (levels(dataset), dataset.labels.tolist()) == ([10, 20, 30], [1, 2, 3])
    assert dataset[0].shape == (1, 32, 32)
    assert (len(dataset.classes), dataset.classes[1]) == (10, "Trouser")
    with pytest.raises(ValueError, match="fashion-mnist has no captions"):
        dataset.captions()
    assert levels(open_dataset(f"fashion-mnist@test:{tmp_path}", (8, 8))) == [40]


def test_cifar10(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)
    content = pickle.dumps({"data": pixels, "labels": [7, 3], "label_names": list("abcdefghij")})
    folder = write(tmp_path / "cifar-10-batches-py", {"batch": content})
    checksum = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(CIFAR10, "train_list", [["batch", checksum]])
    monkeypatch.setattr(CIFAR10, "test_list", [])
    monkeypatch.setattr(CIFAR10, "meta", {"filename": "batch", "key": "label_names", "md5": checksum})
    for place in (tmp_path, folder):
        dataset = open_dataset(f"cifar10:{place}", (32, 32))
        assert to_uint8(dataset[1]).flatten().tolist() == pixels[1].tolist()
        assert dataset.labels.tolist() == [7, 3]
        assert dataset.classes == list("abcdefghij")


def test_lsun_in_a_loader_process_and_without_litter(tmp_path, monkeypatch):
    lmdb = pytest.importorskip("lmdb")
    monkeypatch.chdir(tmp_path)
    with lmdb.open("tower_train_lmdb") as database, database.begin(write=True) as transaction:
        for key, content in {b"a": png(5), b"b": png(6), b"c": b"damaged"}.items():
            transaction.put(key, content)
    dataset = open_dataset("lsun:tower_train_lmdb", (4, 4))
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, sampler=[0, 1], num_workers=1, multiprocessing_context="fork"
    )
    assert levels(loader) == [5, 6]
    assert [path.name for path in tmp_path.iterdir()] == ["tower_train_lmdb"]
    with pytest.raises(OSError, match="image 2 of .*tower_train_lmdb"):
        dataset[2]
    again = open_dataset(f"lsun:{tmp_path}/tower_train_lmdb", (4, 4))
    far = shutil.copytree("tower_train_lmdb", tmp_path.joinpath(*["long" * 40] * 3))
    assert levels([again[0], open_dataset(f"lsun:{far}", (4, 4))[1]]) == [5, 6]
    with pytest.raises(OSError, match="as an LSUN database"):
        open_dataset("lsun:.", (4, 4))


def test_a_half_copied_lsun_database_is_refused(tmp_path):
    with (
        pytest.importorskip("lmdb").open(str(tmp_path)) as database,
        database.begin(write=True) as transaction,
    ):
        for key in range(50):
            transaction.put(bytes([key]), bytes(9000))
    os.truncate(tmp_path / "data.mdb", 2**16)
    with pytest.raises(OSError, match="cut short"):
        open_dataset(f"lsun:{tmp_path}", (4, 4))


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "saved", "one split"])
def test_hugging_face(tmp_path, datasets, form):
    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["x", "y"]))
    images = [{"bytes": content, "path": None} for content in (png(8), png(9), b"damaged")]
    rows = datasets.Dataset.from_dict({"img": images, "kind": [1, 0, 1]}, features)
    if form == "parquet":
        rows.to_parquet(tmp_path / "set" / "train.parquet")
    else:
        (rows if form == "one split" else datasets.DatasetDict(train=rows)).save_to_disk(tmp_path / "set")
    dataset = open_dataset(f"hf:{tmp_path / 'set'}", (4, 4))
    assert (levels([dataset[0], dataset[1]]), dataset.labels.tolist()) == ([8, 9], [1, 0, 1])
    assert dataset.classes == ["x", "y"]
    with pytest.raises(OSError, match="image 2 of .*set"):
        dataset[2]
    with pytest.raises(ValueError, match="split"):
        open_dataset(f"hf@test:{tmp_path / 'set'}", (4, 4))


def test_a_zipped_hugging_face_folder(tmp_path, datasets):
    (tmp_path / "set").mkdir()
    with zipfile.ZipFile(tmp_path / "set" / "images.zip", "w") as archive:
        for name, level in {"cats/a é.png": 1, "cats/b.png": 2, "dogs/c.png": 3}.items():
            archive.writestr(name, png(level))
    dataset = open_dataset(f"hf:{tmp_path / 'set'}", (4, 4))
    assert (levels(dataset), dataset.labels.tolist()) == ([1, 2, 3], [0, 0, 1])
    assert dataset.classes == ["cats", "dogs"]


def test_each_linked_folder_is_read_once_under_its_own_name(tmp_path):
    write(
        tmp_path, {"set/b/1.png": png(1), "set/c/2.png": png(2), "far/3.png": png(3), "neighbour.png": png(9)}
    )
    links = {
        "a": "c",
        "b/see": "../c",
        "c/see": "../b",
        "d": "../far",
        "e": "../far",
        "up": "..",
        "self": "self",
    }
    for name, target in links.items():
        (tmp_path / "set" / name).symlink_to(target)
    os.mkfifo(tmp_path / "set/b/pipe.png")
    assert open_dataset(tmp_path / "set", (4, 4)).names == ["b/1.png", "c/2.png", "d/3.png"]


def test_no_photograph_is_dropped_without_a_word(tmp_path, capsys):
    files = {"IMG_1.HEIC": b"", "IMG_2.CR2": b"", "mine/train_config.json": b"{}", "mine/a.png": png(1)}
    assert open_dataset(write(tmp_path, files), (4, 4)).names == ["IMG_1.HEIC", "mine/a.png"]
    assert "cannot read: 1 .cr2" in capsys.readouterr().err


def test_a_link_to_a_missing_folder_is_named(tmp_path, capsys):
    (write(tmp_path, {"cats/a.png": png(1)}) / "dogs").symlink_to(tmp_path / "unmounted/dogs")
    assert len(open_dataset(tmp_path, (4, 4))) == 1
    assert "dogs links to" in capsys.readouterr().err


def test_images_that_hugging_face_passes_over_are_counted(tmp_path, datasets, capsys):
    root = write(tmp_path / "set", {"train/a.png": png(1), "test/b.png": png(2), "extra/c.png": png(3)})
    assert levels(open_dataset(f"hf:{root}", (4, 4))) == [1]
    assert "1 images, such as extra/c.png" in capsys.readouterr().err


@pytest.mark.parametrize("missing", [-1, None])
def test_a_missing_hugging_face_label_is_no_class(tmp_path, datasets, missing):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"]))
    rows = {"image": [{"bytes": png(1), "path": None}] * 3, "label": [0, 1, missing]}
    datasets.Dataset.from_dict(rows, features).save_to_disk(tmp_path / "set")
    dataset = open_dataset(f"hf:{tmp_path}/set", (4, 4))
    assert (dataset.labels, dataset.classes) == (None, None)
    with pytest.raises(ValueError, match="1 of the 3 images .* no label, such as image 2"):
        dataset.require_labels()


def saved(datasets, folder, **columns):
    """The spec of three images with these columns."""
    rows = datasets.Dataset.from_dict({"image": [{"bytes": png(1), "path": None}] * 3, **columns})
    rows.cast_column("image", datasets.Image()).save_to_disk(folder)
    return f"hf:{folder}"


def test_integers_called_label_are_classes(tmp_path, datasets):
    dataset = open_dataset(saved(datasets, tmp_path / "a", label=[10, 2, 10]), (4, 4))
    assert (dataset.labels.tolist(), dataset.classes) == ([1, 0, 1], ["2", "10"])
    with pytest.raises(ValueError, match="no ClassLabel column"):
        open_dataset(saved(datasets, tmp_path / "b", label=[0.5, 1, 2]), (4, 4)).require_labels()


def test_a_lone_saved_split_called_val_is_not_for_training(tmp_path, datasets):
    saved(datasets, tmp_path / "val")
    assert len(open_dataset(f"hf@val:{tmp_path}/val", (4, 4))) == 3
    with pytest.raises(ValueError, match="no split 'train', only val"):
        open_dataset(f"hf@train:{tmp_path}/val", (4, 4))


@pytest.mark.parametrize(
    "columns",
    [
        {"Caption": [" NA ", "", "007"], "url": ["a", "b", "c"]},
        {"sentences": [["NA", "x"], [""], ["007"]], "width": [1, 2, 3]},
    ],
)
def test_hugging_face_captions(tmp_path, datasets, columns):
    assert open_dataset(saved(datasets, tmp_path / "set", **columns), (4, 4)).captions() == ["NA", "", "007"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a", None, None]}, "2 of the 3 images .* no caption, such as image 1"),
        ({"en": list("abc"), "de": list("abc")}, "several columns .*: en, de"),
        ({"label": [0, 1, 2]}, "has no captions"),
    ],
)
def test_faulty_hugging_face_captions_are_named(tmp_path, datasets, columns, message):
    dataset = open_dataset(saved(datasets, tmp_path / "set", **columns), (4, 4))
    with pytest.raises(ValueError, match=message):
        dataset.captions()


def test_a_hugging_face_folder_keeps_captions_as_written(tmp_path, datasets):
    files = {"a.png": png(1), "b.png": png(2), "metadata.csv": b"file_name,text\nb.png,007\na.png,NA\n"}
    write(tmp_path / "set/train", files)
    (tmp_path / "link").symlink_to("set")
    dataset = open_dataset(f"hf:{tmp_path}/link", (4, 4))
    assert dict(zip(levels(dataset), dataset.captions(), strict=True)) == {1: "NA", 2: "007"}


def test_subfolders_name_the_classes(tmp_path):
    def pets(*names):
        return open_dataset(write(tmp_path, dict.fromkeys(names, b"")), (4, 4))

    lone = pets("e\u0301mus/a.png")
    assert (lone.labels, lone.classes) == (None, None)
    assert (lone.require_labels()[0].tolist(), lone.require_labels()[1]) == ([0], ["\xe9mus"])
    both = pets("fish/b.png")
    assert (both.labels.tolist(), both.classes) == ([0, 1], ["\xe9mus", "fish"])
    with pytest.raises(ValueError, match="2 of the 4 images .* outside any subfolder, such as c.png"):
        pets("c.png", "d.png").require_labels()


def test_a_checksum_follows_the_content(tmp_path):
    first, second = (write(tmp_path / name, {"a.png": png(1), "b.png": b"12"}) for name in "xy")
    assert open_dataset(first, (4, 4)).checksum() == open_dataset(second, (4, 4)).checksum()
    (second / "b.png").write_bytes(b"21")
    assert open_dataset(first, (4, 4)).checksum() != open_dataset(second, (4, 4)).checksum()


CELEBA = "3\nBald Male Young \n000001.jpg -1  1  1\n000002.jpg  1 -1 -1\n000003.jpg -1 -1  1\n"
KAGGLE = "image_id,Bald,Male,Young\n000003.jpg,-1,-1,1\n000001.jpg,-1,1,1\n"


@pytest.fixture
def attributes(tmp_path):
    dataset = open_dataset(write(tmp_path / "faces", {"000001.png": b"", "val/000003.jpg": b""}), (4, 4))
    return lambda content: read_attributes(write(tmp_path, {"attr": content}) / "attr", dataset).tolist()


@pytest.mark.parametrize(
    "content",
    [
        CELEBA.encode(),
        CELEBA.replace("\n", "\r\n").encode("utf-8-sig"),
        KAGGLE.encode(),
        KAGGLE.replace(",", "\t").encode("utf-16"),
        ("Célébrités;;;\n;;;\n" + KAGGLE.replace(",", ";").replace("-1", "0") + ";;;\n").encode("cp1252"),
        b'a,b,id,c,note\nFalse,True,"000001.jpg",True,\n-1.0,-1E+00,"img/000003.jpg",1.0,blurred',
        b",id,a,b,c\n" + b"".join(b"%d,%06d.jpg,-1,%d,1\n" % (i, i, i < 2) for i in range(5)),
    ],
)
def test_celebas_attributes(attributes, content):
    assert attributes(content) == [[0, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CELEBA.replace("000003", "000004"), "no row for 1 of the 2 images, such as val/000003.jpg"),
        (CELEBA[:-4], "line 5: attribute 3 of 000003.jpg is not"),
        (KAGGLE.replace("-1,1,1", "-1,,1"), "line 3: attribute 2 of 000001.jpg is not 1, -1 or 0"),
        (KAGGLE + "000001.jpg,1,1,1", "line 4: 000001.jpg already has a row"),
    ],
)
def test_a_faulty_attribute_file_is_named(attributes, content, message):
    with pytest.raises(ValueError, match=message):
        attributes(content.encode())
