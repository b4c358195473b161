"""torch's private parts: all are in one package, all are there, and one that is missing is named."""

import ast
import re
from pathlib import Path

import pytest
import torch

import nbkit
from nbkit._torch import internals
from nbkit._torch.tensors import lerp_all, url_writer
from nbkit.doctor import quick_checks, runner

PACKAGE = Path(nbkit.__file__).parent
# Private names that are Python's, IPython's or transformers', or that nbkit sets in a way not seen here.
NOT_TORCHS = {
    "_batches_that_stepped",
    "_nbkit_replace",
    "_allow_stdin",
    "_config",
    "_draw_called",
    "_global_config",
    "_nbkit_clears",
    "_original_stdstream_copy",
    "_parent_ident",
    "_publish_status",
    "_recv_callback",
    "_registered_options",
    "_should_send_property",
    "_to_draw",
    "_asdict",
    "_fmt",
    "_names_its_path",
    "_get_module_details",
    "_group_name",
    "_fields",
    "_replace",
    "_current_frames",
    "_getframe",
    "_init_weights",
    "_exit",
    "_exit_function",
    "_run_exitfuncs",
    "_repr_html_",
    "_repr_mimebundle_",
}
KINDS = re.compile(
    r"DistributedDataParallel|FullyShardedDataParallel|FSDPModule|fully_shard|ZeroRedundancyOptimizer|PipelineStage"
)


def sources(*but):
    for path in sorted(PACKAGE.rglob("*.py")):
        if not (name := path.relative_to(PACKAGE).as_posix()).startswith(but):
            yield name, ast.parse(path.read_text())


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def own_names(tree):
    """The attributes that this code gives to its own classes and objects."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if getattr(node.value, "id", None) in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def private_uses(tree, known):
    """Private modules of torch, and private attributes that nbkit does not define, also as strings."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            names = [part for path in paths if path.startswith("torch.") for part in path.split(".")]
        elif isinstance(node, ast.Attribute):
            if node.attr not in known or ast.unparse(node).startswith(("torch.", "dist.", "nn.")):
                names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            names = (
                [text]
                if isinstance(text := getattr(node.args[1], "value", None), str) and text not in known
                else []
            )
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch(\.\w+)+", str(node.value)):
            names = node.value.split(".")
        yield from filter(is_private, names)


def test_the_scan_finds_each_way_of_reaching_in():
    code = """
import torch._dynamo
from torch.utils import _pytree
model._modules, torch._own, getattr(tensor, "_version"), sys.modules["torch._inductor"], self._own
"""
    found = sorted(private_uses(ast.parse(code), {"_own"}))
    assert found == ["_dynamo", "_inductor", "_modules", "_own", "_pytree", "_version"]


def test_no_other_package_uses_torchs_private_parts():
    trees = dict(sources("_torch/"))
    known = NOT_TORCHS | {name for tree in trees.values() for name in own_names(tree)}
    assert {f"{name}: {use}" for name, tree in trees.items() for use in private_uses(tree, known)} == set(), (
        "Move it to nbkit/_torch, or if it is not torch's, add it to NOT_TORCHS."
    )


def test_no_other_package_knows_a_kind_of_model():
    """The doctor builds them, but only as a user would."""
    found = {
        f"{name}: {word}"
        for name, tree in sources("_torch/", "parallel/", "training/fsdp/", "doctor/")
        for node in ast.walk(tree)
        for word in (getattr(node, field, None) for field in ("attr", "id", "name", "value"))
        if isinstance(word, str) and KINDS.fullmatch(word)
    }
    assert found == set()


def test_this_torch_has_every_part():
    assert internals.complaints() == []


@pytest.fixture
def lacking(monkeypatch):
    def remove(owner, name):
        monkeypatch.delattr(owner, name)
        internals.Internal.complaint.cache_clear()

    yield remove
    internals.Internal.complaint.cache_clear()


def test_a_missing_part_is_named_by_the_doctor_and_where_it_matters(lacking, capsys):
    lacking(torch, "_foreach_lerp_")
    said = "has no torch._foreach_lerp_, so an EMA is updated a tensor at a time"
    chosen = [check for check in quick_checks.checks(full=False) if check.name == "internals"]
    assert runner.run_checks(chosen) == 1
    assert said in capsys.readouterr().out
    with pytest.warns(RuntimeWarning, match=said):
        lerp_all([average := torch.zeros(1)], [torch.ones(1)], 0.25)
    assert average == 0.25


def test_a_feature_that_cannot_do_without_its_part_raises(lacking):
    lacking(pytest.importorskip("torch.distributed.checkpoint._fsspec_filesystem"), "FsspecWriter")
    with pytest.raises(
        RuntimeError, match=r"FsspecWriter, so checkpoints can be written to local paths only"
    ):
        url_writer("memory://anywhere")


def test_attributes_of_instances_count_and_either_spelling_will_do():
    names = internals.members("Linear", "in_features _gone|out_features _gone|_went")
    complaint = internals.Internal("torch.nn", tuple(names.split()), "nothing works").complaint()
    assert complaint.endswith("has no torch.nn.Linear._gone|Linear._went, so nothing works.")
