from requant import RESET
from requant.data.dataset import Dataset


def dataset(samples, stateful=False):
    return Dataset(lambda: iter(samples), stateful)


def test_every_fourth_sample_or_sequence_is_held_out():
    kept, held = dataset(range(9)).split()
    assert (list(kept), list(held)) == ([0, 1, 2, 4, 5, 6, 8], [3, 7])
    kept, held = dataset([RESET, 0, 1, RESET, 2, RESET, RESET, 3, RESET, 4, 5, RESET, 6], stateful=True).split()
    assert list(held) == [4, 5, RESET] and list(kept)[-3:] == [3, RESET, 6]
    assert dataset([0, 1, 2]).split() is None and dataset(range(9), stateful=True).split() is None


def test_a_spread_spans_the_samples_unless_there_is_state():
    assert list(dataset(range(100)).spread(4)) == [0, 25, 50, 75]
    assert list(dataset(range(3)).spread(4)) == [0, 1, 2]
    assert list(dataset(range(100), stateful=True).spread(4)) == [0, 1, 2, 3]


def test_a_head_keeps_its_resets_counts_only_feeds_and_reads_no_further():
    def read():
        yield from (0, RESET, 1)
        raise AssertionError

    head = Dataset(read).head(2)
    assert (list(head), len(head)) == ([0, RESET, 1], 2)
    assert Dataset(read) and not dataset([RESET])
