"""Escaping user-provided text for Markdown pages."""

import re

# Inline syntax of CommonMark, GFM and their common extensions: emphasis, code, links, HTML, table
# cells, math, emoji and mentions. An underscore between two alphanumerics is never emphasis.
_SYNTAX = re.compile(r"[\\`*~^=\[\]{}<>&|$:@#\"']|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|[\x00-\x1f]")


def escape_markdown(text: str) -> str:
    """Return ``text`` in a form that renders literally inside a line or a table cell.

    It uses numeric character references, because renderers disagree on backslash escapes.

    Example:
        >>> escape_markdown("*other*")
        '&#42;other&#42;'
    """
    return _SYNTAX.sub(lambda match: f"&#{ord(match[0])};", text)
