"""Which tokens make which sample, and in what order."""

from collections import Counter

import numpy as np
import pytest

from tests.data.test_indexed import write_with_megatron
from xbackend.data.samples import Epochs, blend, permute, split_range
from xbackend.data.sources import Corpus
from xbackend.data.tokens import open_splits
from xbackend.errors import InputError
from xbackend.job.schema import Data


def counting_corpus(name, first_token, token_count, weight=None):
    """Write a corpus whose tokens count up from `first_token`, so that a sample shows where it came from."""
    tokens = np.arange(first_token, first_token + token_count)
    prefix = write_with_megatron(name, np.array_split(tokens, 3))
    return Corpus(name, (prefix,), weight)


def first_tokens(dataset, count=None):
    """Return the first token of each of the first `count` samples, or of one epoch's."""
    return [int(dataset[index]["tokens"][0]) for index in range(count or len(dataset))]


def test_samples_start_at_multiples_of_the_length_and_end_in_the_next_token():
    train = open_splits([counting_corpus("a", 0, 14)], Data(seq_len=4, shuffle=False), vocabulary=100, seed=0).train
    samples = [train[index]["tokens"].tolist() for index in range(len(train))]
    assert samples == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert train[2]["labels"].tolist() == [9, 10, 11, 12]


def test_the_parts_are_consecutive_and_held_out_ones_ignore_the_seed():
    corpora = [counting_corpus("a", 0, 401)]
    data = Data(seq_len=4, split=[90, 7, 3])
    splits = open_splits(corpora, data, vocabulary=999, seed=1)
    assert sorted(first_tokens(splits.train)) == list(range(0, 360, 4))
    assert sorted(first_tokens(splits.validation)) == list(range(360, 388, 4))
    assert sorted(first_tokens(splits.test)) == list(range(388, 400, 4))

    reseeded = open_splits(corpora, data, vocabulary=999, seed=2)
    assert first_tokens(splits.train) != first_tokens(reseeded.train)
    assert first_tokens(splits.validation) == first_tokens(reseeded.validation)


@pytest.mark.parametrize(
    ("count", "shares", "sizes"),
    [
        (1000, [949, 50, 1], [949, 50, 1]),
        (10, [949, 50, 1], [8, 1, 1]),
        (10, [1, 0, 1], [5, 0, 5]),
        (1, [1, 9], [1, 0]),
    ],
)
def test_a_nonzero_share_gets_at_least_one_sample(count, shares, sizes):
    assert [len(part) for part in split_range(count, shares)] == sizes


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_each_epoch_has_every_sample_once(size):
    epochs = Epochs(range(size), seed=5)
    first = [epochs[position] for position in range(size)]
    second = [epochs[position] for position in range(size, 2 * size)]
    assert sorted(first) == sorted(second) == list(range(size))
    # Three samples have so few orders that two epochs may well have the same.
    if size > 3:
        assert first != second


def test_the_shuffle_mixes_and_needs_no_memory():
    order = [permute(index, 1000, 0) for index in range(1000)]
    assert abs(np.corrcoef(range(1000), order)[0, 1]) < 0.1
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.1

    tenths_reached = {permute(index, 10**13, 0) // 10**12 for index in range(200)}
    assert len(tenths_reached) == 10


def test_the_order_never_changes():
    """Runs are compared and continued across releases."""
    epochs = Epochs(range(10), seed=42)
    assert [epochs[position] for position in range(12)] == [8, 1, 3, 6, 5, 0, 9, 7, 4, 2, 0, 8]


def test_every_stretch_of_a_blend_follows_the_weights():
    weights = {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.05}
    datasets = []
    for name in weights:
        datasets.append([(name, index) for index in range(1000)])
    mix = blend(datasets, list(weights.values()))

    drawn = [mix[position] for position in range(1000)]
    for length in (20, 137, 1000):
        counts = Counter(name for name, _ in drawn[:length])
        for name, weight in weights.items():
            assert abs(counts[name] - length * weight) <= 1
    assert [index for name, index in drawn if name == "c"] == list(range(150))


def test_a_small_corpus_with_a_large_weight_is_repeated():
    train = open_splits(
        [counting_corpus("a", 0, 9, 3), counting_corpus("b", 100, 401, 1)], Data(seq_len=4), vocabulary=999, seed=0
    ).train
    assert Counter(start for start in first_tokens(train, 40) if start < 100) == {0: 15, 4: 15}


def test_corpora_without_weights_are_one_epoch_together():
    train = open_splits(
        [counting_corpus("a", 0, 9), counting_corpus("b", 100, 13)], Data(seq_len=4), vocabulary=999, seed=0
    ).train
    assert sorted(first_tokens(train)) == [0, 4, 100, 104, 108]


def test_too_little_data_and_out_of_vocabulary_tokens_raise_errors():
    with pytest.raises(InputError, match="a is too short to give a training sample of 17 tokens"):
        open_splits([counting_corpus("a", 0, 16)], Data(seq_len=16), vocabulary=99, seed=0)
    with pytest.raises(InputError, match="too short to give a validation sample"):
        open_splits([counting_corpus("a", 0, 17)], Data(seq_len=16, split=[9, 1]), vocabulary=99, seed=0)
    with pytest.raises(InputError, match=r"a.bin: token 7 is 7, but the model's vocabulary has only 7"):
        open_splits([counting_corpus("a", 0, 17)], Data(seq_len=16), vocabulary=7, seed=0).train[0]
