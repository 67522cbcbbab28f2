import pytest

from tact_jax.training.weighting import assign_loss_groups, compute_token_weights


def test_groups_have_balanced_lengths():
    assert assign_loss_groups([10, 10], 20) == [0, 0]
    assert assign_loss_groups([9, 4, 3, 2, 3], 20) == [0, 1, 1, 0, 1]


def test_groups_are_weighted_by_action_count():
    weights = compute_token_weights([0, 1, 1, 0, 1], [5, 1, 1, 3, 2])
    assert weights == pytest.approx([2 / 5 / 8, 3 / 5 / 4, 3 / 5 / 4, 2 / 5 / 8, 3 / 5 / 4])
