#!/usr/bin/env python3
"""Checks that every relative link and anchor in the repository's Markdown files leads somewhere."""

import re
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
CODE_SPAN = re.compile(r"`[^`\n]*`")
HEADING = re.compile(r"^#+ +(.*)$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)\)")
URL = re.compile(r"[a-z]+:")


def prose(page: Path) -> str:
    """Returns the page with its code blocks blanked, so that lines keep their numbers."""
    return CODE_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), page.read_text())


@cache
def anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub gives the page's headings."""
    found = set()
    uses: Counter[str] = Counter()
    for heading in HEADING.findall(prose(page)):
        anchor = re.sub(r"[^\w -]", "", LINK.sub("", heading).lower()).replace(" ", "-")
        found.add(f"{anchor}-{uses[anchor]}" if uses[anchor] else anchor)
        uses[anchor] += 1
    return found


def broken_links(page: Path) -> list[str]:
    """Returns a message for each link of the page that leads nowhere."""
    messages = []
    for number, line in enumerate(prose(page).splitlines(), start=1):
        for link in LINK.findall(CODE_SPAN.sub("", line)):
            if URL.match(link):
                continue
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            place = f"{page.relative_to(ROOT)}:{number}: {link}"
            if not target.exists():
                messages.append(f"{place}: no such file")
            elif anchor and target.suffix == ".md" and anchor not in anchors(target):
                messages.append(f"{place}: no such heading")
    return messages


def main() -> int:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.md"]
    pages = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    messages = [message for page in pages for message in broken_links(ROOT / page)]
    for message in messages:
        print(message, file=sys.stderr)
    return 1 if messages else 0


if __name__ == "__main__":
    sys.exit(main())
