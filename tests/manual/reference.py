"""The pages that are made from the code. `python -m tests.manual.reference` writes them."""

from tests.manual import commands_page, json_page
from tests.support import ROOT

GENERATED = {"docs/commands.md": commands_page, "docs/json.md": json_page}
_NOTICE = "<!-- Written by `python -m tests.manual.reference`. Edit the code, and run that again. -->"


def text(page):
    return "\n\n".join([_NOTICE, *filter(None, GENERATED[page].paragraphs())]) + "\n"


if __name__ == "__main__":
    for page in GENERATED:
        (ROOT / page).write_text(text(page), encoding="utf-8", newline="\n")
