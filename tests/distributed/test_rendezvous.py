import random
import time

import torch.distributed as dist

from nbkit.distributed.rendezvous import Rendezvous


def test_all_ranks_get_all_values_each_time_and_leave_no_keys_behind(group4):
    def meet_often():
        return [Rendezvous("often").meet((turn, dist.get_rank())) for turn in range(5)]

    def count_keys():
        return dist.group.WORLD.get_group_store().num_keys()

    assert group4.run(meet_often) == [[[(turn, rank) for rank in range(4)] for turn in range(5)]] * 4
    before = group4.run(count_keys)
    group4.run(meet_often)
    assert group4.run(count_keys) == before


def test_either_all_ranks_have_met_or_none_has(group4):
    def come_around_the_deadline():
        chance, outcomes = random.Random(dist.get_rank()), []
        for turn in range(30):
            dist.barrier()
            time.sleep(chance.random() * 0.02 + 0.2 * (turn == 0 and dist.get_rank() == 0))
            outcomes.append(Rendezvous("deadline").meet(timeout=0.015 if turn < 29 else 60) is not None)
        return outcomes

    first, *others = group4.run(come_around_the_deadline)
    assert others == [first] * 3
    assert first[-1]


def test_a_rank_that_came_alone_does_not_spoil_the_next_meeting(group):
    def meet_alone_and_then_together():
        alone = Rendezvous("twice").meet("early", timeout=0.05) if dist.get_rank() == 0 else None
        dist.barrier()
        return alone, Rendezvous("twice").meet(dist.get_rank())

    assert group.run(meet_alone_and_then_together) == [(None, [0, 1])] * 2
