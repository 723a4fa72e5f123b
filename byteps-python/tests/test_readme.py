"""The README's Python snippets, as they stand."""

import re
import sys

import pytest
from jobs import BYTEPS, ROOT, run

SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("index", range(2))
def test_snippet(index):
    assert len(SNIPPETS) == 2
    command = [BYTEPS, "run", "-n", "2", sys.executable, "-c", SNIPPETS[index]]
    lines = run(command, TORCH_CPP_LOG_LEVEL="ERROR").splitlines()
    printed = [[line[4:] for line in lines if line.startswith(f"[{rank}] ")] for rank in (0, 1)]
    assert printed[0] and printed[0] == printed[1]
