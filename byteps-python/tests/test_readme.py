"""Runs the Python programs of the README and the guides, as they stand."""

import re
import sys

import pytest
from jobs import BYTEPS, ROOT, run

# How many programs each page has, so that none can drop out of the test unnoticed.
PROGRAM_COUNTS = {
    "README.md": 2,
    "docs/guides/migrating.md": 1,
    "docs/guides/python.md": 7,
    "docs/guides/pytorch-backend.md": 1,
    "docs/guides/pytorch-recovery.md": 1,
    "docs/guides/two-sites.md": 1,
}
CASES = [(page, index) for page, count in PROGRAM_COUNTS.items() for index in range(count)]


def programs(page):
    """Returns the page's whole programs: the blocks of Python that import byteps."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [block for block in blocks if "import byteps" in block]


def test_every_program_is_counted():
    pages = ["README.md", *(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/*/*.md"))]
    assert {page: len(programs(page)) for page in pages if programs(page)} == PROGRAM_COUNTS


@pytest.mark.parametrize(("page", "index"), CASES)
def test_both_ranks_print_the_same(page, index):
    command = [BYTEPS, "run", "-n", "2", sys.executable, "-c", programs(page)[index]]
    lines = run(command, TORCH_CPP_LOG_LEVEL="ERROR").splitlines()
    printed = [[line[4:] for line in lines if line.startswith(f"[{rank}] ")] for rank in (0, 1)]
    assert printed[0] and printed[0] == printed[1]
