from contextlib import suppress

import pytest
import torch
from torch import nn

from nbkit.runtime import compile_model, compile_options
from nbkit.runtime.blocks import find_blocks
from tests.training.models import Block, Net


@pytest.mark.parametrize(("blocks", "linears"), [(False, 7), (True, 2), (Block, 2)])
def test_keys_and_results_are_unchanged_and_like_blocks_share_a_graph(blocks, linears):
    graphs = []
    torch.compiler.reset()
    model, tokens = Net(), torch.arange(6)
    keys, expected = list(model.state_dict()), model(tokens)
    compile_model(
        model, blocks=blocks, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    torch.testing.assert_close(model(tokens), expected)
    assert list(model.state_dict()) == keys
    assert {graph.code.count("_nn.linear(") for graph in graphs} == {linears}
    assert len(graphs) == 1


def test_options_hold_inside_the_block_only():
    import torch._inductor.config
    import torch.fx.experimental._config as shapes

    def settings():
        return (
            torch._dynamo.config.recompile_limit,
            shapes.use_duck_shape,
            torch._inductor.config.conv_1x1_as_mm,
        )

    before = settings()
    with suppress(KeyError), compile_options(recompile_limit=77, duck_shapes=False, preset="conv"):
        inside = settings()
        raise KeyError
    assert inside == (77, False, True)
    assert settings() == before


def test_blocks_are_found_inside_stages_and_lists_without_a_forward():
    stages = nn.Sequential(nn.Sequential(Block(), Block()), nn.Sequential(Block(), Block()))
    assert find_blocks(stages) == [block for stage in stages for block in stage]
    pairs = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
    assert find_blocks(pairs) == [block for pair in pairs for block in pair]
    mlp = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    assert find_blocks(mlp) == [mlp[0], mlp[2]]
    mlp[1].inplace = True
    assert find_blocks(mlp) == []


def test_refusals():
    with pytest.raises(ValueError, match="mode='fast'"):
        compile_model(Net(), mode="fast")
    with pytest.raises(ValueError, match="no repeated blocks"):
        compile_model(nn.Linear(1, 1), blocks=True)
    with pytest.raises(ValueError, match="no block of class Conv2d"):
        compile_model(Net(), blocks=nn.Conv2d)
    with pytest.raises(ValueError, match="redefined"):
        compile_model(Net(), blocks=type("Block", (nn.Module,), {}))
    with pytest.raises(ValueError, match="preset='cnn'"), compile_options(preset="cnn"):
        pass
