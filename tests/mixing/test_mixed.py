from tests.mixing import on_ranks
from tests.mixing.machine import Notebook, mix

MOVES = "train error deadlock interrupt kill push edit snapshot restore pause checkpoint attach align merge"


def test_any_moves_in_any_order_give_the_weights_of_one_process(tmp_path):
    with Notebook(tmp_path) as notebook:
        mix(notebook, examples=len(on_ranks.KINDS) + 1, moves=14)
    assert notebook.moves.keys() >= set(MOVES.split()), notebook.moves
