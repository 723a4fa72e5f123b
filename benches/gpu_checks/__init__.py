"""The parts of `benches/gpu_check`. To add a check, see `checks.py`."""
