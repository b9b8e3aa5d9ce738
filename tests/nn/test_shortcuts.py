import pytest
import torch
from torch import nn

from pyro_ehr.nn.shortcuts import is_unpatched
from pyro_ehr.nn.threads import threads_for


@pytest.mark.parametrize(
    "patch",
    [
        lambda part: part.register_forward_hook(print),
        lambda part: part.register_forward_pre_hook(print),
        lambda part: part.register_full_backward_hook(print),
        lambda part: part.register_full_backward_pre_hook(print),
        lambda part: setattr(part, "forward", print),
    ],
)
def test_every_kind_of_patch_is_noticed(patch):
    part = nn.Linear(1, 1)
    assert is_unpatched(part)
    patch(part)
    assert not is_unpatched(part)


def test_only_a_small_loop_gives_up_its_threads_and_it_always_returns_them():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with threads_for(torch.empty(10**6)):
            assert torch.get_num_threads() == 2
        with pytest.raises(KeyboardInterrupt), threads_for(torch.empty(10)):
            assert torch.get_num_threads() == 1
            raise KeyboardInterrupt
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
