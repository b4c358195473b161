"""Buttons, boxes and sliders as HTML. ``widget.js`` sends the kernel a control's action when it is used."""

from html import escape

from nbkit.display.panels import Part


def control_row(*controls: str) -> Part:
    """Return a part with these controls side by side. A still leaves it out."""
    return Part(row(*controls) if any(controls) else "", is_control=True)


def row(*controls: str) -> str:
    return f'<div class="nbkit-controls">{"".join(controls)}</div>'


def button(label: str, *, enabled: bool = True, pressed: str = "") -> str:
    """Return a button whose action is its label in lower case. It says ``pressed`` until it is answered."""
    return (
        f'<button data-nbkit-action="{escape(label.lower())}" data-pressed="{escape(pressed)}"'
        f"{'' if enabled else ' disabled'}>{escape(label)}</button>"
    )


def checkbox(action: str, label: str, checked: bool, colour: str = "auto") -> str:
    """Return a box whose action comes with its label, and with whether it is checked."""
    return (
        f'<label><input type="checkbox" data-nbkit-action="{action}" value="{escape(label)}" '
        f'style="accent-color:{colour}"{" checked" * checked}>{escape(label)}</label>'
    )


def slider(action: str, value: float, most: float) -> str:
    """Return a slider from 0 to ``most``, labelled with its action, which comes with its value."""
    return (
        f'<label>{action} <input type="range" data-nbkit-action="{action}" max="{most}" step="0.01" '
        f'value="{value}">{value:.2f}</label>'
    )


def folded(summary: str, *controls: str) -> str:
    """Return controls that are hidden until their summary is clicked."""
    return f"<details><summary>{escape(summary)}</summary>{row(*controls)}</details>"
