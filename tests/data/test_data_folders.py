"""Compressed files, archives and folders: no split is skipped in silence."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from grpokern._data.load import load_eval_problems, load_problems

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TRAIN = [{"question": f"Train {index}", "answer": f"00{index}"} for index in range(4)]
TEST = [{"question": f"Tést {index}", "answer": f"00{index}"} for index in range(2)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def arrow(rows, writer=pa.ipc.new_stream):
    table, file = pa.Table.from_pylist(rows), io.BytesIO()
    with writer(file, table.schema) as out:
        out.write_table(table, max_chunksize=1)
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


FORMATS = {
    ".jsonl": jsonl,
    ".csv": lambda rows: pd.DataFrame(rows).to_csv(index=False).encode("utf-8-sig"),
    ".parquet": lambda rows: pd.DataFrame(rows).to_parquet(),
    ".arrow": arrow,
    ".ARROW": lambda rows: arrow(rows, pa.ipc.new_file),
}
CODECS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
CODECS[".zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
WORKBOOK = zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""})


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / name


def trained(path):
    return [problem.columns for problem in load_problems(str(path), None, 0, need_answers=True)[0]]


def scored(path):
    problems = load_eval_problems(str(path), None, None, need_answers=True)
    return sorted((problem.columns for problem in problems), key=lambda row: row["answer"])


@pytest.mark.parametrize("codec", ["", *CODECS, ".zip"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_in_every_packing(tmp_path, suffix, codec):
    def pack(rows):
        data = FORMATS[suffix](rows)
        return zipped({f"rows{suffix}": data}) if codec == ".zip" else CODECS.get(codec, bytes)(data)

    files = {f"train-0000{index}-of-00002{suffix}{codec}": pack(TRAIN[2 * index :][:2]) for index in range(2)}
    test = write(tmp_path, files | {f"test{suffix}{codec}": pack(TEST)})
    assert (trained(tmp_path), scored(tmp_path), scored(test)) == (TRAIN, TEST, TEST)


@pytest.mark.parametrize("codec", CODECS)
def test_joined_and_damaged_streams(tmp_path, codec):
    data = CODECS[codec](jsonl(TRAIN[:1])) + CODECS[codec](jsonl(TRAIN[1:]))
    assert trained(write(tmp_path, {f"a.jsonl{codec}": data})) == TRAIN
    for damaged in data[:-12], jsonl(TRAIN):
        with pytest.raises(ValueError, match=rf"a\.jsonl\{codec} is not a whole \{codec} file"):
            trained(write(tmp_path, {f"a.jsonl{codec}": damaged}))


def test_zip_archives(tmp_path):
    extras = {"__MACOSX/set/._train.jsonl": b"\0", "set/README.md": b"Hello"}
    path = write(tmp_path, {"a.zip": zipped(extras | {"set/train.jsonl": jsonl(TRAIN), "set/test.jsonl": jsonl(TEST)})})
    assert (trained(path), scored(path)) == (TRAIN, TEST)
    assert trained(write(tmp_path, {"a.zip": zipped(extras | {"set/rows.jsonl": jsonl(TRAIN)})})) == TRAIN
    assert (
        trained(write(tmp_path, {"a.zip": zipped({"0.jsonl": jsonl(TRAIN[:1]), "1.jsonl": jsonl(TRAIN[1:])})})) == TRAIN
    )


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.zip", zipped({"rows.jsonl": jsonl(TRAIN) + b"{"}), r"a\.zip/rows\.jsonl, line 5"),
        ("a.zip", zipped({"a.jsonl": b"", "b.jsonl": b""}), "no files named like train.jsonl"),
        ("a.zip", zipped({}), "no files named like train.jsonl"),
        ("a.zip", zipped({"a.jsonl": jsonl(TRAIN)})[:-9], r"not a whole \.zip file"),
        ("a.tar.gz", gzip.compress(b"rows"), "is an archive: unpack it"),
        ("a.arrow", arrow(TRAIN)[:-20], "not a whole Arrow file"),
        ("a.arrow", arrow(TRAIN, pa.ipc.new_file)[:-20], "not a whole Arrow file"),
        *((name, WORKBOOK, "is a spreadsheet workbook") for name in ("a.xlsm", "a.XLSB", "a.csv", "a.zip", "a")),
        ("a.csv", zipped({"mimetype": "", "content.xml": ""}), "is a spreadsheet workbook"),
        ("a.csv", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "is a spreadsheet workbook"),
        ("a.zip", zipped({"a.xlsx": WORKBOOK}), r"a\.zip/a\.xlsx is a spreadsheet workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, data, message):
    with pytest.raises(ValueError, match=message) as raised:
        trained(write(tmp_path, {name: data}))
    assert name in str(raised.value)


@pytest.mark.parametrize("name", ["train.xlsx", "Problems.xlsm"])
def test_a_folder_of_workbooks(tmp_path, name):
    write(tmp_path, {name: WORKBOOK})
    with pytest.raises(ValueError, match=f"{name} is a spreadsheet workbook"):
        trained(tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test.xlsx", "is a spreadsheet workbook"),
        ("test.tar.gz", "is an archive"),
        *((name, "has none of the suffixes") for name in ("test.txt", "dev.pkl", "test.jsonl.lz4", "test")),
        *((name, "lacks the word") for name in ("testing.jsonl", "valset.csv", "held_out.json", "gsm8kTest.jsonl")),
        ("a/b/test.jsonl", "is more than one folder down"),
        *((name, "is beside another version") for name in ("train.jsonl.gz", "train.arrow", "train_old.csv.zip")),
    ],
)
def test_a_split_like_file_that_is_not_read_is_named(tmp_path, name, cause):
    write(tmp_path, {"train.jsonl": jsonl(TRAIN), name: b"?"})
    with pytest.warns(UserWarning, match=f"not read: {re.escape(name)} {cause}"):
        assert trained(tmp_path) == TRAIN


def test_other_files_are_no_alarm(tmp_path):
    others = ["train.py", "eval.log", "README.md", "latest.json", "constraints.txt", "~$test.xlsx", ".git/test.jsonl"]
    write(tmp_path, {"train.jsonl": jsonl(TRAIN)} | dict.fromkeys(others, b"?"))
    assert trained(tmp_path) == TRAIN
    with pytest.warns(UserWarning, match="no test or validation file, so its training rows are scored"):
        assert scored(tmp_path) == TRAIN


def test_shards_of_which_some_are_unpacked(tmp_path):
    first, second = jsonl(TRAIN[:1]), jsonl(TRAIN[1:])
    write(
        tmp_path / "train", {"0.jsonl": first, "0.jsonl.gz": gzip.compress(first), "1.jsonl.xz": lzma.compress(second)}
    )
    with pytest.warns(UserWarning, match=r"0\.jsonl\.gz is beside another version"):
        assert trained(tmp_path) == TRAIN


def test_one_split_packed_twice_is_not_added_up(tmp_path):
    write(tmp_path, {f"train.jsonl{codec}": CODECS[codec](jsonl(TRAIN)) for codec in (".gz", ".xz")})
    with pytest.raises(ValueError, match="several versions of a split"):
        trained(tmp_path)


def test_splits_that_were_saved_one_by_one(tmp_path):
    for split, rows in {"train": TRAIN, "test": TEST}.items():
        datasets.Dataset.from_list(rows).save_to_disk(tmp_path / split)
    assert (trained(tmp_path), scored(tmp_path)) == (TRAIN, TEST)
    write(tmp_path, {"train/test.jsonl": jsonl(TEST)})
    with pytest.warns(UserWarning, match=r"not read: test\.jsonl"):
        assert trained(tmp_path / "train") == TRAIN


def test_a_file_of_splits_never_gives_training_rows_for_a_test(tmp_path):
    by_columns = {"train": TRAIN, "test": pd.DataFrame(TEST).to_dict("list")}
    assert scored(write(tmp_path, {"a.json": json.dumps(by_columns).encode()})) == TEST
    write(tmp_path, {"test.json": json.dumps({"train": TRAIN, "dev": TEST}).encode()})
    with pytest.raises(ValueError, match=r"test\.json is named as the test split, but holds"):
        scored(tmp_path)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    for name in "data/test.jsonl.gz", "data/test.arrow", "data/test.xlsx":
        with pytest.raises(FileNotFoundError, match="is not a file"):
            trained(name)
