import functools

from nbkit.object_graph import reachable, referents


def test_each_object_is_found_once_nearest_first_also_in_a_cycle():
    inner = [1.5]
    outer = [[inner], inner]
    inner.append(outer)
    found, is_cut_short = reachable(outer, referents, 100)
    assert found[0] is outer
    assert sorted(map(id, found[1:])) == sorted(map(id, outer))
    assert not is_cut_short


def test_a_walk_says_whether_its_limit_left_anything_out():
    value = [[] for _ in range(9)]
    assert [reachable(value, referents, limit).is_cut_short for limit in (9, 10)] == [True, False]


def test_numbers_and_opaque_objects_use_up_none_of_the_limit():
    value = [list(range(1000)), {"hidden": [[] for _ in range(1000)]}]
    assert not reachable(value, functools.partial(referents, opaque=dict), 3).is_cut_short
