"""A MkDocs hook that turns `math` fences into MathML, so that the site needs no script from elsewhere."""

import re
from typing import Any

from latex2mathml.converter import convert


def on_page_markdown(markdown: str, **_: Any) -> str:
    def render(fence: re.Match[str]) -> str:
        return f"<div>{convert(fence[1], display='block')}</div>"

    return re.sub(r"^```math\n(.*?)\n```$", render, markdown, flags=re.MULTILINE | re.DOTALL)
