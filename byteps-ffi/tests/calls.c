/* One rank of the tests' jobs. Its argument says which. */
#include <byteps.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                             \
    if (!(condition)) {                                                               \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, byteps_last_error()); \
        exit(1);                                                                      \
    }
#define OK(call) EXPECT((call) == BYTEPS_OK)
#define FAILS(status, call, words) EXPECT((call) == (status) && strstr(byteps_last_error(), words))
#define REFUSED(call, words) FAILS(BYTEPS_INPUT, call, words)
#define FLOATS(array) byteps_host_tensor(array, sizeof array / 4, BYTEPS_FLOAT32)
#define SUM byteps_reduce_by(BYTEPS_SUM)

static void lifecycle(void) {
    EXPECT(byteps_rank() == -1 && byteps_size() == -1);
    EXPECT(byteps_local_rank() == -1 && byteps_local_size() == -1);
    REFUSED(byteps_barrier(), "not initialised");
    OK(byteps_shutdown());

    /* With no coordinator there, only a lazy start can succeed. */
    char *coordinator = strdup(getenv("BYTEPS_COORDINATOR"));
    setenv("BYTEPS_COORDINATOR", "nonsense", 1);
    FAILS(BYTEPS_CONFIG, byteps_init(), "BYTEPS_COORDINATOR");
    setenv("BYTEPS_COORDINATOR", "127.0.0.1:0", 1);
    OK(byteps_lazy_init());
    EXPECT(byteps_rank() == atoi(getenv("BYTEPS_RANK")) && byteps_size() == 2);
    setenv("BYTEPS_COORDINATOR", coordinator, 1);
    free(coordinator);

    OK(byteps_barrier());
    OK(byteps_init());
    EXPECT(byteps_local_rank() == byteps_rank() && byteps_local_size() == 2);
    OK(byteps_suspend());
    EXPECT(byteps_rank() == -1);
    OK(byteps_resume(2, 0));
    OK(byteps_barrier());
    OK(byteps_suspend());
    FAILS(BYTEPS_ABORTED, byteps_resume(5, 0), "was given 5 worker(s)");
}

static void operations(void) {
    OK(byteps_init());
    int rank = byteps_rank(), is_done = 0;

    double doubles[] = {1.5};
    uint16_t halves[] = {0x3c00}, brains[] = {0x3f80};
    uint8_t bytes[] = {100};
    int32_t ints[] = {-70000};
    int8_t chars[] = {-3};
    int64_t longs[] = {1LL << 40};
    float floats[] = {0.25f};
    void *by_number[] = {floats, doubles, halves, bytes, ints, chars, longs, brains};
    for (int dtype = 0; dtype < 8; dtype++) {
        OK(byteps_push_pull("typed", byteps_host_tensor(by_number[dtype], 1, dtype), SUM));
    }
    EXPECT(floats[0] == 0.5f && doubles[0] == 3 && halves[0] == 0x4000 && bytes[0] == 200);
    EXPECT(ints[0] == -140000 && chars[0] == -6 && longs[0] == 1LL << 41 && brains[0] == 0x4000);

    float mean[] = {4.0f * rank}, most[] = {rank}, copy[] = {7 + rank}, all[] = {5, 5};
    all[rank] = rank;
    byteps_reduction weighted = byteps_reduce_by(BYTEPS_AVERAGE);
    weighted.weight = 1 + 2 * rank;
    weighted.compression = "int8";
    byteps_handle handles[5];
    OK(byteps_push_pull_async("mean", FLOATS(mean), weighted, &handles[0]));
    OK(byteps_push_pull_async("most", FLOATS(most), byteps_reduce_by(BYTEPS_MAX), &handles[1]));
    OK(byteps_broadcast_async("copy", FLOATS(copy), 1, &handles[2]));
    OK(byteps_all_gather_async("all", FLOATS(all), &handles[3]));
    OK(byteps_barrier_async(&handles[4]));
    while (!is_done) OK(byteps_poll(handles[0], &is_done));
    for (int at = 0; at < 5; at++) OK(byteps_wait(handles[at]));
    EXPECT(mean[0] == 3 && most[0] == 1 && copy[0] == 8 && all[0] == 0 && all[1] == 1);
    all[rank] = 2 + rank;
    OK(byteps_all_gather("all", FLOATS(all)));
    EXPECT(all[0] == 2 && all[1] == 3);
    OK(byteps_push_pull("empty", byteps_host_tensor(NULL, 0, BYTEPS_FLOAT32), SUM));

    REFUSED(byteps_wait(handles[0]), "no handle");
    REFUSED(byteps_poll(0, &is_done), "no handle");
    REFUSED(byteps_push_pull(NULL, FLOATS(all), SUM), "null");
    REFUSED(byteps_push_pull("\xff", FLOATS(all), SUM), "UTF-8");
    REFUSED(byteps_push_pull("x", byteps_host_tensor(NULL, 1, 0), SUM), "null");
    REFUSED(byteps_push_pull("x", byteps_host_tensor((char *)all + 1, 1, 0), SUM), "aligned");
    REFUSED(byteps_push_pull("x", byteps_host_tensor(all, SIZE_MAX, 0), SUM), "larger");
    REFUSED(byteps_push_pull("x", byteps_host_tensor(all, 1, 256), SUM), "dtype is 256");
    REFUSED(byteps_push_pull("x", FLOATS(all), byteps_reduce_by(-1)), "op is -1");
    REFUSED(byteps_push_pull("x", byteps_gpu_tensor(all, 1, 0, 99, NULL), SUM), "");
    REFUSED(byteps_push_pull_async("x", FLOATS(all), SUM, NULL), "null");
    REFUSED(byteps_barrier_async((byteps_handle *)((char *)handles + 1)), "aligned");
    REFUSED(byteps_broadcast_async("x", FLOATS(all), -1, &handles[0]), "root");
    EXPECT(handles[0] == 0);
    weighted.compression = "zip";
    REFUSED(byteps_push_pull("x", FLOATS(all), weighted), "zip");

    FAILS(BYTEPS_MISMATCH, byteps_push_pull("x", byteps_host_tensor(all, 1 + rank, 0), SUM), "2 x f32");
    FAILS(BYTEPS_MISMATCH, byteps_shutdown(), "disagree");
}

#define INTS(array, count) byteps_host_tensor(array, count, BYTEPS_INT32)

static void calls_in(byteps_group group) {
    int rank = byteps_group_rank(group), other = 1 - rank, sender = -1, is_done = 0;
    int32_t in[] = {2 + rank, 10 * (1 + rank), 7}, out[4] = {0};
    byteps_handle handle;
    EXPECT(byteps_group_size(group) == 2);

    OK(byteps_all_reduce(group, "a", INTS(in, 2), INTS(out, 2), byteps_reduce_by(BYTEPS_PRODUCT), NULL));
    EXPECT(out[0] == 6 && out[1] == 200 && in[0] == 2 + rank);
    out[0] = 5 + rank;
    OK(byteps_all_reduce(group, "b", INTS(out, 1), INTS(out, 1), byteps_reduce_by(BYTEPS_BIT_XOR), NULL));
    EXPECT(out[0] == 3);
    OK(byteps_reduce(group, "c", INTS(in, 1), INTS(out, rank), SUM, 1, &handle));
    OK(byteps_wait(handle));
    EXPECT(out[0] == (rank ? 5 : 3));
    OK(byteps_reduce_scatter(group, "d", INTS(in, 2), INTS(out, 1), SUM, NULL));
    EXPECT(out[0] == (rank ? 30 : 5));
    OK(byteps_group_broadcast(group, "e", INTS(out, 1), 1, NULL));
    EXPECT(out[0] == 30);
    OK(byteps_all_gather_into(group, "f", INTS(in, 1), INTS(out, 2), NULL));
    EXPECT(out[0] == 2 && out[1] == 3);
    size_t counts[] = {1, 2}, own[] = {1 + rank, 1 + rank};
    out[0] = out[1] = out[2] = rank;
    OK(byteps_all_gather_unequal(group, "g", INTS(out, 3), counts, NULL));
    EXPECT(out[0] == 0 && out[1] == 1 && out[2] == 1);
    OK(byteps_gather(group, "h", INTS(in + 1, 1), INTS(out, 2 * other), 0, NULL));
    EXPECT(rank || (out[0] == 10 && out[1] == 20));
    OK(byteps_scatter(group, "i", INTS(in, 2 * rank), INTS(out, 1), 1, NULL));
    EXPECT(out[0] == (rank ? 20 : 3));
    OK(byteps_all_to_all(group, "j", INTS(in, 2), INTS(out, 2), NULL, NULL, NULL));
    EXPECT(out[0] == (rank ? 10 : 2) && out[1] == (rank ? 20 : 3));
    OK(byteps_all_to_all(group, "k", INTS(in, 3), INTS(out, 2 + 2 * rank), counts, own, NULL));
    EXPECT(rank ? out[0] == 10 && out[2] == 20 && out[3] == 7 : out[0] == 2 && out[1] == 3);

    OK(byteps_recv(group, INTS(out, 1), BYTEPS_ANY_SOURCE, 9, &sender, &handle));
    OK(byteps_wait_timeout(handle, 0.01, &is_done));
    EXPECT(!is_done);
    REFUSED(byteps_wait_timeout(handle, -1, &is_done), "timeout is -1");
    OK(byteps_group_barrier(group, NULL));
    OK(byteps_send(group, INTS(in, 1), other, 9, NULL));
    OK(byteps_wait_timeout(handle, 1e30, &is_done));
    OK(byteps_wait(handle));
    EXPECT(is_done && sender == other && out[0] == 2 + other);

    REFUSED(byteps_send(group, INTS(in, 1), 2, 0, NULL), "rank 2");
    REFUSED(byteps_recv(group, INTS(out, 1), -2, 0, NULL, NULL), "sender is -2");
    REFUSED(byteps_all_to_all(group, "x", INTS(in, 3), INTS(out, 3), counts, NULL, NULL), "null");
    REFUSED(byteps_all_reduce(group, "x", INTS(in, 2), INTS(in + 1, 2), SUM, NULL), "overlaps");
}

static void groups(void) {
    OK(byteps_init());
    byteps_group reversed, alone;
    int ranks[] = {1, 0};
    OK(byteps_group_create(BYTEPS_WORLD, "reversed", ranks, 2, &reversed));
    OK(byteps_group_split(reversed, "alone", byteps_rank(), &alone));
    EXPECT(byteps_group_rank(reversed) == 1 - byteps_rank() && byteps_group_size(alone) == 1);
    calls_in(BYTEPS_WORLD);
    calls_in(reversed);
    OK(byteps_group_destroy(reversed));
    REFUSED(byteps_group_barrier(reversed, NULL), "no group");
    REFUSED(byteps_group_create(BYTEPS_WORLD, "none", ranks, 0, &reversed), "this rank");
    OK(byteps_shutdown());
}

static void store(void) {
    OK(byteps_init());
    byteps_store kv;
    byteps_key key = {"weights", 0}, three = {NULL, 3};
    static const float start[] = {1, 2, 3, 4};
    float gradient[] = {1, 1, 1, 1}, pulled[4], row[2];
    byteps_tensor values[] = {FLOATS(gradient), FLOATS(gradient)}, output = FLOATS(pulled);
    byteps_setting rate = {"learning_rate", 0.25};
    size_t last = 1;
    byteps_handle handle;

    OK(byteps_store_create("dist_sync", -1, &kv));
    OK(byteps_store_init(kv, key, byteps_host_tensor((void *)start, 4, BYTEPS_FLOAT32)));
    OK(byteps_store_init(kv, three, FLOATS(gradient)));
    OK(byteps_store_set_optimizer(kv, "sgd", &rate, 1));
    OK(byteps_store_push(kv, key, values, 2, 0));
    OK(byteps_store_pull(kv, key, &output, 1, 0));
    EXPECT(pulled[0] == 0 && pulled[3] == 3);
    OK(byteps_store_save(kv, "store.safetensors"));

    OK(byteps_store_set_learning_rate(kv, 1));
    OK(byteps_store_push_rows(kv, key, &last, 1, 2, byteps_host_tensor(gradient, 2, BYTEPS_FLOAT32)));
    OK(byteps_store_pull_rows(kv, key, &last, 1, 2, FLOATS(row)));
    EXPECT(row[0] == 0 && row[1] == 1);
    OK(byteps_store_pushpull(kv, three, values, values, 1, 0));
    EXPECT(gradient[0] == -1);
    OK(byteps_store_pushpull(kv, three, values, values, 2, 0));
    EXPECT(gradient[0] == 3);

    OK(byteps_store_load(kv, "store.safetensors"));
    OK(byteps_store_pull_async(kv, three, &output, 1, 0, &handle));
    OK(byteps_wait(handle));
    EXPECT(pulled[0] == 1);
    OK(byteps_store_set_compression(kv, "2bit:0.5"));
    OK(byteps_store_barrier(kv));
    uint64_t pushes = 0;
    OK(byteps_store_pushes(kv, key, &pushes));
    EXPECT(pushes > 0);

    REFUSED(byteps_store_create("redis", -1, &kv), "redis");
    REFUSED(byteps_store_push(kv, key, NULL, 1, 0), "null");
    REFUSED(byteps_store_barrier(handle), "no store");
    FAILS(BYTEPS_CHECKPOINT, byteps_store_load(kv, "missing"), "missing");
    OK(byteps_store_destroy(kv));
    REFUSED(byteps_store_destroy(kv), "no store");
    OK(byteps_shutdown());
}

static void death(void) {
    OK(byteps_init());
    OK(byteps_barrier());
    /* The verdict may overtake this one's end. */
    byteps_barrier();
    if (byteps_rank() == 1) raise(SIGKILL);
    FAILS(BYTEPS_PEER_LOST, byteps_barrier(), "rank 1");
}

/* Rank 1 is lost, and the test then starts it again. */
static void views(void) {
    OK(byteps_init());
    float values[] = {1};
    byteps_view_change change;
    if (byteps_is_joiner() == 0) {
        EXPECT(byteps_view_number() == 0);
        REFUSED(byteps_next_view(), "still runs");
        REFUSED(byteps_change_of_view(0, &change), "no change");
        if (byteps_rank() == 1) {
            OK(byteps_recv(BYTEPS_WORLD, FLOATS(values), 0, 0, NULL, NULL));
            raise(SIGKILL);
        }
        byteps_handle handle;
        OK(byteps_push_pull_async("x", FLOATS(values), SUM, &handle));
        float go[] = {1};
        byteps_send(BYTEPS_WORLD, FLOATS(go), 1, 0, NULL);
        FAILS(BYTEPS_VIEW_CHANGED, byteps_wait(handle), "rank 1");
        OK(byteps_next_view());
        EXPECT(byteps_view_number() == 1);
        OK(byteps_change_of_view(1, &change));
        EXPECT(change.lost == 1 && change.left == 0 && strstr(change.description, "was lost"));
    }
    OK(byteps_admit_joiners());
    values[0] = 1;
    OK(byteps_push_pull("x", FLOATS(values), SUM));
    EXPECT(values[0] == 2 && byteps_is_joiner() == byteps_rank());
    OK(byteps_shutdown());
}

#define DRIVER(name, ...) EXPECT(((int (*)())dlsym(driver, name))(__VA_ARGS__) == 0)

static void gpu(void) {
    OK(byteps_init());
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *stream, *memory;
    int rank = byteps_rank();
    float values[] = {1 + rank, 10};
    DRIVER("cuInit", 0);
    DRIVER("cuDevicePrimaryCtxRetain", &context, rank);
    DRIVER("cuCtxPushCurrent_v2", context);
    DRIVER("cuStreamCreate", &stream, 1);
    DRIVER("cuMemAlloc_v2", &memory, sizeof values);
    /* The simulation leaves this copy undone until something waits for the stream. */
    DRIVER("cuMemcpyHtoDAsync_v2", memory, values, sizeof values, stream);
    OK(byteps_push_pull("x", byteps_gpu_tensor(memory, 2, BYTEPS_FLOAT32, rank, stream), SUM));
    DRIVER("cuMemcpyDtoH_v2", values, memory, sizeof values);
    EXPECT(values[0] == 3 && values[1] == 20);
    REFUSED(byteps_push_pull("x", byteps_gpu_tensor(values, 2, 0, rank, NULL), SUM), "not GPU memory");
    OK(byteps_shutdown());
}

int main(int count, char **arguments) {
    const char *names[] = {"lifecycle", "operations", "groups", "store", "death", "views", "gpu"};
    void (*parts[])(void) = {lifecycle, operations, groups, store, death, views, gpu};
    for (int at = 0; at < 7 && count == 2; at++) {
        if (strcmp(arguments[1], names[at]) == 0) return parts[at](), 0;
    }
    return 2;
}
