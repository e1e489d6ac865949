"""Other people's text, made safe to show."""


def printable(text: str) -> str:
    """Escape line breaks, terminal controls and whatever else would not show as itself."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
