"""The readers behind `data=`, on files as people save them."""

import gzip

import numpy as np
import pytest
import torch
from PIL import Image

from bf16lab import load_workload
from bf16lab.workloads.data.criteo import read_criteo
from bf16lab.workloads.data.images import image_batches
from bf16lab.workloads.data.text import token_rows
from bf16lab.workloads.options import LoadOptions

HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
ROWS = [["1", "", "-1", *["7"] * 11, "0000abcd", *["ff"] * 24, ""], ["0", *map(str, range(13)), *["10"] * 26]]


def lines(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def request(path, batch=1, batches=4):
    return LoadOptions("test", batch, batches, path, False, None, None)


CRITEO = {
    "day_0": lines(ROWS, "\t"),
    "trailing.tsv": lines([[*row, ""] for row in ROWS], "\t"),
    "log.csv": lines([HEADER, *ROWS]),
    "log.TSV.GZ": lines(ROWS, "\t"),
    "excel.csv": "\ufeff"
    + lines([["My export", *[""] * 39], [], HEADER, ROWS[0], [""] * 40, ROWS[1]], ";").replace("\n", "\r\n"),
    "shuffled.csv": lines([[name.lower() for name in HEADER[::-1]], *(row[::-1] for row in ROWS)], ", "),
    "indexed.csv": lines([["", *HEADER], *([str(n), *row] for n, row in enumerate(ROWS))]).replace(
        ",7,", ",7.0,"
    ),
    "quoted.csv": lines([[f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]]),
}


@pytest.mark.parametrize("name", CRITEO)
def test_criteo_forms(tmp_path, name):
    raw = CRITEO[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith("GZ") else raw)
    counts, ids, clicks = read_criteo(tmp_path / name, 10)
    assert counts.tolist() == [[0, -1, *[7] * 11], list(range(13))]
    assert ids.tolist() == [[0xABCD, *[255] * 24, 0], [16] * 26]
    assert clicks.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "40 columns"),
        (lines([HEADER]), "no rows"),
        (lines([HEADER, ROWS[0][:-3]]), "line 2 has 37 columns"),
        (lines([HEADER, *ROWS]).replace("0000abcd", "1.23E+45"), "line 2, C1.*spreadsheet"),
        (lines([HEADER, *ROWS], ";").replace(";-1;", ";1.234;"), "line 2, I2.*ambiguous"),
        (lines([HEADER, *ROWS]).replace("I3", "X"), "I3"),
        (lines([ROWS[0][:-3], ROWS[1]], "\t"), "line 1 has 37 columns"),
        (lines([HEADER, *ROWS]).replace("label", "Clicked"), "no label, but has Clicked"),
    ],
)
def test_criteo_faults_name_the_cause(tmp_path, text, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_criteo(tmp_path / "log", 10)


def test_criteo_test_set_has_row_numbers_and_no_clicks(tmp_path):
    (tmp_path / "log").write_text(lines([HEADER, *ROWS]).replace("label", "Id"))
    counts, _, clicks = read_criteo(tmp_path / "log", 10)
    assert (counts[1].tolist(), clicks) == (list(range(13)), None)


def test_criteo_damaged_archive(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"")[:10] + b"\xff" * 20)
    with pytest.raises(ValueError, match=r"log\.gz: .*decompressing"):
        read_criteo(tmp_path / "log.gz", 10)


def test_dlrm_reads_only_the_rows_it_needs(tmp_path):
    (tmp_path / "log").write_text(lines(ROWS, "\t") + "broken\n")
    workload = load_workload("dlrm", data=tmp_path / "log", batch=2, batches=1, table_rows=100)
    dense, ids = workload.args
    assert (dense[0, :3].tolist(), ids[0, 0].item()) == ([0, 0, pytest.approx(np.log(8))], 0xABCD % 100)
    assert not workload.random_inputs


@pytest.mark.parametrize("text", ["1 2 3\n4 5 6 7 8 9", "\ufeff\r\n  1  2\t3 \r\n\r\n4 5 6 7 8 9\r\n"])
def test_text_forms(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    rows = token_rows(
        request(tmp_path / "a.txt"),
        lambda t: [int(w) for w in t.replace("\n", " ").split(" ")],
        6,
        ([100], [101]),
    )
    assert rows.tolist() == [[[100, 1, 2, 3, 4, 101]], [[100, 5, 6, 7, 8, 101]]]


def test_text_is_read_only_as_far_as_needed(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"several words " * 50_000 + b"\xff")
    assert load_workload("bert-small", data=path, batch=2, length=8).kwargs["input_ids"].shape == (2, 8)
    for raw, message in [("words".encode("utf-16"), "not UTF-8"), (b"too short", "has 2 tokens")]:
        path.write_bytes(raw)
        with pytest.raises(ValueError, match=message):
            load_workload("bert-small", data=path)


def brightness(image):
    return torch.tensor([float(np.asarray(image).mean()), *image.size])


def save(path, shade, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (6, 4), shade).save(path, **options)


def test_a_flat_folder_with_odd_files(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    save(tmp_path / "a.JPG", 10, exif=turned)
    Image.fromarray(np.full((4, 6), 20 << 8, np.uint16)).save(tmp_path / "b.png")
    for junk in ("._a.JPG", "notes.txt"):
        (tmp_path / junk).write_text("junk")
    (batch,), _ = image_batches(request(tmp_path, 2), brightness, 2)
    assert (batch.args[0].tolist(), batch.target) == ([[10, 4, 6], [20, 6, 4]], None)
    (tmp_path / "c.png").write_text("junk")
    assert len(image_batches(request(tmp_path, 2, 1), brightness, 2)[0]) == 1
    with pytest.raises(ValueError, match=r"c\.png is not a readable image"):
        image_batches(request(tmp_path), brightness, 2)


def test_labels_only_where_the_folders_determine_them(tmp_path):
    for shade, path in enumerate(["n01/a.png", "n02/a.png", "n01/b.png"]):
        save(tmp_path / "val" / path, shade)
    save(tmp_path / "train/n01/a.png", 99)
    (batch,), _ = image_batches(request(tmp_path, 3), brightness, 2)
    assert (batch.args[0][:, 0].tolist(), batch.target.tolist()) == ([0, 1, 2], [0, 1, 0])
    (batch,), notes = image_batches(request(tmp_path, 3), brightness, 1000)
    assert batch.target is None
    assert "No accuracy" in notes[0]
    (batch,), _ = image_batches(request(tmp_path, 3), brightness, 1000, {"N01": 7, "n02": 3})
    assert batch.target.tolist() == [7, 3, 7]


@pytest.mark.parametrize(
    ("mode", "colour", "options", "shade"),
    [
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("RGBA", (9, 9, 9, 255), {}, 9),
        ("LA", (0, 51), {}, 204),
        ("P", (0, 0, 0), {"transparency": 0}, 255),
    ],
)
def test_transparency_becomes_white(tmp_path, mode, colour, options, shade):
    Image.new(mode, (6, 4), colour).save(tmp_path / "a.png", **options)
    (batch,), _ = image_batches(request(tmp_path), brightness, 2)
    assert batch.args[0].tolist() == [[shade, 6, 4]]


@pytest.mark.parametrize("mode", ["I", "F"])
def test_pixels_of_unknown_range_are_refused(tmp_path, mode):
    Image.new(mode, (6, 4), 1000).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif has signed or 32-bit pixels"):
        image_batches(request(tmp_path), brightness, 2)


@pytest.mark.parametrize(
    ("inside", "stray"),
    [
        ("valid", "train/cat/a.png"),
        ("val", "preview.png"),
        ("train", "val/.hidden.png"),
        ("pets/val", "pets/train/cat/a.png"),
        ("pets", "__MACOSX/pets/a.png"),
        (".", "cat/@eaDir/a.png/thumb.jpg"),
    ],
)
def test_folder_layouts(tmp_path, inside, stray):
    save(tmp_path / inside / "cat/a.png", 1)
    save(tmp_path / inside / "Guinea_pig/a.png", 2)
    save(tmp_path / stray, 99)
    (batch,), notes = image_batches(request(tmp_path, 2), brightness, 2, {"cat": 0, "guinea pig": 1})
    assert dict(zip(batch.args[0][:, 0].tolist(), batch.target.tolist(), strict=True)) == {1: 0, 2: 1}
    assert not notes


def test_an_image_beside_the_class_folders_is_noted(tmp_path):
    for path in ("0/a.png", "1/a.png", "preview.png"):
        save(tmp_path / path, 0)
    (batch,), notes = image_batches(request(tmp_path, 3), brightness, 2)
    assert batch.target is None
    assert "images outside its subfolders" in notes[0]
