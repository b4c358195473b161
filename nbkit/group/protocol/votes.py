"""The board on which the ranks of a local group vote before each optimizer step."""

import os

from nbkit.group.protocol import sealed

WORDS_PER_RANK = 64


def new_board(size: int) -> sealed.SealedFile | None:
    """It travels as a sealed file does, but stays open to writing."""
    if not sealed.AVAILABLE:
        return None
    board = sealed.SealedFile(descriptor := os.memfd_create("votes"), 8 * WORDS_PER_RANK * size)
    os.ftruncate(descriptor, board.size)
    return board
