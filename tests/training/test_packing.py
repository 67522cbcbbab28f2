import numpy as np
import pytest

from tact_jax.training.packing import PrefixTree, pack_sequences


def make_random_sequences(seed):
    generator = np.random.default_rng(seed)
    return {index: generator.integers(0, 2, generator.integers(1, 12)) for index in range(generator.integers(1, 30))}


@pytest.mark.parametrize("seed", range(20))
def test_tree_holds_each_prefix_once_and_subtree_ends_identify_ancestors(seed):
    sequences = make_random_sequences(seed)
    tree = PrefixTree.from_sequences(sequences)
    prefixes = {tuple(sequence[:end]) for sequence in sequences.values() for end in range(1, len(sequence) + 1)}
    assert len(tree.tokens) == len(prefixes)
    for path in tree.paths.values():
        assert [index for index in range(path[-1] + 1) if path[-1] < tree.subtree_ends[index]] == path.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_chunks_start_from_the_state_of_their_prefix(seed):
    sequences = make_random_sequences(seed)
    tree = PrefixTree.from_sequences(sequences)
    slots = {0: ()}  # A state is simulated by the tokens that it has consumed.
    states = {}
    for chunk in tree.split_into_chunks(3):
        for index in range(chunk.start, chunk.end):
            states[index] = (*slots[chunk.source_slot], *tree.tokens[chunk.start : index + 1])
        slots[chunk.target_slot] = states[chunk.end - 1]
    assert max(slots) < 8
    for key, path in tree.paths.items():
        assert states[path[-1]] == tuple(sequences[key])


def test_packs_respect_the_limit_and_keep_a_dialogue_together():
    histories = [np.arange(60) + 100 * dialogue for dialogue in range(5)]
    sequences = [np.append(history[:length], 9999) for history in histories for length in (20, 40, 60)]
    trees = pack_sequences(sequences, [index // 3 for index in range(15)], pack_tokens=130)
    assert [len(tree.tokens) for tree in trees] == [126, 126, 63]
    assert sorted(index for tree in trees for index in tree.paths) == list(range(15))
