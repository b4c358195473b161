"""One adapter for each tracker whose scalars a rank charts: TensorBoard, W&B, Hugging Face and Lightning.

An adapter wraps a method once the program has imported its library. The method runs as it always does, and a
tracker that it calls in turn is not charted, so each scalar appears once.
"""

import fnmatch
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch.late_import import when_imported
from nbkit.display.muting import is_uncharted, uncharted
from nbkit.monitor.metrics import steering
from nbkit.monitor.metrics.tracked_runs import Scalars, chart

Adapter = Callable[..., Scalars | None]
"""It is given a method's arguments, and returns the scalars among them."""


def _add_scalar(
    writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any
) -> Scalars:
    return _to_tensorboard(writer, global_step, {tag: scalar_value})


def _add_scalars(
    writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any
) -> Scalars:
    return _to_tensorboard(writer, global_step, {f"{main_tag}/{t}": v for t, v in tag_scalar_dict.items()})


def _to_tensorboard(writer: Any, step: Any, values: Mapping[str, Any]) -> Scalars:
    folder = getattr(writer, "log_dir", None) or writer.logdir
    return Scalars("TensorBoard", writer, str(folder), None if step is None else int(step), values)


@dataclass
class _WandbSteps:
    """A W&B run's next step, the step metrics of ``define_metric`` by pattern, and their last values."""

    next: int | None = None
    #: The restore that the last value followed, and the lowest step that is charted from now on.
    branch: steering.Branch | None = None
    lowest: int = 0
    axes: dict[str, str] = field(default_factory=dict)
    positions: dict[str, Any] = field(default_factory=dict)


_wandb_steps = WeakIdKeyDictionary()


def _steps_of(run: Any) -> _WandbSteps:
    steps: _WandbSteps = _wandb_steps.setdefault(run, _WandbSteps())
    return steps


def _wandb_define_metric(run: Any, name: str, step_metric: Any = None, *_: Any, **__: Any) -> None:
    if step_metric:
        _steps_of(run).axes[name] = getattr(step_metric, "name", step_metric)


def _wandb_log(run: Any, data: Any, step: Any = None, commit: bool | None = None, **_: Any) -> Scalars | None:
    steps, values = _steps_of(run), dict(_flattened(data))
    commits = bool(commit or (step is None and commit is None))
    if steps.next is None:  # asking for the step takes a round trip to another process, so it is done once
        steps.lowest = steps.next = run.step - commits if run.resumed else 0
    elif steps.branch != steering.present_branch():  # the program's own step has gone back with it
        steps.lowest = 0
    steps.branch = steering.present_branch()
    if step is not None and step < steps.lowest:  # W&B drops these too
        return None
    at = steps.next if step is None else int(step)
    steps.lowest = at + commits
    steps.next = max(steps.next, steps.lowest)
    steps.positions |= {axis: values.pop(axis) for axis in steps.axes.values() if axis in values}
    axes = (axis for pattern, axis in reversed(steps.axes.items()) if fnmatch.filter(values, pattern))
    position = float(steps.positions.get(next(axes, ""), at))
    name = run.name or run.project or "wandb"
    return Scalars("W&B", run, name, int(position) if position.is_integer() else at, values)


def _flattened(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in data.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _trainer_log(handler: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> Scalars:
    return Scalars("Trainer", handler, str(args.run_name or args.output_dir), state.global_step, logs)


def _lightning_log(connector: Any, metrics: Any, step: int | None = None) -> Scalars:
    trainer, values = connector.trainer, dict(metrics)
    if step is None:  # as Lightning chooses it for its own loggers
        step = int(values.pop("step", trainer.fit_loop.epoch_loop._batches_that_stepped))
    return Scalars("Lightning", trainer, type(trainer.lightning_module).__name__, step, values)


def _nothing(*_: Any, **__: Any) -> None:
    """Hyperparameters are written with placeholder scalars, which belong on no chart."""


_WRITER = {"add_scalar": _add_scalar, "add_scalars": _add_scalars, "add_hparams": _nothing}
_ADAPTERS: dict[str, Mapping[str, Adapter]] = {
    "torch.utils.tensorboard.writer:SummaryWriter": _WRITER,  # type: ignore[dict-item]
    "tensorboardX.writer:SummaryWriter": _WRITER,  # type: ignore[dict-item]
    "wandb.sdk.wandb_run:Run": {"log": _wandb_log, "define_metric": _wandb_define_metric},
    "transformers.trainer_callback:CallbackHandler": {"on_log": _trainer_log},
}
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _connector = f"{_package}.trainer.connectors.logger_connector.logger_connector:_LoggerConnector"
    _ADAPTERS[_connector] = {"log_metrics": _lightning_log}
for _package in ("lightning.fabric", "lightning_fabric", "lightning.pytorch", "pytorch_lightning"):
    _ADAPTERS[f"{_package}.loggers.tensorboard:TensorBoardLogger"] = {"log_hyperparams": _nothing}


def chart_trackers() -> None:
    """Have this process chart what it gives to trackers. It imports none of them."""
    for target, adapters in _ADAPTERS.items():
        module, name = target.split(":")
        when_imported(module, functools.partial(_wrap_all, module, name, adapters))


def _wrap_all(module: str, name: str, adapters: Mapping[str, Adapter]) -> None:
    cls: Any = getattr(sys.modules[module], name, None)
    for method, adapter in adapters.items():
        if original := getattr(cls, method, None):
            setattr(cls, method, _charting(original, adapter, os.getpid()))


def _charting(method: Callable[..., Any], adapter: Adapter, pid: int) -> Callable[..., Any]:
    has_failed = False

    @functools.wraps(method)
    def charting(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_failed
        with uncharted():
            result = method(*args, **kwargs)
        try:
            # A fork, such as a DataLoader's worker, has no link to the notebook.
            if os.getpid() == pid and (scalars := adapter(*args, **kwargs)) and not is_uncharted():
                chart(scalars)
        except Exception as error:  # another version of the library must not cost the run
            if not has_failed:
                logging.getLogger("nbkit").warning("nbkit cannot chart %s: %r", method.__qualname__, error)
            has_failed = True
        return result

    return charting
