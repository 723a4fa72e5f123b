#!/usr/bin/env python3
"""Times a pushpull of 64 MiB on MXNet's dist_sync store, as byteps/examples/pushpull.rs does.

Start one process per worker, server and scheduler, with the DMLC_* variables set. Importing MXNet
turns the latter two into what they are. Each worker prints its times as one line of JSON.
"""

import json
import time

import mxnet as mx
import numpy as np

LEN = 16 << 20
WARM_UPS = 2
ITERATIONS = 9
PERIOD = 251  # prime, so that a misplaced part changes the result


def main() -> None:
    kv = mx.kv.create("dist_sync")
    pattern = (np.arange(LEN) % PERIOD).astype(np.float32)
    source = mx.nd.array(pattern)
    gradient, weights = source.copy(), mx.nd.zeros(LEN)
    kv.init(0, weights)
    kv.set_optimizer(mx.optimizer.SGD(learning_rate=0.5, momentum=0.5))

    times_us, velocity, moved = [], 0.0, 0.0
    for _ in range(WARM_UPS + ITERATIONS):
        # MXNet's pushpull overwrites its input.
        source.copyto(gradient)
        mx.nd.waitall()
        kv._barrier()
        start = time.perf_counter()
        kv.pushpull(0, gradient, out=weights)
        weights.wait_to_read()
        times_us.append((time.perf_counter() - start) * 1e6)
        kv._barrier()
        velocity = 0.5 * velocity - 0.5 * kv.num_workers
        moved += velocity
    if not np.allclose(weights.asnumpy(), moved * pattern, rtol=1e-5, atol=0):
        raise SystemExit("mxnet_pushpull: wrong result")
    print(json.dumps({"version": mx.__version__, "times_us": times_us[WARM_UPS:]}), flush=True)


if __name__ == "__main__":
    main()
