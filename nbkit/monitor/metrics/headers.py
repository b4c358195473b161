"""What the words in a loop's header, or in a metric's name, say about that loop or metric."""

import re
from typing import Literal, NamedTuple

_VALIDATION = r"val|valid|validate|validating|validation"
_HELD_OUT = rf"{_VALIDATION}|eval|evaluate|evaluating|evaluation|test|testing|dev|hold.?out|held.?out"
_NUMBER = r"[\W_]*(\d+)(?:\s*(?:/|of)\s*(\d+))?[\])\s]*"
_EPOCH = re.compile(rf"(epoch|\bep){_NUMBER}", re.IGNORECASE)
_PHASE = re.compile(rf"^\W*(train|training|{_HELD_OUT}){_NUMBER}:?\s*$", re.IGNORECASE)


def _words(choices: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{choices})(?![a-z])", re.IGNORECASE)


_SAYS_VALIDATION, _SAYS_HELD_OUT = _words(_VALIDATION), _words(_HELD_OUT)
_SAYS_TRAINING = _words("(?:pre)?train|training")
_SPLIT = re.compile(
    rf"^(?:train|training|{_HELD_OUT})[\W_]+(?=\w)|(?<=\w)[\W_]+(?:train|{_HELD_OUT})$", re.IGNORECASE
)
_LOWER = _words(r"\w*loss|err|error|ppl|perplexity|r?mse|mae|nll|wer|cer|fid|bpb|bpd")
_RATE = _words(r"lrs?|learning.?rates?|wd|weight.?decay|momentum")
_HIGHER = _words(
    r"acc|accuracy|top|f1|auc|auroc|m?ap|m?iou|dice|psnr|ssim|bleu|rouge\w?|reward|return|precision|recall"
)


class Header(NamedTuple):
    """A parsed header: its text without the epoch, the epoch's number, and the number of epochs.

    >>> [tuple(Header.of(text)) for text in ("Epoch: [3]", "train epoch 2/10", "train 0", "resnet 18")]
    [('Epoch', 3, None), ('train epoch', 2, 10), ('train', 0, None), ('resnet 18', None, None)]
    """

    name: str
    epoch: int | None
    epochs: int | None

    @classmethod
    def of(cls, text: str) -> "Header":
        match = _EPOCH.search(text) or _PHASE.search(text)
        if not match:
            return cls(text.strip(" :"), None, None)
        name = f"{text[: match.end(1)]} {text[match.end() :]}".strip(" :")
        return cls(name, int(match[2]), int(match[3]) if match[3] else None)


def is_held_out(text: str) -> bool:
    """Whether a header or name speaks of validation or testing.

    >>> [is_held_out(text) for text in ("Test:", "val_loss", "interval", "train/val split")]
    [True, True, False, False]
    """
    return bool(_SAYS_HELD_OUT.search(text) and not _SAYS_TRAINING.search(text))


def is_validation(text: str) -> bool:
    """Whether a header says validation, which is repeated on one model, unlike a test of several."""
    return bool(_SAYS_VALIDATION.search(text))


def without_changed_numbers(first: str, second: str) -> str:
    """Return the first header without the numbers that differ in the second, or whole if words differ.

    >>> without_changed_numbers("gpt 2, round 0", "gpt 2, round 1")
    'gpt 2, round'
    """
    ours, theirs = (re.split(r"(\d+(?:\.\d+)?)", text) for text in (first, second))
    if ours[::2] != theirs[::2]:
        return first
    kept = "".join(part for part, other in zip(ours, theirs, strict=True) if part == other)
    return " ".join(re.sub(r"\[\]|\(\)", "", kept).split()).strip(" :#-_=") or "run"


def quantity(metric: str) -> str:
    """Return a metric's name without a word for the data split, so that splits can share a chart.

    >>> [quantity(name) for name in ("val_loss", "train/loss", "loss.test", "value")]
    ['loss', 'loss', 'loss', 'value']
    """
    return _SPLIT.sub("", metric, count=1)


def meaning(metric: str) -> tuple[str, str]:
    """Return a metric's data split and quantity, which are the same however its name is spelled.

    >>> {meaning(name) for name in ("val loss", "val_loss", "Loss/validation")}, meaning("train/loss")
    ({('val', 'loss')}, ('', 'loss'))
    """
    split = word[0] if (word := _SPLIT.search(metric)) else ""
    split = "" if _SAYS_TRAINING.search(split) else re.sub(r"[\W_]", "", split).casefold()
    return "val" if is_validation(split) else split, quantity(metric).casefold()


def is_rate(metric: str) -> bool:
    """Whether a metric is a learning rate or another setting of an optimizer, which has no noise to smooth.

    >>> [is_rate(name) for name in ("lr", "train/learning_rate", "lr-AdamW", "error_rate")]
    [True, True, True, False]
    """
    return bool(_RATE.search(metric)) and not better_direction(metric)


def better_direction(metric: str) -> Literal["lower", "higher"] | None:
    """Return which way a metric improves, or None if its name does not tell."""
    return "lower" if _LOWER.search(metric) else "higher" if _HIGHER.search(metric) else None
