"""A sharded model lives as long as its output may need it, and no longer."""

import gc
import weakref

import pytest
import torch
from torch import nn

import nbkit


def dropped_after_forward():
    """The input, the output, a feature from inside, and a weak reference to the model."""
    model, features = nbkit.wrap_fsdp(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))), []
    with model[0].register_forward_hook(lambda *call: features.append(call[2] * 2)):
        output = model(x := torch.ones(2, requires_grad=True))
    return x, output, features.pop(), weakref.ref(model)


def go_back_twice():
    x, output, _, model = dropped_after_forward()
    gradients, lives = [], []
    for retain_graph in (True, False):
        gc.collect()
        lives.append(model() is not None)
        output.sum().backward(retain_graph=retain_graph)
        gradients.append(x.grad.clone())
    gc.collect()
    torch.testing.assert_close(gradients[1], 2 * gradients[0])
    return [*lives, model() is not None]


def test_the_output_keeps_the_model_until_its_graph_is_freed(group):
    assert group.run(go_back_twice) == [[True, True, False]] * 2


def go_back_from_a_feature():
    feature = dropped_after_forward()[2]
    gc.collect()
    with pytest.raises(RuntimeError, match="Keep the model in a variable"):
        feature.sum().backward()


def test_backward_into_a_deleted_model_says_what_to_do(group):
    group.run(go_back_from_a_feature)


def is_freed_after_compiling():
    model = nbkit.wrap_fsdp(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    torch.compile(model, backend="eager")(torch.ones(2)).sum().backward()
    kind, model = type(model), weakref.ref(model)
    gc.collect()
    return model() is None, kind.__name__


def test_neither_the_compiler_nor_its_class_keeps_a_model(group):
    assert group.run(is_freed_after_compiling) == [(True, "FSDPSequential")] * 2
