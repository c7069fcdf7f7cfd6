"""Loss masks: written, named, or taken from Arrow. Every token shows whether it is a target."""

import json
import pickle
import shutil
from itertools import pairwise, tee
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.command import ask, refusal
from support.corpora import as_lists, joined, numbered

from shardeck import Corpus, DataLoader, Sequences

DOCUMENTS = numbered([5, 0, 9, 1, 700, 3, 8])
MASKS = [[int(token % 3 > 0) for token in document] for document in DOCUMENTS]


def check(corpus):
    """It holds the documents with their masks, also as a worker would find it."""
    for each in (corpus, pickle.loads(pickle.dumps(corpus))):
        (item,) = Sequences(each, each.num_tokens - 1, shuffle=False, isolate_documents=False)
        assert item["input_ids"].tolist() == list(range(725))
        assert item["targets"].tolist() == [t if t % 3 else -100 for t in range(1, 726)]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class TestWritten:
    def test_they_are_found_again(self, tmp_path):
        check(Corpus.write("chat", DOCUMENTS, "uint16", MASKS))
        assert names_in(tmp_path) == ["chat.bin", "chat.bin.loss", "chat.idx"]
        assert (tmp_path / "chat.bin.loss").read_bytes() == joined(MASKS, "uint8").tobytes()
        Corpus("chat").save("chat.corpus")
        for path in ("chat", "chat.bin", "chat.idx", ".", "chat*", "*.bin", "chat.corpus"):
            check(Corpus(path))
            check(Corpus(path, mmap=False))
        check(Corpus("chat.bin*", format="flat", dtype="uint16"))

    @pytest.mark.parametrize("kind", [bool, "int64", "float32"])
    def test_of_any_type(self, kind):
        check(Corpus.write("chat", DOCUMENTS, "uint16", [np.array(m, kind) for m in MASKS]))

    def test_one_generator_may_give_both(self):
        taken, ahead = [0, 0], []

        def column(rows, side):
            for row in rows:
                taken[side] += 1
                ahead.append(taken[0] - taken[1])
                yield row[side]

        first, second = tee(zip(DOCUMENTS, MASKS, strict=True))
        check(Corpus.write("chat", column(first, 0), "uint16", column(second, 1)))
        assert set(ahead) == {0, 1}

    def test_a_write_without_masks_removes_the_old_ones(self, tmp_path):
        Corpus.write("chat", DOCUMENTS, "uint16", MASKS)
        Corpus.write("chat", DOCUMENTS, "uint16")
        assert names_in(tmp_path) == ["chat.bin", "chat.idx"]

    @pytest.mark.parametrize("in_bulk", [list, pa.array])
    @pytest.mark.parametrize(
        ("masks", "named"),
        [
            ([[1], [1], [1, 1]], r"loss_masks\[1\] has 1 values, but its document has 2 tokens"),
            ([[1], [1, 1]], "loss_masks has only 2 masks"),
            ([[1], [1, 1], [1], []], "loss_masks has more masks than the 3 documents"),
            ([[1], [1, 2], [1]], r"loss_masks\[1\] must hold only 0 and 1, but has 2"),
            ([[1], [1, 1], [-100]], r"loss_masks\[2\] .* the mask is labels != -100"),
        ],
    )
    def test_a_wrong_mask_changes_nothing(self, tmp_path, masks, named, in_bulk):
        Corpus.write("chat", DOCUMENTS, "uint16", MASKS)
        with pytest.raises(ValueError, match=named):
            Corpus.write("chat", [[1], [2, 3], [4]], "uint16", in_bulk(masks))
        assert len(names_in(tmp_path)) == 3
        check(Corpus("chat"))

    @pytest.mark.parametrize("masks", ["masks.npy", 7, [None], [[0.5]], [[float("nan")]], [["1"]]])
    def test_what_is_no_mask_is_refused(self, masks):
        with pytest.raises((TypeError, ValueError), match="loss_masks"):
            Corpus.write("chat", [[1]], "uint16", masks)

    def test_a_resume_notices_that_they_are_gone(self, tmp_path):
        masked = Sequences(Corpus.write("chat", DOCUMENTS, "uint16", MASKS), 8)
        state = DataLoader(masked, 2).state_dict()
        (tmp_path / "chat.bin.loss").unlink()
        with pytest.raises(ValueError, match=r"fingerprint .* loss masks"):
            DataLoader(Sequences(Corpus("chat"), 8), 2).load_state_dict(state)

    def test_the_inspector_notices_that_too(self, tmp_path):
        most, _ = Corpus.write("chat", DOCUMENTS, "uint16", MASKS).split("6,1")
        (tmp_path / "run.json").write_text(json.dumps(DataLoader(Sequences(most, 8)).state_dict()))
        (tmp_path / "chat.bin.loss").unlink()
        assert "or loss masks" in refusal("document 0 --state run.json --corpus chat -w 1 -b 1")

    def test_a_corpus_is_written_with_them_even_onto_itself(self):
        corpus = Corpus.write("chat", DOCUMENTS, "uint16", MASKS)
        check(Corpus.write("copy", corpus, "uint16"))
        check(
            Corpus.write("copy", Corpus.from_arrow(pa.array(DOCUMENTS), pa.array(MASKS)), "int32")
        )
        plain = Corpus.write("plain", [[7, 8]], "uint16")
        assert not Path("plain.bin.loss").exists()
        Corpus.write("chat", Corpus(["chat", "plain"]).select([len(corpus), 5, 3]), "uint16")
        assert as_lists(Corpus("chat")) == [*as_lists(plain), DOCUMENTS[5], DOCUMENTS[3]]
        assert list(Path("chat.bin.loss").read_bytes()) == [1, 1, *MASKS[5], *MASKS[3]]

    def test_masks_with_no_target_are_refused(self):
        zeros = [[0] * len(document) for document in DOCUMENTS]
        Corpus.write("chat_0", DOCUMENTS, "uint16", MASKS)
        with pytest.raises(ValueError, match=r"loss_masks are all 0.*generation"):
            Corpus.write("chat_0", DOCUMENTS, "uint16", zeros)
        with pytest.raises(ValueError, match="generation"):
            Corpus.from_arrow(pa.array(DOCUMENTS), pa.array(zeros))
        check(Corpus("chat_0"))
        late = np.arange(200_000) == 199_999
        Corpus.write("chat_1", [late.astype(int)], "uint16", [late])
        assert len(Corpus(".")) == len(DOCUMENTS) + 1
        Path("chat_1.bin.loss").write_bytes(bytes(200_000))
        for paths in (".", "chat_1", ["chat_1"]):
            with pytest.raises(
                ValueError, match=r"mask \S*chat_1.bin.loss starts with nothing but 0"
            ):
                Corpus(paths)
        assert "chat_1.bin.loss" in refusal("corpus . --check")
        assert len(Corpus(["chat_0", "chat_1"])) == len(DOCUMENTS) + 1
        assert "chat_1.bin is all 0" in refusal("corpus chat_0 chat_1 --check")

    def test_the_check_reads_all_of_a_mask(self):
        Corpus.write("chat", [np.ones(10_000, int)], "uint16", [np.arange(10_000) % 4 == 0])
        assert [ask("corpus chat --check")[key] for key in ("percent_targets", "check")] == [
            25,
            "passed",
        ]
        np.memmap("chat.bin.loss", "uint8")[9001] = 77
        assert ask("corpus chat --check")["percent_targets"] == 25.01
        shutil.copy("chat.bin.loss", "mask.npy")
        assert "but has 77" in refusal("corpus chat --loss-masks mask.npy --check")

    def test_a_folder_notices_that_one_is_gone(self):
        Corpus.write("chat_0", DOCUMENTS, "uint16", MASKS)
        Corpus.write("chat_1", DOCUMENTS, "uint16")
        with pytest.raises(ValueError, match=r"lacks .*chat_1\.bin\.loss"):
            Corpus(".")
        assert len(Corpus(["chat_0", "chat_1"])) == 2 * len(DOCUMENTS)


class TestNamed:
    OLMO = {"paths": "token_ids_*.npy", "dtype": "uint32", "loss_masks": "labels_mask_*.npy"}  # noqa: RUF012

    @pytest.fixture(autouse=True)
    def _files(self, _in_folder):
        """As OLMo's are: bare arrays, in spite of their names."""
        for at, part in enumerate((slice(0, 3), slice(3, None))):
            joined(DOCUMENTS[part], "uint32").tofile(f"token_ids_{at}.npy")
            joined(MASKS[part], bool).tofile(f"labels_mask_{at}.npy")

    @pytest.mark.parametrize("mmap", [None, False])
    def test_by_a_glob_or_a_list(self, mmap):
        check(Corpus(**self.OLMO, mmap=mmap))
        listed = {"loss_masks": ["labels_mask_0.npy", "labels_mask_1.npy"]}
        check(Corpus(**self.OLMO | listed, mmap=mmap))

    @pytest.mark.parametrize("kind", [bool, "uint8", "int8"])
    def test_with_a_header(self, kind):
        np.save("tokens.npy", joined(DOCUMENTS, "int32").reshape(-1, 6))
        np.save("mask.npy", joined(MASKS, kind).reshape(-1, 6))
        check(corpus := Corpus("tokens.npy", loss_masks="mask.npy"))
        corpus.save("rows.corpus")
        check(Corpus("rows.corpus", mmap=False))

    def test_a_manifest_keeps_them_when_it_moves(self, tmp_path, tmp_path_factory):
        command = "corpus 'token_ids_*' --dtype uint32 --loss-masks 'labels_mask_*'"
        assert ask(f"{command} --save all.corpus")["loss_masks"] == 2
        moved = tmp_path_factory.mktemp("moved")
        for path in tmp_path.iterdir():
            path.rename(moved / path.name)
        check(Corpus(moved / "all.corpus"))
        assert ask(f"corpus {moved}/all.corpus --check")["check"] == "passed"
        with pytest.raises(ValueError, match="cannot be added to the manifest"):
            Corpus(moved / "all.corpus", loss_masks=moved / "labels_mask_*")
        np.ones(14, bool).tofile(moved / "labels_mask_0.npy")
        assert "loss_checksum" in refusal(f"corpus {moved}/all.corpus --check")

    def test_shards_of_one_size_are_told_apart_by_name(self):
        for at in range(12):
            np.save(f"ids_{at}.npy", np.arange(4))
            np.save(f"mask_{at:02}.npy", np.ones(4, bool))
        with pytest.raises(ValueError, match=r"ids_10\.npy is given the loss mask .*mask_02\.npy"):
            Corpus("ids_*", loss_masks="mask_*")
        paths = [f"ids_{at}.npy" for at in range(12)]
        with pytest.raises(ValueError, match="one file for several"):
            Corpus(paths, loss_masks=["mask_00.npy"] * 12)
        Corpus(paths, loss_masks="mask_*")

    def test_from_a_bucket(self, tmp_path, store):
        bucket, options = store.bucket(tmp_path), {"storage_options": store.storage_options}
        remote = {name: bucket.url(self.OLMO[name]) for name in ("paths", "loss_masks")}
        check(Corpus(**self.OLMO | remote, **options))
        Corpus(**self.OLMO | {"loss_masks": remote["loss_masks"]}, **options).save("half.corpus")
        check(Corpus("half.corpus", **options))

    @pytest.mark.parametrize(
        ("masks", "error", "named"),
        [
            ("labels_mask_0.npy", ValueError, "one file for each token file.* gives 1, .* for 2"),
            (
                ["labels_mask_1.npy", "labels_mask_0.npy"],
                ValueError,
                "labels_mask_1.npy is too long or does not match .*token_ids_0.npy.* 14 .* 712",
            ),
            ("*.npy", ValueError, "token_ids_0.npy is among both"),
            ("masks_*.npy", FileNotFoundError, "masks_"),
            ([], ValueError, "loss_masks must not be empty"),
            (MASKS, TypeError, "loss_masks must be a path"),
        ],
    )
    def test_wrong_names_are_refused(self, masks, error, named):
        with pytest.raises(error, match=named):
            Corpus(**self.OLMO | {"loss_masks": masks})

    @pytest.mark.parametrize(
        ("mask", "named"),
        [
            (np.ones(14, "int64"), "must have a byte a token, in C order, but has int64"),
            (np.ones((2, 7), bool, order="F"), "in C order"),
            (np.ones(13, bool), "truncated or does not match .* 14 tokens, and this has 13"),
            (np.arange(14, dtype="uint8"), "must hold only 0 and 1, but has 2"),
        ],
    )
    def test_a_file_that_is_no_mask_is_refused(self, mask, named):
        np.save("labels_mask_0.npy", mask)
        with pytest.raises(ValueError, match=f"labels_mask_0.npy .*{named}"):
            Corpus(**self.OLMO)


def chunked(rows, kind, *cuts):
    """In slices of a longer array, whose offsets do not start at 0."""
    whole, ends = pa.array([rows[0], *rows], kind)[1:], [0, *cuts, len(rows)]
    return pa.chunked_array([whole[start:stop] for start, stop in pairwise(ends)])


class TestArrow:
    @pytest.mark.parametrize("cuts", [(), (2, 2, 5), (1, 3)])
    @pytest.mark.parametrize("kind", [pa.bool_(), pa.int8(), pa.int32(), pa.int64()], ids=str)
    def test_a_column_is_read_or_written(self, kind, cuts):
        tokens = chunked(DOCUMENTS, pa.large_list(pa.int32()), 2, 2, 5)
        masks = chunked(
            [list(map(kind.to_pandas_dtype(), m)) for m in MASKS], pa.list_(kind), *cuts
        )
        check(Corpus.from_arrow(tokens, loss_masks=masks))
        check(Corpus.write("a", tokens, "uint16", masks))
        check(Corpus.write("b", iter(tokens.chunks), "uint16", MASKS))
        tables = pa.table({"ids": tokens, "score": range(7)}).to_reader(3)
        check(Corpus.write("c", tables, "uint16", masks.chunks))
        assert as_lists(Corpus("c")) == DOCUMENTS

    @pytest.mark.parametrize(
        ("masks", "error", "named"),
        [
            ([[1], [1, 1]], ValueError, "loss_masks has 2 rows, but the column has 3"),
            ([[1], [1, 1], [1, 1]], ValueError, r"loss_masks\[2\] has 2 values, but its .* 1 tok"),
            ([[1], [-100, 3], [4]], ValueError, "labels != -100"),
            ([[1], None, [1]], ValueError, "loss_masks has null"),
            ([1, 1, 1], TypeError, "loss_masks must hold lists"),
        ],
    )
    def test_a_wrong_column_is_refused(self, masks, error, named):
        with pytest.raises(error, match=named):
            Corpus.from_arrow(chunked([[1], [2, 3], [4]], None, 1), pa.array(masks))

    def test_a_token_that_does_not_fit_names_its_document(self):
        column = pa.array([[1, 2]] * 5000 + [[], [3, 70_000]])
        with pytest.raises(ValueError, match=r"documents\[5002\] has the token 70000"):
            Corpus.write("a", [[7], column], "uint16")

    def test_a_flat_array_is_still_one_document(self):
        assert as_lists(Corpus.write("a", [pa.array([1, 2]), [3]], "uint8")) == [[1, 2], [3]]

    def test_the_columns_of_a_dataset(self):
        import datasets

        rows = datasets.Dataset.from_dict({"input_ids": DOCUMENTS, "assistant_masks": MASKS})
        check(Corpus.from_arrow(rows["input_ids"], rows["assistant_masks"]))
        backwards = rows.select(range(6, -1, -1)).flatten_indices()
        picked = backwards.select(range(6, -1, -1)).with_format("torch")
        check(Corpus.write("a", picked["input_ids"], "uint16", picked["assistant_masks"]))
        with pytest.raises(TypeError, match="pass one column"):
            Corpus.write("b", rows, "uint16")
        doubled = rows.with_transform(lambda b: {"input_ids": [d * 2 for d in b["input_ids"]]})
        assert Corpus.write("b", doubled["input_ids"], "uint16").num_tokens == 2 * 726
