"""Files from megatron-core's and datatrove's own writers, and Megatron's reading of ours."""

import numpy as np
import pytest
import torch
from support.corpora import as_lists

from shardeck import Corpus, Sequences

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
# Each ends in token 0.
DOCUMENTS = [[*RANDOM.integers(1, 120, n).tolist(), 0] for n in RANDOM.integers(0, 60, 150)]


@pytest.fixture(scope="module")
def megatron():
    from support import megatron

    return megatron


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_megatrons_writer(tmp_path, megatron, dtype, multimodal):
    documents = [[], *DOCUMENTS, [], []]
    builder = megatron.indexed_dataset.IndexedDatasetBuilder(f"{tmp_path}/c.bin", dtype, multimodal)
    for at, document in enumerate(documents):
        for sequence in np.array_split(document, 1 + at % 3) if document else ():
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{tmp_path}/c.idx")
    corpus = Corpus(tmp_path / "c")
    assert (as_lists(corpus), corpus[1].dtype) == (documents, dtype)
    ours = Corpus.write(tmp_path / "ours", documents, dtype)
    assert list(map(as_lists, Sequences(corpus, 50))) == list(map(as_lists, Sequences(ours, 50)))


def test_megatrons_writer_when_no_document_is_ended(tmp_path, megatron):
    builder = megatron.indexed_dataset.IndexedDatasetBuilder(f"{tmp_path}/c.bin")
    for document in DOCUMENTS:
        builder.add_item(torch.tensor(document))
    builder.finalize(f"{tmp_path}/c.idx")
    assert as_lists(Corpus(tmp_path)) == DOCUMENTS


def test_megatron_reads_what_we_write(tmp_path, megatron):
    documents = [*DOCUMENTS, [], [65_535]]
    Corpus.write(tmp_path / "c", documents, "uint16")
    theirs = megatron.indexed_dataset.IndexedDataset(f"{tmp_path}/c")
    assert [theirs[at].tolist() for at in range(len(theirs))] == documents
    assert theirs.document_indices.tolist() == list(range(len(documents) + 1))


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("split", ["100,0,0", "969,30,21", "3,1,0"])
def test_unshuffled_items_and_splits_are_megatrons(tmp_path, megatron, monkeypatch, isolate, split):
    class NoShuffle(np.random.RandomState):
        def shuffle(self, values):
            pass

    monkeypatch.setattr(np.random, "RandomState", NoShuffle)
    parts = Corpus.write(tmp_path / "c", DOCUMENTS, "uint16").split(split)
    datasets = megatron.gpt_datasets(tmp_path / "c", 16, tmp_path, isolate=isolate, split=split)
    for part, theirs in zip(parts, datasets, strict=True):
        assert len(part) == (0 if theirs is None else len(theirs.indices))
        if len(part):
            ours = Sequences(part, 16, shuffle=False, isolate_documents=isolate, style="megatron")
            expected = [theirs[index] for index in range(len(theirs))]
            torch.testing.assert_close(list(ours), expected, rtol=0, atol=0)


@pytest.mark.parametrize("token_size", [2, 4])
@pytest.mark.parametrize("extras", [False, True])
def test_datatroves_writer(tmp_path, token_size, extras):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    documents = [*DOCUMENTS, [], [256**token_size - 1, 0]]
    for name, some in (("0.ds", documents[:70]), ("1.ds", documents[70:])):
        file = TokenizedFile(
            str(tmp_path),
            name,
            save_loss_metadata=extras,
            save_final_metadata=extras,
            tokenizer_name_or_path="a|tokenizer",
            token_size=token_size,
        )
        for document in some:
            file.write(document, np.array(document) % 2 == 0)
        file.close()
    corpus = Corpus(tmp_path)
    assert (as_lists(corpus), corpus[0].itemsize) == (documents, token_size)
    for item in Sequences(corpus, 50, isolate_documents=False, style="megatron"):
        assert torch.equal(item["loss_mask"] == 0, (item["labels"] % 2 == 1) & extras)


@pytest.fixture
def tokenize(tmp_path):
    """Runs a step of datatrove as three tasks, of which the second gets no documents."""
    import tokenizers
    from datatrove.data import Document

    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(120)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(f"{tmp_path}/tokenizer.json")

    def run(step, folder, **options):
        options |= {"tokenizer_name_or_path": f"{tmp_path}/tokenizer.json", "eos_token": "w0"}
        for rank, some in enumerate((DOCUMENTS[:70], [], DOCUMENTS[70:])):
            texts = (" ".join(f"w{token}" for token in document[:-1]) for document in some)
            step(str(folder), **options).run((Document(text, "id") for text in texts), rank, 3)

    return run


@pytest.mark.parametrize("name", [None, "web10B"])
@pytest.mark.parametrize("options", [{"shuffle_documents": False}, {"max_tokens_per_file": 500}])
def test_datatroves_folders_are_quiet(tmp_path, tokenize, name, options):
    from datatrove.pipeline.tokens import DocumentTokenizer

    tokenize(DocumentTokenizer, tmp_path / "out", save_filename=name, **options)
    assert sorted(as_lists(Corpus(tmp_path / "out"))) == sorted(DOCUMENTS)


def test_datatroves_megatron_folder_is_quiet(tmp_path, tokenize):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronDocumentTokenizer

    tokenize(MegatronDocumentTokenizer, tmp_path / "out", save_filename="web")
    assert as_lists(Corpus(tmp_path / "out")) == DOCUMENTS


def test_datatroves_merged_folder(tmp_path, tokenize):
    from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger

    merged = tmp_path / "merged"
    tokenize(DocumentTokenizer, tmp_path / "out")
    DocumentTokenizerMerger(f"{tmp_path}/out", str(merged), "web", max_tokens_per_file=2000).run()
    assert (merged / "web.ds.metadata").exists()
    for paths in (merged, merged / "*", merged / "*.ds", sorted(merged.iterdir())):
        assert sorted(as_lists(Corpus(paths))) == sorted(DOCUMENTS)
    first_two = as_lists(Corpus(merged / "00[01]*"))
    for file in merged.glob("002_*"):
        file.unlink()
    with pytest.raises(ValueError, match=f"counts {sum(map(len, DOCUMENTS)):,} tokens, but"):
        Corpus(merged)
    assert as_lists(Corpus(sorted(merged.glob("*.ds")))) == first_two


@pytest.mark.parametrize("cache", ["", "c/cache"])
def test_megatrons_cache_is_not_tokens(tmp_path, megatron, cache):
    Corpus.write(tmp_path / "c", DOCUMENTS, "uint16")
    megatron.gpt_datasets(tmp_path / "c", 16, tmp_path / cache)
    assert len(list((tmp_path / cache).glob("*.npy"))) == 3
    assert as_lists(Corpus(tmp_path)) == as_lists(Corpus(tmp_path / "c")) == DOCUMENTS
