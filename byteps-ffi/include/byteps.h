/* byteps: gradient synchronisation for data-parallel training.
 *
 * Unless it says otherwise, a function returns BYTEPS_OK or another status, and byteps_last_error()
 * then says why. After any status but BYTEPS_INPUT and BYTEPS_CHECKPOINT the job is over, and every later
 * call returns the same. All functions may be called from any thread. Strings are UTF-8.
 *
 * Generated from the Rust source: UPDATE_HEADER=1 cargo test -p byteps-ffi */

#ifndef BYTEPS_H
#define BYTEPS_H

#include <stddef.h>
#include <stdint.h>

#define BYTEPS_VERSION "0.1.0"

/*
 The types of elements have BytePS's numbers. This is `float`.
 */
#define BYTEPS_FLOAT32 0

/*
 `double`
 */
#define BYTEPS_FLOAT64 1

/*
 IEEE half precision
 */
#define BYTEPS_FLOAT16 2

/*
 `uint8_t`
 */
#define BYTEPS_UINT8 3

/*
 `int32_t`
 */
#define BYTEPS_INT32 4

/*
 `int8_t`
 */
#define BYTEPS_INT8 5

/*
 `int64_t`
 */
#define BYTEPS_INT64 6

/*
 The upper half of a `float`, which BytePS does not have
 */
#define BYTEPS_BFLOAT16 7

/*
 The sum over all ranks.
 */
#define BYTEPS_SUM 0

/*
 Their average, by weight.
 */
#define BYTEPS_AVERAGE 1

/*
 Their least, element by element.
 */
#define BYTEPS_MIN 2

/*
 Their greatest.
 */
#define BYTEPS_MAX 3

/*
 The call has succeeded.
 */
#define BYTEPS_OK 0

/*
 An argument was refused, or byteps is not initialised. Nothing was sent, and the job goes on.
 */
#define BYTEPS_INPUT 1

/*
 An environment variable is not valid.
 */
#define BYTEPS_CONFIG 2

/*
 The system refused a socket, a mapping or a thread.
 */
#define BYTEPS_SYSTEM 3

/*
 The job did not form.
 */
#define BYTEPS_STARTUP 4

/*
 A rank, a server, the coordinator or a link is gone.
 */
#define BYTEPS_PEER_LOST 5

/*
 Ranks disagree about a tensor.
 */
#define BYTEPS_MISMATCH 6

/*
 A process ended the job on purpose.
 */
#define BYTEPS_ABORTED 7

/*
 The job has been shut down.
 */
#define BYTEPS_SHUT_DOWN 8

/*
 A GPU, its driver or NCCL has failed.
 */
#define BYTEPS_DEVICE 9

/*
 A checkpoint could not be written or read. Nothing has changed, and the job goes on.
 */
#define BYTEPS_CHECKPOINT 10

/*
 Every rank is blocked in a call that another has not made.
 */
#define BYTEPS_DEADLOCK 11

/*
 An operation took longer than BYTEPS_OPERATION_TIMEOUT.
 */
#define BYTEPS_TIMEOUT 12

/*
 A peer sent nonsense, or byteps has a bug. Later versions may have further statuses.
 */
#define BYTEPS_INTERNAL 13

/*
 Contiguous elements, aligned for their type. From the call until its operation has ended they must
 stay allocated, and in no other use. Make one with byteps_host_tensor or byteps_gpu_tensor.
 */
typedef struct {
  void *data;
  size_t count;
  int dtype;
  int is_on_gpu;
  int gpu;
  void *stream;
} byteps_tensor;

/*
 How ranks' tensors are combined. Get one from byteps_reduce_by, and change what you need.
 */
typedef struct {
  int op;
  /*
   Higher goes first. It starts as 0.
   */
  int priority;
  /*
   This rank's share of an average, such as its samples; with 0 its data is not read. It starts as 1.
   */
  double weight;
  /*
   A codec for the links between hosts, such as "topk:0.01". It starts as NULL, for none.
   */
  const char *compression;
} byteps_reduction;

/*
 An operation under way. It is never 0, and byteps_wait uses it up.
 */
typedef uint64_t byteps_handle;

/*
 Values under keys, as in MXNet's KVStore. It is never 0.
 */
typedef uint64_t byteps_store;

/*
 A string or, if that is NULL, an integer.
 */
typedef struct {
  const char *name;
  int64_t number;
} byteps_key;

/*
 A setting of an optimizer, under MXNet's name.
 */
typedef struct {
  const char *name;
  double value;
} byteps_setting;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/*
 `count` elements in ordinary memory.
 */
byteps_tensor byteps_host_tensor(void *data, size_t count, int dtype);

/*
 `count` elements on the GPU of that ordinal. An operation starts once `stream`, a `cudaStream_t` of the
 GPU's primary context, has done what was put on it before the call. When it has ended, the result is
 there for every stream.
 */
byteps_tensor byteps_gpu_tensor(void *data,
                                size_t count,
                                int dtype,
                                int gpu,
                                void *stream);

/*
 Joins the job that the environment describes, and returns when all its processes are connected. With
 no launcher it is a job of one. A further call does nothing.
 */
int byteps_init(void);

/*
 Only reads the environment, which gives byteps_rank and byteps_size. The job is joined by the first
 other call.
 */
int byteps_lazy_init(void);

/*
 Ends this rank's part. What it has started still finishes, and it serves the other ranks until they have
 shut down too. Exiting with status 0 does the same. Without a job it does nothing.
 */
int byteps_shutdown(void);

/*
 The same as byteps_shutdown. Stores do not outlast it.
 */
int byteps_suspend(void);

/*
 Joins a job again, which may have other members. As in BytePS, it is the environment that describes
 it. The numbers are checked against that job: `num_workers` must count its ranks or their hosts.
 */
int byteps_resume(int num_workers, int num_servers);

/*
 Ends the job for all ranks at once, with an error that names this one and gives `reason`.
 */
int byteps_abort(const char *reason);

/*
 This process's rank, from 0; or -1 if byteps is not initialised.
 */
int byteps_rank(void);

/*
 The number of ranks, or -1.
 */
int byteps_size(void);

/*
 This rank's index on its host, or -1.
 */
int byteps_local_rank(void);

/*
 The number of ranks on its host, or -1.
 */
int byteps_local_size(void);

/*
 `op` is BYTEPS_SUM, BYTEPS_AVERAGE, BYTEPS_MIN or BYTEPS_MAX.
 */
byteps_reduction byteps_reduce_by(int op);

/*
 Replaces the tensor with the combination of all ranks' tensors of this name. Operations match by name,
 and never by the order of calls.
 */
int byteps_push_pull(const char *name,
                     byteps_tensor tensor,
                     byteps_reduction how);

/*
 Replaces the tensor with that of rank `root`.
 */
int byteps_broadcast(const char *name, byteps_tensor tensor, int root);

/*
 `all` has an equal piece for each rank. This rank's is read, and the others are written.
 */
int byteps_all_gather(const char *name, byteps_tensor all);

/*
 Returns when every rank has called it. It does not wait for other operations.
 */
int byteps_barrier(void);

/*
 Starts a byteps_push_pull. If it fails, the handle is 0.
 */
int byteps_push_pull_async(const char *name,
                           byteps_tensor tensor,
                           byteps_reduction how,
                           byteps_handle *handle);

/*
 Starts a byteps_broadcast.
 */
int byteps_broadcast_async(const char *name, byteps_tensor tensor, int root, byteps_handle *handle);

/*
 Starts a byteps_all_gather.
 */
int byteps_all_gather_async(const char *name, byteps_tensor all, byteps_handle *handle);

/*
 Starts a byteps_barrier.
 */
int byteps_barrier_async(byteps_handle *handle);

/*
 Sets `is_done` to 1 if byteps_wait would not wait for other ranks, and else to 0.
 */
int byteps_poll(byteps_handle handle, int *is_done);

/*
 Blocks until the operation has ended, and returns its status. Whatever that is, the tensors are then
 yours again. Call it once for every handle.
 */
int byteps_wait(byteps_handle handle);

/*
 The text of this thread's last failure, or "". It lasts until the thread's next failure.
 */
const char *byteps_last_error(void);

/*
 `kind` is "local", "dist_sync" or "dist_async". For the last, `staleness` bounds by how many pushes a
 worker may be ahead; -1 is no bound. Ranks match their stores by the order in which they create them.
 */
int byteps_store_create(const char *kind,
                        int64_t staleness,
                        byteps_store *store);

/*
 Frees this rank's side of it. The owners keep its values until the job ends.
 */
int byteps_store_destroy(byteps_store store);

/*
 Creates a key with rank 0's value. All ranks call it.
 */
int byteps_store_init(byteps_store store, byteps_key key, byteps_tensor value);

/*
 Sums `count` values, one for each device, and starts to push a copy of that.
 */
int byteps_store_push(byteps_store store,
                      byteps_key key,
                      const byteps_tensor *values,
                      size_t count,
                      int priority);

/*
 Copies the key's value, with this rank's earlier pushes, into each of `count` outputs.
 */
int byteps_store_pull(byteps_store store,
                      byteps_key key,
                      const byteps_tensor *outputs,
                      size_t count,
                      int priority);

/*
 Starts a byteps_store_pull. It is byteps_wait that writes the outputs.
 */
int byteps_store_pull_async(byteps_store store,
                            byteps_key key,
                            const byteps_tensor *outputs,
                            size_t count,
                            int priority,
                            byteps_handle *handle);

/*
 A push and a pull in one trip, with `count` values and as many outputs, which may be the same.
 */
int byteps_store_pushpull(byteps_store store,
                          byteps_key key,
                          const byteps_tensor *values,
                          const byteps_tensor *outputs,
                          size_t count,
                          int priority);

/*
 Pushes `count` rows of a value that is taken as rows of `row_len` elements.
 */
int byteps_store_push_rows(byteps_store store,
                           byteps_key key,
                           const size_t *rows,
                           size_t count,
                           size_t row_len,
                           byteps_tensor values);

/*
 Pulls some rows to the front of `output`, sorted and each once.
 */
int byteps_store_pull_rows(byteps_store store,
                           byteps_key key,
                           const size_t *rows,
                           size_t count,
                           size_t row_len,
                           byteps_tensor output);

/*
 Makes later pushes gradients for MXNet's "sgd", "nag", "adam", "adagrad" or "rmsprop". All ranks call it.
 */
int byteps_store_set_optimizer(byteps_store store,
                               const char *name,
                               const byteps_setting *settings,
                               size_t count);

/*
 It applies from this rank's next push.
 */
int byteps_store_set_learning_rate(byteps_store store, double rate);

/*
 Compresses later pushes with a codec such as "2bit:0.5". All ranks call it.
 */
int byteps_store_set_compression(byteps_store store, const char *codec);

/*
 Waits for this rank's pushes, and then for all ranks.
 */
int byteps_store_barrier(byteps_store store);

/*
 Rank 0 writes the values and the optimizer's state to a safetensors file. All ranks call it.
 */
int byteps_store_save(byteps_store store, const char *path);

/*
 Restores them, once the keys and the optimizer are as they were. All ranks call it.
 */
int byteps_store_load(byteps_store store, const char *path);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BYTEPS_H */
