"""The board on which the ranks of a local group vote before each optimizer step."""

from nbkit.group.protocol import sealed

WORDS_PER_RANK = 64


def new_board(size: int) -> sealed.SealedFile:
    """It travels as a sealed file does, but stays open to writing."""
    return sealed.SealedFile.empty("votes", 8 * WORDS_PER_RANK * size)
