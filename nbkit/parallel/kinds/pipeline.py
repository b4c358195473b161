"""``torch.distributed.pipelining``."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from nbkit._torch import pipelining
from nbkit._torch.modules import children_of
from nbkit.parallel.adapter import Adapter, Pool, Reduction
from nbkit.parallel.gathering import same


class Pipeline(Adapter):
    """Each rank runs other modules. A stage holds one, and a schedule holds this rank's stages."""

    label = "pipeline"
    splits = True

    def covers(self, cls: type) -> bool:
        return pipelining.is_stage(cls) or pipelining.is_schedule(cls)

    def find(self) -> list[Any]:
        return pipelining.stages_and_schedules()

    def reset(self, value: Any) -> None:
        pipelining.abandon_step(value)
        for module in self.stages(value).values():
            module.zero_grad()

    def watch(self, on_accumulating: Callable[[], None]) -> None:
        pipelining.track()

    @contextlib.contextmanager
    def visiting(self, *, alone: bool) -> Iterator[None]:
        yield
        for each in self.find():
            if pipelining.is_schedule(type(each)) and self.stages(each):
                pipelining.spare_state_once(each)

    def stages(self, value: Any) -> dict[int, nn.Module]:
        return {stage.stage_index: stage.submod for stage in pipelining.stages_of(value)}

    def all_stages(self) -> list[tuple[int, nn.Module]]:
        stages = (each for each in self.find() if pipelining.is_stage(type(each)))
        return [item for stage in stages for item in self.stages(stage).items()]

    def gather(self, value: Any, pool: Pool) -> Reduction:
        if pipelining.is_stage(type(value)):
            return same, (value.submod,)
        return _join, (pool(self.stages(value), pipelining.stages_of(value)[0].group),)


class Stages(nn.Sequential):
    """A pipeline's modules, run one after another in one process.

    As in a schedule, a stage that returns several tensors passes them as several arguments, and keyword
    arguments go to every stage.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for stage in self:
            output = stage(*args, **kwargs)
            args = tuple(output) if isinstance(output, tuple | list) else (output,)
        return output


def _join(parts: list[dict[int, nn.Module]]) -> nn.Module:
    by_place = {place: module for part in parts for place, module in part.items()}
    modules = [by_place[place] for place in sorted(by_place)]
    layers = [item for module in modules for item in children_of(module).items()]
    # Slices of one Sequential keep their names, and so make up that model again.
    are_slices = all(type(module) is nn.Sequential for module in modules) and len(dict(layers)) == len(layers)
    whole = nn.Sequential(OrderedDict(layers)) if are_slices else Stages(*modules)
    whole.training = modules[0].training
    return whole
