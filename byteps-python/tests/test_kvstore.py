"""The store, against answers recorded from MXNet 1.9.1."""

import json

import numpy as np
import pytest
from jobs import ROOT, job

import byteps

SCENARIOS = json.loads((ROOT / "byteps-core/tests/data/kvstore.json").read_text())["scenarios"]


def replay(index):
    scenario = SCENARIOS[index]
    kv, shape, dtype = byteps.KVStore(scenario["kvstore"]), scenario["shape"], scenario["dtype"]
    assert (kv.type, kv.num_workers) == (scenario["kvstore"], scenario["num_workers"])

    def array(value):
        if isinstance(value, dict):
            return byteps.RowSparse(np.array(value["rows"]), np.array(value["data"], dtype))
        return np.array(value, dtype).reshape(shape)

    for step in scenario["workers"][kv.rank]:
        op, key, want = step["op"], step.get("key"), step.get("expect")
        values = [array(value) for value in step.get("values", [])]
        out = [np.full(shape, 77, dtype) for _ in range(step.get("outputs", 1))]
        if op == "init":
            value = step["value"]
            kv.init(key, array(value["data"] if isinstance(value, dict) else value))
        elif op == "broadcast":
            kv.broadcast(key, array(step["value"]), out=out)
        elif op == "push":
            kv.push(key, values)
        elif op == "pull":
            kv.pull(key, out=out)
        elif op == "pushpull" and step.get("in_place"):
            kv.pushpull(key, out := values)
        elif op == "pushpull":
            kv.pushpull(key, values, out=out)
        elif op == "row_sparse_pull":
            assert (
                kv.row_sparse_pull(key, out=out, row_ids=np.array(step["row_ids"])) == want["rows"]
            )
            out, want = [out[0][: len(want["rows"])]], want["data"]
        elif op == "set_optimizer":
            kv.set_optimizer(step["name"], **step["params"])
        elif op == "set_gradient_compression":
            kv.set_gradient_compression(step["params"])
        else:
            assert op == "barrier"
            kv.barrier()
        for got in out if want is not None else []:
            tolerance = (
                (0, 0) if scenario["exact"] else (1e-3 if dtype == "float16" else 1e-5, 1e-6)
            )
            np.testing.assert_allclose(got.ravel(), np.array(want, dtype), *tolerance)


@pytest.mark.parametrize("index", range(18), ids=[scenario["name"] for scenario in SCENARIOS])
def test_scenario(index):
    job(
        replay,
        index,
        hosts="aab"[-SCENARIOS[index]["num_workers"] :],
        servers=SCENARIOS[index]["num_servers"],
    )


def test_lists_of_keys_checkpoints_and_refusals(tmp_path):
    kv, start, out = byteps.KVStore(), np.ones(4), [np.zeros(4), np.zeros(4)]
    start.flags.writeable = False
    kv.init([np.int64(3), "three"], [start, 2 * start])
    kv.set_optimizer("sgd", learning_rate=0.5, clip_gradient=None)
    kv.save(tmp_path / "store")
    kv.set_learning_rate(1)
    kv.pushpull([3, "three"], [start, [start, start, start]], out=out)
    assert [one[0] for one in out] == [0, -1]
    kv.load(tmp_path / "store")
    whole = np.arange(6.0)
    kv.pushpull(3, whole[:4], out=whole[2:])
    assert whole.tolist() == [0, 1, 1, 0.5, 0, -0.5]

    for refused, words in [
        (lambda: kv.pull(3), "NoneType is no array"),
        (lambda: kv.pull(3, out=start), "read-?only"),
        (lambda: kv.pull(4, out=out), "no key 4"),
        (lambda: kv.pull(1.5, out=out), "a key is"),
        (lambda: kv.push([3, "three"], [start]), "2 keys"),
        (lambda: kv.row_sparse_pull(3, out=out, row_ids=[-1]), "whole numbers"),
        (lambda: kv.set_optimizer("sgd", rate=1), "rate"),
        (lambda: kv.set_gradient_compression({"threshold": 1}), "type"),
        (lambda: byteps.KVStore("nccl"), "nccl"),
    ]:
        with pytest.raises(byteps.InputError, match=words):
            refused()
    with pytest.raises(byteps.CheckpointError):
        kv.load(tmp_path / "missing")
