"""The Python checks of `benches/gpu_check`, rehearsed on CPU tensors with the installed package."""

import sys

from jobs import BYTEPS, ROOT, run


def test_the_python_checks_pass_on_cpu_tensors(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/byteps").symlink_to(BYTEPS)
    only = "--only=arrays-*,collectives-*,ddp-*,optimizer-*"
    command = [sys.executable, ROOT / "benches/gpu_check", "--device=cpu", only, "--bundle=."]
    assert "4 passed, 0 failed, 0 skipped" in run(command, cwd=tmp_path)
