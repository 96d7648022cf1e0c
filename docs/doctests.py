"""Makes the reference show a docstring's `>>>` examples as code."""

import re
from typing import Any

import griffe


class FencedExamples(griffe.Extension):
    """Puts a fence around each paragraph that starts with a prompt."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Rewrite one docstring."""
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)
