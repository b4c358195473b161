"""The variables that a paused loop assigns, which a visit must not change by using the same names."""

import ast
import dis
import traceback
import types
from typing import Any

_STORES = "STORE_NAME", "STORE_GLOBAL"


def assigned_by_loops(frame: types.FrameType, names: dict[str, Any]) -> set[str]:
    """The variables in ``names`` that are assigned within the loops that this frame is in."""
    found, is_in_loop = set(), False
    for each, _ in reversed(list(traceback.walk_stack(frame))):
        instructions = list(dis.get_instructions(each.f_code)) if each.f_globals is names else []
        loops = [
            range(jump.argval, jump.offset)
            for jump in instructions
            if jump.opcode in dis.hasjrel and jump.argval <= each.f_lasti <= jump.offset
        ]
        found |= {
            store.argval
            for store in instructions
            if store.opname in _STORES and (is_in_loop or any(store.offset in loop for loop in loops))
        }
        is_in_loop = is_in_loop or bool(loops)
    return found


def assigned_by_cell(tree: ast.Module) -> tuple[set[str], set[str]]:
    """The names that a cell assigns at its top level, and those that it declares ``global``."""
    code = compile(tree, "<visit>", "exec", dont_inherit=True)
    stores = {each.argval for each in dis.get_instructions(code) if each.opname in _STORES}
    declared = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    return stores - declared, declared
