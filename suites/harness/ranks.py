"""Checks that span the ranks. Every rank must call them, and all get the same answer."""

import torch
import torch.distributed as dist


def gather(value):
    """Every rank's value, in rank order."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_ranks_agree(model):
    """Replicas must hold the very same weights, to the last bit."""
    replicas = gather(torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
    differing = [rank for rank, replica in enumerate(replicas) if replica != replicas[0]]
    assert not differing, f"the weights on ranks {differing} differ from rank 0's"


def assert_adam_state_is_sharded(optimizer, model):
    """Each rank must hold some of Adam's state, and together they must hold it once."""
    held = gather(sum(state["exp_avg"].numel() for state in optimizer.state.values()))
    total = sum(parameter.numel() for parameter in model.parameters())
    padding = sum(held) - total  # ZeRO rounds up to two weights for each rank
    assert all(held) and 0 <= padding < 2 * len(held), f"the ranks hold state for {held} of the {total} weights"
