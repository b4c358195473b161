"""Lists the statements for GPUs that coverage has not seen run. `make gpu-coverage` calls it.

Such a statement names CUDA, NCCL, NVML or a GPU, lies in a branch that is taken for one, or follows an early
return for the CPU.
"""

import ast
import re
from pathlib import Path

import coverage

GPU = re.compile(r"cuda|nccl|nvml|gpu|on_device|is_on_accelerator|connects_lazily")
WITHOUT_GPU = re.compile(r"""\bnot [\w.]*(cuda|gpu)|!= 'cuda'|type == 'cpu'|not self._active|not needed""")
COMPOUND = ast.FunctionDef | ast.ClassDef | ast.For | ast.While | ast.With | ast.Try | ast.Match


def lines_for_gpus(node, inside=False):
    for field in ("body", "handlers", "cases", "orelse", "finalbody"):
        block, within = getattr(node, field, ()), inside
        if isinstance(node, ast.If):
            test = ast.unparse(node.test)
            within |= (
                field == "orelse" if WITHOUT_GPU.search(test) else field == "body" and bool(GPU.search(test))
            )
        for statement in block:
            if isinstance(statement, ast.stmt) and not isinstance(statement, COMPOUND):
                head = ast.unparse(statement.test if isinstance(statement, ast.If) else statement)
                if within or GPU.search(head):
                    yield statement.lineno
            yield from lines_for_gpus(statement, within)
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Raise):
                within |= bool(WITHOUT_GPU.search(ast.unparse(statement.test)))


def main():
    measured = coverage.Coverage()
    measured.combine()
    total = unreached = 0
    for path in sorted(Path("nbkit").rglob("*.py")):
        _, statements, _, missing, _ = measured.analysis2(str(path))
        lines = set(lines_for_gpus(ast.parse(source := path.read_text()))) & set(statements)
        for line in sorted(lines & set(missing)):
            print(f"{path}:{line}: {source.splitlines()[line - 1].strip()}")
        total, unreached = total + len(lines), unreached + len(lines & set(missing))
    print(f"{unreached} of {total} statements for GPUs did not run.")


if __name__ == "__main__":
    main()
