import csv
import io
import json
import random
import unicodedata

import pytest

from isofast.data import open_dataset, read_prompts

IMAGES = ["a.png", "b.v2.JPG", "sub/caf\xe9.png"]
CAPTIONS = ['a "red", round; ball', "", "caf\xe9\nat night"]
CSV = 'file_name,text\na.png,"a ""red"", round; ball"\nb.v2.JPG,\nsub/caf\xe9.png,"caf\xe9\nat night"\n'
JSONL = "".join(
    json.dumps({"file_name": name, "text": text}, ensure_ascii=False) + "\n"
    for name, text in zip(IMAGES, CAPTIONS, strict=True)
)
TEXTS = {"a.txt": CAPTIONS[0], "b.v2.TXT": "", "sub/cafe\u0301.txt": CAPTIONS[2]}
SAVINGS = {
    "plain": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "old mac": lambda text: unicodedata.normalize("NFD", text).replace("\n", "\r").encode(),
    "padded": lambda text: f"\n \n{text}\n \n\n".encode(),
}


def folder(root, files, images=IMAGES):
    for name, content in (dict.fromkeys(images, b"") | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return open_dataset(root, (4, 4))


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("files", [{"metadata.csv": CSV}, {"metadata.jsonl": JSONL}, TEXTS])
def test_every_format_however_it_is_saved(tmp_path, capsys, files, saving):
    files = {name: SAVINGS[saving](text) for name, text in files.items()}
    assert folder(tmp_path, files).captions() == CAPTIONS
    assert not capsys.readouterr().err


ROWS = list(zip(IMAGES, CAPTIONS, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\r\n"
        + table([("File_Name", " Caption ", "", ""), *((*r, "", "") for r in ROWS)], delimiter=";"),
        "My photos\n\n"
        + table([("prompt", "file name"), ("", ""), *(r[::-1] for r in ROWS)], delimiter="\t"),
        table([("", "file_name", "width", "about"), *((i, n, 1.5, c) for i, (n, c) in enumerate(ROWS))]),
        CSV.replace("a.png,", ' "./A.PNG" , ').replace("sub/", ".\\sub\\").replace('ball"', 'ball"  '),
        CSV + CSV,
    ],
)
def test_tables_from_spreadsheets(tmp_path, content):
    assert folder(tmp_path, {"Metadata.CSV": content}).captions() == CAPTIONS


@pytest.mark.parametrize("seed", range(8))
def test_any_caption_survives_a_table(tmp_path, seed):
    rng = random.Random(seed)
    pieces = [*"\",;\t| \n'\\\u2028\x85\xe9\u732b\U0001f600", "NA", "null", "007", "1e3", "file_name"]
    captions = ["".join(rng.choices(pieces, k=rng.randrange(7))).strip() for _ in range(40)]
    rows = [(f"{i:02}.png", caption) for i, caption in enumerate(captions)]
    files = {
        "metadata.csv": table([("file_name", "text"), *rows], delimiter=",;\t|"[seed % 4]),
        "metadata.jsonl": "\n".join(
            json.dumps({"file_name": n, "text": c}, ensure_ascii=False) for n, c in rows
        ),
    }
    assert folder(tmp_path, files, [name for name, _ in rows]).captions() == captions


def test_sources_combine(tmp_path):
    files = {
        "metadata.csv": "file_name,width\na.png,3\n",
        "metadata.jsonl": '{"file_name": "a.png", "text": 1.50}',
        "sub/metadata.jsonl": '{"file_name": "caf\xe9.png", "caption": ["first", "second"]}',
        "b.v2.txt": "null",
        "notes.txt": b"\xe9",
    }
    assert folder(tmp_path, files).captions() == ["1.50", "null", "first"]


def test_rows_for_absent_files_are_reported_once(tmp_path, capsys):
    dataset = folder(tmp_path, {"metadata.csv": CSV + "gone.png,x\nlost.png,y\n"})
    assert dataset.captions() == dataset.captions() == CAPTIONS
    (message,) = capsys.readouterr().err.splitlines()
    assert "2 rows" in message and "gone.png" in message and "line 6" in message


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "x"}, "2 of the 3 images .* no caption, such as b.v2.JPG"),
        ({"metadata.jsonl": JSONL.replace('""}', "null}")}, "1 of the 3 images .* no caption, such as b"),
        ({"metadata.csv": CSV, "a.txt": "x"}, "two different captions, such as a.png: .*a.txt and .*line 2"),
        ({"metadata.csv": CSV + "a.png,x"}, "two different captions, such as a.png"),
        ({"metadata.csv": "file_name,text,prompt\na.png,x,y"}, "several columns .*: text, prompt"),
        ({"metadata.csv": "file_name,en,de\na.png,x,y"}, "several columns .*: en, de"),
        ({"metadata.csv": "file_name,text,Text\na.png,x,y"}, "two columns called text"),
        ({"metadata.csv": "file_name,label\na.png,0"}, "no column called text"),
        ({"metadata.csv": "image,text\na.png,x"}, "file_name column"),
        ({"metadata.csv": "file_name,text,\na.png,red, round"}, "line 2: it has more cells"),
        ({"metadata.csv": 'file_name,text\na.png,"open\nb.v2.JPG,x'}, "line 2: unexpected end"),
        ({"metadata.csv": 'file_name,text\na.png,"Irises" by Van Gogh'}, "line 2: .*quotation marks"),
        ({"metadata.csv": CSV.encode("cp1252")}, "metadata.csv .*save it as UTF-8"),
        ({"a.txt": "\u732b cat".encode("utf-16-le")}, "a.txt .*save it as UTF-8"),
        ({"metadata.jsonl": JSONL.replace("ball", "\\u0000")}, "line 1: .* is not text"),
        ({"metadata.jsonl": JSONL + "[1]"}, "line 4 must be one whole JSON object"),
        ({"metadata.jsonl": '{"file_name": "a.png", "text": "\\ud83d"}'}, "line 1: .* is not text"),
    ],
)
def test_faults_are_named_when_captions_are_asked_for(tmp_path, files, message):
    dataset = folder(tmp_path, files)
    with pytest.raises(ValueError, match=message):
        dataset.captions()


@pytest.mark.parametrize("saving", SAVINGS)
def test_prompts(tmp_path, saving):
    (tmp_path / "p").write_bytes(SAVINGS[saving](" a\xa0caf\xe9 \n\n007\none\u2028line"))
    assert read_prompts(tmp_path / "p") == ["a caf\xe9", "007", "one\u2028line"]


@pytest.mark.parametrize(("content", "message"), [(b" \n\n", "no prompts"), (b"caf\xe9", "save it as UTF-8")])
def test_a_faulty_prompts_file_is_named(tmp_path, content, message):
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "p")


def test_csv_cell_over_the_csv_modules_limit_is_read(tmp_path):
    size_limit, caption = csv.field_size_limit(), "fox " * 50_000 + "end"
    (tmp_path / "a.png").touch()
    (tmp_path / "metadata.csv").write_text(f"file_name,text\na.png,{caption}\n")
    assert open_dataset(str(tmp_path), (8, 8), 3).captions() == [caption]
    assert len(caption) > size_limit == csv.field_size_limit()
