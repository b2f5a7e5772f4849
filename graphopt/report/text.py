"""Names from a model are text, and never control codes."""


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on written as an escape."""
    if text.isprintable():
        return text
    line = " ".join(text.splitlines())
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
