"""The shortcut through shared memory, on real ranks that arrive at random moments."""

import random
import time
from unittest import mock

import torch.distributed as dist

from nbkit.distributed import unanimity
from nbkit.distributed.unanimity import is_unanimous
from tests.kernel import LONG_S

ROUNDS = 600
PATIENT_ROUNDS = 10
"""On a busy machine, the ranks may all come in time in none of the others."""


def values_in(number):
    """For each of four ranks. Most rounds are unanimous, and some have a value that is too large."""
    choose = random.Random(number).choice
    usual = choose([0, 1, 5, 7, 7, 9])
    return [choose([usual] * 15 + [2, 1 << 70]) for _ in range(4)]


def answers():
    delay, found = random.Random(dist.get_rank()).choice, []
    for number in range(ROUNDS):
        time.sleep(delay([0] * 20 + [0.002, 0.003, 0.004]))
        patience = LONG_S if number < PATIENT_ROUNDS else unanimity._PATIENCE_S
        with mock.patch.object(unanimity, "_PATIENCE_S", patience):
            found.append(is_unanimous(values_in(number)[dist.get_rank()]))
        if not found[-1]:
            dist.barrier()  # in place of the collective that all must then make
    return found


def test_all_ranks_get_one_answer_and_it_is_yes_only_for_equal_values(group4):
    first, *others = group4.run(answers)
    assert others == [first] * 3
    agreed = [set(values_in(number)) for number in range(ROUNDS) if first[number]]
    assert agreed
    assert all(len(values) == 1 and max(values) <= 7 for values in agreed)


def test_a_process_that_is_no_rank_of_a_local_group_takes_no_shortcut():
    assert not is_unanimous(1)
