"""Arrays, tensors, DDP's buckets and FSDP's buffers in memory that a host's ranks share."""

import gc
import os
import resource
from pathlib import Path

import byteps.torch as bps
import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import job
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import byteps

CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
LENGTH = 100_000
WIDTH = 256


def is_shared(address):
    """Whether the address lies in a shared mapping of one of byteps's files.

    A rank that is alone on its host has no such file, and Linux lists its mappings as `/dev/zero`.
    """
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(number, 16) for number in line.split()[0].split("-"))
        if start <= address < end:
            is_ours = "memfd:byteps" in line or "/dev/zero" in line
            return is_ours and line.split()[1].endswith("s")
    return False


def shared_bytes():
    """The memory that the files of byteps take on this host, once all ranks have come here."""
    gc.collect()
    dist.barrier()
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    sizes = {
        path.stat().st_ino: 512 * path.stat().st_blocks
        for path in files
        if "memfd:byteps" in os.readlink(path)
    }
    dist.barrier()
    return sum(sizes.values())


def copied_bytes():
    return dist.group.WORLD._member.job.copied_bytes


def arrays():
    byteps.init()
    native = byteps._job.current()
    values = np.random.default_rng(byteps.rank()).normal(size=(4, LENGTH)).astype(np.float32)
    shared = byteps.shared_array((4, LENGTH))
    assert (shared.shape, shared.dtype, shared.any()) == (values.shape, values.dtype, False)
    shared[:] = values
    byteps.push_pull(values[1:], "heap")
    copied = native.copied_bytes
    byteps.push_pull(shared[1:], "shared")
    assert native.copied_bytes == copied > 0
    assert shared.tobytes() == values.tobytes()

    tensor = bps.shared_tensor([2, LENGTH], torch.bfloat16).fill_(byteps.rank())
    assert bps.push_pull_inplace(tensor, average=False).eq(1).all()
    assert is_shared(tensor.data_ptr())

    assert byteps.shared_array(0, "int8").shape == (0,) and byteps.shared_array(()).shape == ()
    assert bps.shared_tensor((3, 0)).shape == (3, 0) and bps.shared_tensor(()).item() == 0
    for allocate in (byteps.shared_array, bps.shared_tensor):
        for arguments in [(-1,), ([1.5],), (None,), (1 << 50,), (1 << 70,), (1, "no type")]:
            with pytest.raises(byteps.InputError):
                allocate(*arguments)
        with pytest.raises(byteps.InputError, match=r"one tuple, such as \(3, 4\)"):
            allocate(3, 4)
        with pytest.raises(byteps.InputError, match="must be an integer or a tuple"):
            allocate(1e6)
    with pytest.raises(byteps.InputError, match="Python objects"):
        byteps.shared_array(1, object)

    # A view keeps the buffer, even beyond the job, and the last one frees it.
    row, address = shared[3], shared.ctypes.data
    del shared
    byteps.shutdown()
    assert row.tobytes() == values[3].tobytes() and is_shared(address)
    del row
    assert not is_shared(address)
    with pytest.raises(byteps.InputError, match="not initialised"):
        bps.shared_tensor(1)


def test_shared_arrays_are_reduced_without_a_copy():
    job(arrays)


def tensors_of_a_group():
    for group in (None, dist.new_group()):
        tensor = bps.shared_tensor(LENGTH, group=group).fill_(1)
        copied = copied_bytes()
        dist.all_reduce(tensor, group=group)
        assert tensor.eq(2).all() and copied_bytes() == copied
    with pytest.raises(byteps.InputError, match="whose backend for the CPU is byteps"):
        bps.shared_tensor(1, group=dist.new_group(backend="gloo"))


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6)))


def step(model, seed):
    model.zero_grad(set_to_none=seed % 2 == 0)
    torch.manual_seed(100 * seed + dist.get_rank())
    model(torch.randn(2, WIDTH)).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def averages(seed):
    """What `step` must give, from all-reduces on the heap."""
    gradients = [gradient / 2 for gradient in step(new_model(), seed)]
    for gradient in gradients:
        dist.all_reduce(gradient)
    return gradients


def assert_same_bits(tensors, others):
    assert all(torch.equal(*pair) for pair in zip(tensors, others, strict=True))


def buckets_are_shared_and_freed():
    expected = [averages(seed) for seed in range(4)]
    model_bytes = sum(gradient.nbytes for gradient in expected[0])
    for options, hook in [
        ({}, None),
        ({"gradient_as_bucket_view": True}, None),
        ({"find_unused_parameters": True}, None),
        ({"static_graph": True}, None),
        ({}, default_hooks.allreduce_hook),
        ({"gradient_as_bucket_view": True}, default_hooks.allreduce_hook),
    ]:
        model = DistributedDataParallel(new_model(), bucket_cap_mb=0.5, **options)
        if hook:
            model.register_comm_hook(None, hook)
        before = shared_bytes()
        for seed, gradients in enumerate(expected):
            copied = copied_bytes()
            assert_same_bits(step(model, seed), gradients)
        assert (copied_bytes() - copied < 1000) == CAN_MOVE_STORAGE, options
        # The buckets of the first pass are gone. The rings may have touched a few more pages.
        models = (shared_bytes() - before) / model_bytes
        assert round(models) == (2 if CAN_MOVE_STORAGE else 0), options
        del model
        assert shared_bytes() - before < model_bytes / 2, options


def other_tensors_stay_where_they_are():
    flat = torch.ones(LENGTH)
    views, address = flat.split(10), flat.data_ptr()
    weight = torch.ones(1, requires_grad=True)
    weight.register_post_accumulate_grad_hook(lambda _: dist.all_reduce(flat))
    for _ in range(3):
        weight.sum().backward()
    assert flat.data_ptr() == address and views[0][0] == 8

    def resizing_hook(state, bucket):
        future, length = default_hooks.allreduce_hook(state, bucket), len(bucket.buffer())
        future.wait()
        assert not is_shared(bucket.buffer().data_ptr())
        bucket.buffer().resize_(2 * length).resize_(length)
        return future

    model = DistributedDataParallel(new_model())
    model.register_comm_hook(None, resizing_hook)
    for seed in range(3):
        assert_same_bits(step(model, seed), averages(seed))

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 46, limits[1]))
    model = DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
    assert not any(is_shared(step(model, seed)[0].data_ptr()) for seed in range(3))
    resource.setrlimit(resource.RLIMIT_AS, limits)


def a_child_has_its_own_gradients():
    model = DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
    for seed in range(3):
        gradients = step(model, seed)
    assert is_shared(gradients[0].data_ptr()) == CAN_MOVE_STORAGE
    children = []
    for _ in range(2):
        gradients[0].data.add_(1)
        at_fork, (reader, writer) = [one.clone() for one in gradients], os.pipe()
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            is_unchanged = all(map(torch.equal, gradients, at_fork))
            model.zero_grad(set_to_none=False)
            os._exit(0 if is_unchanged else 1)
        children.append((child, writer))
    gradients = step(model, 3)
    for child, writer in children:
        os.write(writer, b"!")
        assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(gradients, averages(3))
    assert is_shared(gradients[0].data_ptr()) == CAN_MOVE_STORAGE


def fsdp_allocates_from_the_group():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, results, copied, sizes = init_device_mesh("cpu", (2,)), {}, {}, []
    for is_on in (False, True):
        model = new_model()
        for module in [*model, model]:
            fully_shard(module, mesh=mesh)
            module.set_allocate_memory_from_process_group_for_comm(is_on)
        for seed in range(6):
            before = copied_bytes()
            results[is_on] = [gradient.to_local() for gradient in step(model, seed)]
            copied[is_on] = copied_bytes() - before
            sizes.append(shared_bytes())
    assert_same_bits(results[True], results[False])
    assert (copied[True] < copied[False] / 2) == CAN_MOVE_STORAGE
    assert sizes[-1] == sizes[-3]


def the_allocator_keeps_a_bounded_pool():
    group, cpu = dist.new_group(), torch.device("cpu")
    backend, before, most = group._get_backend(cpu), shared_bytes(), 4 * (LENGTH + 50)
    assert backend.supports_tensor_alloc(cpu) == CAN_MOVE_STORAGE
    for extra in range(50):
        tensor = backend.allocate_tensor(LENGTH + extra, dtype=torch.int32, device=cpu)
        assert tensor.shape == (LENGTH + extra,) and tensor.dtype == torch.int32
        assert is_shared(tensor.data_ptr()) == CAN_MOVE_STORAGE
        del tensor
    assert shared_bytes() - before < 2 * 2.1 * most
    dist.destroy_process_group(group)
    assert shared_bytes() - before < most


def gradients_outlive_the_job():
    model, expected = (
        DistributedDataParallel(new_model(), gradient_as_bucket_view=True),
        averages(2),
    )
    for seed in range(3):
        gradients = step(model, seed)
    del model
    dist.destroy_process_group()
    gc.collect()
    assert_same_bits(gradients, expected)


def with_the_backend():
    dist.init_process_group("byteps")
    # This touches the pages of the rings, which would otherwise count as growth later.
    dist.all_reduce(torch.zeros(1 << 24))
    tensors_of_a_group()
    buckets_are_shared_and_freed()
    other_tensors_stay_where_they_are()
    a_child_has_its_own_gradients()
    fsdp_allocates_from_the_group()
    the_allocator_keeps_a_bounded_pool()
    gradients_outlive_the_job()


def test_ddp_and_fsdp_use_shared_buffers():
    job(with_the_backend, GLOO_SOCKET_IFNAME="lo")


def buckets_on_two_hosts():
    dist.init_process_group("byteps")
    model = DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
    for seed in range(3):
        gradients = step(model, seed)
    gains = dist.get_rank() < 2 or os.environ.get("BYTEPS_TRANSPORT") == "rdma"
    assert is_shared(gradients[0].data_ptr()) == (CAN_MOVE_STORAGE and gains)
    for gradient, own in zip(gradients, step(new_model(), 2), strict=True):
        dist.all_reduce(own.mul_(1 / 3))
        assert torch.equal(gradient, own)
    dist.destroy_process_group()


def test_only_ranks_with_a_neighbour_share_their_buckets():
    job(buckets_on_two_hosts, hosts="aab")


def test_over_simulated_rdma_a_lone_rank_shares_its_buckets_too():
    library = Path(__file__).parents[2] / "target/quick/libbyteps_verbs_sim.so"
    assert library.exists(), "run cargo build --profile quick -p byteps-verbs-sim"
    job(buckets_on_two_hosts, hosts="aab", BYTEPS_TRANSPORT="rdma", LD_PRELOAD=str(library))
