"""Sharding a model with FSDP2 in one call."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from nbkit._torch.fsdp_units import can_take_over
from nbkit._torch.instances import living
from nbkit._torch.tensors import is_batch_norm
from nbkit.distributed import get_device, get_world_size, is_initialized
from nbkit.parallel import is_sharded, unwrap
from nbkit.parallel.optimizers import parameters_in
from nbkit.runtime.blocks import BlockClasses, find_blocks
from nbkit.tensors import parse_dtype
from nbkit.training.forwards import Autocast, Recompute
from nbkit.training.fsdp.entry_points import add_entry_points, as_names, check_names
from nbkit.training.fsdp.guards import guard
from nbkit.training.fsdp.initial_weights import InitialWeights
from nbkit.training.fsdp.layer_hooks import hook_layers
from nbkit.training.fsdp.meshes import check_apart, check_mesh, gather_over, groups_of, mesh_for
from nbkit.training.fsdp.runtime import FSDPRuntime

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

M = TypeVar("M", bound=nn.Module)

STRATEGIES = ("full", "grad_op", "hybrid", "ddp")

_wrapped_with: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()


def wrap_fsdp(
    model: M,
    *,
    strategy: str = "full",
    blocks: BlockClasses | None = None,
    precision: str | torch.dtype | None = None,
    shard_size: int | None = None,
    activation_checkpointing: bool = False,
    cpu_offload: bool = False,
    init: Callable[[nn.Module], object] | None = None,
    mesh: "DeviceMesh | None" = None,
    methods: str | Iterable[str] = (),
) -> M:
    """Shard a model over the ranks, in place, and return it. All ranks start from rank 0's weights.

    Make the optimizer after this call.

    Args:
        model: The model. One built under ``torch.device("meta")`` is initialised a block at a time.
        strategy: "full" (ZeRO-3), "grad_op" (ZeRO-2), "hybrid" (shard within each host, and replicate across
            hosts) or "ddp" (replicate).
        blocks: The classes of the modules that are gathered one at a time. By default, those that repeat.
        precision: The dtype to compute in: "bf16", "fp16", or "auto" for bf16 where the GPU has it natively.
            Weights, gradients and outputs keep their own dtype.
        shard_size: For "hybrid", the number of ranks to shard over, in place of those of one host.
        activation_checkpointing: Recompute each block in backward.
        cpu_offload: Keep shards, gradients and optimizer state in host memory.
        init: For a model on the meta device, called with each module after its ``reset_parameters``.
        mesh: The ranks to shard over, such as ``mesh["dp"]`` for a model that is already tensor parallel.
        methods: Further methods or submodules that must gather weights as ``forward`` does. Common ones, such
            as ``encode``, ``decode`` and ``generate``, need no naming.

    Returns:
        The same model, whose parameters are now DTensors.

    Raises:
        TypeError: ``model`` is not a module.
        ValueError: An option is unknown or does not fit the others, or the ranks have built different models.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore"):  # Alone, it warns that nothing is sharded.
        ...     wrap_fsdp(nn.Linear(2, 2), strategy="grad_op")
        Linear(in_features=2, out_features=2, bias=True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"wrap_fsdp takes a module, such as Net(), not {model!r:.80}.")
    if strategy not in STRATEGIES:
        raise ValueError(
            f"strategy={strategy!r} is unknown. The strategies are {', '.join(map(repr, STRATEGIES))}."
        )
    if shard_size is not None and strategy != "hybrid":
        raise ValueError(f"shard_size={shard_size!r} applies to strategy='hybrid' only, not {strategy!r}.")
    if mesh is not None:
        check_mesh(mesh, strategy, shard_size)
    device = get_device()
    dtype = _compute_dtype(precision, device)
    options = {
        "strategy": strategy,
        "blocks": blocks,
        "precision": dtype,
        "shard_size": shard_size,
        "activation_checkpointing": activation_checkpointing,
        "cpu_offload": cpu_offload,
        "mesh": mesh,
        "methods": (names := as_names(methods)),
    }
    if _is_wrapped(model, options):
        return model
    units = find_blocks(model, blocks)
    if activation_checkpointing and not units:
        raise ValueError(
            f"{type(model).__name__} has no repeated blocks to recompute. Name their class in blocks=."
        )
    check_names(model, units, names)

    if is_initialized():
        mesh = mesh or mesh_for(strategy, shard_size, device)
        check_apart(model, mesh)
        _follow_first_rank(model, mesh)
        originals = [weakref.ref(parameter) for parameter in model.parameters() if not parameter.is_meta]
        _shard(model, units, mesh, strategy, dtype, cpu_offload, init)
        if can_take_over():
            runtime = FSDPRuntime([module for module in model.modules() if is_sharded(module)], mesh)
            add_entry_points(runtime, names)
            hook_layers(runtime)
            guard(runtime)
            runtime.when_restored += [partial(guard, runtime), partial(_note_options, model, options)]
        _warn_of_early_optimizer(originals)
    else:
        _run_alone(model, device, dtype, init)
    if activation_checkpointing:
        for unit in units:
            Recompute.install(unit)
    _note_options(model, options)
    return model


def _note_options(model: nn.Module, options: dict[str, Any]) -> None:
    _wrapped_with[model] = options


def _compute_dtype(precision: str | torch.dtype | None, device: torch.device) -> torch.dtype | None:
    if precision == "auto":
        # Older GPUs emulate bf16, more slowly than they run float32.
        return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else None
    dtype = None if precision is None else parse_dtype(precision)
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"precision={precision!r} is not supported. Use 'bf16', 'fp16', 'fp32' or 'auto'.")
    return dtype


def _is_wrapped(model: nn.Module, options: dict[str, Any]) -> bool:
    name = type(model).__name__.removeprefix("FSDP")
    if (before := _wrapped_with.get(model)) == options:
        warnings.warn(f"This {name} is already wrapped with these options, so nothing changed.", stacklevel=3)
        return True
    if before:
        changed = ", ".join(f"{key}={value!r}" for key, value in before.items() if options[key] != value)
        raise ValueError(f"This {name} is already wrapped, with {changed}. Build a new model to change that.")
    if any(map(is_sharded, model.modules())):
        raise ValueError(
            f"This {name}, or a part of it, is already sharded. Build a new model and wrap it once."
        )
    if unwrap(model) is not model:
        raise ValueError(
            f"Pass the model itself, not a {name} around it. To compile, use compile_model afterwards."
        )
    return False


def _follow_first_rank(model: nn.Module, mesh: Any) -> None:
    """Check that the ranks' models match and can be sharded, and copy rank 0's modes and frozen flags."""
    layout = [
        (name, tuple(t.shape), str(t.dtype))
        for name, t in (*model.named_parameters(), *model.named_buffers())
    ]
    training = {name: module.training for name, module in model.named_modules()}
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    (leader, (first, training, trainable)), *others = gather_over(
        groups_of(mesh), (layout, training, trainable)
    ).items()
    for rank, (theirs, _, _) in others:
        if theirs != first:
            odd = min(set(first) ^ set(theirs), default=("the order of parameters",))[0]
            raise ValueError(
                f"Ranks {leader} and {rank} built different models: {odd} differs. They must be alike."
            )
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(
                f"FSDP cannot shard {name}, which has no dimensions. Give it one, as in "
                "nn.Parameter(torch.ones(1)), or make it a buffer if it is not trained."
            )
    for name, module in model.named_modules():
        module.training = training.get(name, module.training)
    for parameter, flag in zip(model.parameters(), trainable, strict=True):
        parameter.requires_grad = flag


def _run_alone(model: nn.Module, device: torch.device, dtype: torch.dtype | None, init: Any) -> None:
    if get_world_size() > 1:
        raise RuntimeError(
            f"This process is one of {get_world_size()}, but has not joined them, so each would train "
            "a model of its own. Call nbkit.init_distributed() first."
        )
    warnings.warn(
        f"There is no process group, so the model is on {device.type}, whole. "
        "To shard it, call wrap_fsdp in a %%ranks cell or after nbkit.init_distributed().",
        stacklevel=3,
    )
    with InitialWeights(model, device, init) as weights:
        weights.prepare(model)
    model.to(device)
    if dtype in (torch.bfloat16, torch.float16):
        Autocast.install(model, device.type, dtype)


def _shard(
    model: nn.Module,
    units: list[nn.Module],
    mesh: Any,
    strategy: str,
    dtype: torch.dtype | None,
    offload: bool,
    init: Any,
) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    device = get_device()
    common: dict[str, Any] = {"mesh": mesh}
    if strategy in ("grad_op", "ddp"):
        common["reshard_after_forward"] = False
    if offload:
        common["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    policies = dict.fromkeys([*units, model], MixedPrecisionPolicy())
    if dtype is not None:
        own = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
        # Running statistics stay in float32, and batch norm refuses weights of another dtype.
        norms = [m for m in model.modules() if is_batch_norm(m) and next(m.parameters(), None) is not None]
        policies = dict.fromkeys(norms, MixedPrecisionPolicy())
        # Spectral norm multiplies the weight by buffers, which are never cast.
        as_built = MixedPrecisionPolicy(own, torch.float32, output_dtype=dtype)
        policies |= {m: as_built for m in model.modules() if m is not model and _derives_from_buffers(m)}
        policies |= {
            unit: MixedPrecisionPolicy(dtype, torch.float32) for unit in units if unit not in policies
        }
        policies.setdefault(model, MixedPrecisionPolicy(dtype, torch.float32, output_dtype=own))

    with InitialWeights(model, device, init, mesh) as weights:
        for unit in [*_without_ties(model, [unit for unit in policies if unit is not model]), model]:
            weights.prepare(unit)
            fully_shard(unit, mp_policy=policies[unit], **common)


def _derives_from_buffers(module: nn.Module) -> bool:
    """Whether a module computes its weight with the help of floating-point buffers."""
    parametrizations = getattr(module, "parametrizations", None)
    if isinstance(parametrizations, nn.ModuleDict):
        return any(buffer.is_floating_point() for buffer in parametrizations.buffers())
    return "weight_u" in dict(module.named_buffers(recurse=False))


def _without_ties(model: nn.Module, units: list[nn.Module]) -> list[nn.Module]:
    """Return the units that share no parameter with another. The rest join the root, which keeps the ties."""

    def owners(module: nn.Module, unit: nn.Module) -> Iterator[tuple[nn.Parameter, nn.Module]]:
        unit = module if module in units else unit
        yield from ((parameter, unit) for parameter in module.parameters(recurse=False))
        for child in module.children():
            yield from owners(child, unit)

    while True:
        users: dict[nn.Parameter, set[nn.Module]] = {}
        for parameter, unit in owners(model, model):
            users.setdefault(parameter, set()).add(unit)
        tied = {unit for sharing in users.values() if len(sharing) > 1 for unit in sharing} - {model}
        if not tied:
            return units
        units = [unit for unit in units if unit not in tied]


def _warn_of_early_optimizer(originals: "list[weakref.ref[nn.Parameter]]") -> None:
    # Sharding replaces the parameters, so the originals live on only if something else holds them.
    alive = {id(parameter) for reference in originals if (parameter := reference()) is not None}
    if alive and any(id(p) in alive for each in living(torch.optim.Optimizer) for p in parameters_in(each)):
        warnings.warn(
            "An optimizer holds this model's parameters from before sharding, so it will train nothing. "
            "Make the optimizer after wrap_fsdp.",
            stacklevel=3,
        )
