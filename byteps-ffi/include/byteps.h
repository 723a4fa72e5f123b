/* byteps: gradient synchronisation for data-parallel training.
 *
 * Unless it says otherwise, a function returns BYTEPS_OK or another status, and byteps_last_error()
 * then says why. After any status but BYTEPS_INPUT, BYTEPS_CHECKPOINT and BYTEPS_VIEW_CHANGED the job is
 * over, and every later call returns the same. All functions may be called from any thread. Strings are
 * UTF-8.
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
 As the `from` of byteps_recv, it takes a message from any rank.
 */
#define BYTEPS_ANY_SOURCE -1

/*
 The sum over all ranks.
 */
#define BYTEPS_SUM 0

/*
 The weighted average over all ranks.
 */
#define BYTEPS_AVERAGE 1

/*
 The minimum over all ranks, element by element.
 */
#define BYTEPS_MIN 2

/*
 The maximum over all ranks, element by element.
 */
#define BYTEPS_MAX 3

/*
 The product over all ranks, element by element.
 */
#define BYTEPS_PRODUCT 4

/*
 The bitwise and of all ranks' integers.
 */
#define BYTEPS_BIT_AND 5

/*
 The bitwise or of all ranks' integers.
 */
#define BYTEPS_BIT_OR 6

/*
 The bitwise exclusive or of all ranks' integers.
 */
#define BYTEPS_BIT_XOR 7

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
 A peer broke the protocol, or byteps has a bug. Later versions may have further statuses.
 */
#define BYTEPS_INTERNAL 13

/*
 The job has lost or gained a process, and goes on under BYTEPS_ON_LOSS. Call byteps_next_view.
 */
#define BYTEPS_VIEW_CHANGED 14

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
 The number of a group. In a call on a group, ranks are counted within that group.
 */
typedef uint64_t byteps_group;

/*
 How ranks' tensors are combined. Get one from byteps_reduce_by, and change what you need.
 */
typedef struct {
  int op;
  /*
   Operations of higher priority are sent first. The default is 0.
   */
  int priority;
  /*
   This rank's weight in an average, such as its number of samples. With 0 its data is not
   read. The default is 1.
   */
  double weight;
  /*
   A codec for the links between hosts, such as "topk:0.01". The default is NULL, for none.
   */
  const char *compression;
} byteps_reduction;

/*
 The number of an operation under way. It is never 0, and is no longer valid after byteps_wait.
 */
typedef uint64_t byteps_handle;

/*
 The number of a store, which holds values under keys as MXNet's KVStore does. It is never 0.
 */
typedef uint64_t byteps_store;

/*
 A store's key: the string `name` or, if that is NULL, the integer `number`.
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

/*
 One change of the job's members. The counts of processes include servers.
 */
typedef struct {
  /*
   How many ranks the job has after the change.
   */
  int ranks;
  /*
   How many processes died, froze or were cut off.
   */
  int lost;
  /*
   How many processes left after a signal.
   */
  int left;
  /*
   How many processes were taken in.
   */
  int joined;
  /*
   A line that names those processes and the cause. It lasts until this thread's next call of
   byteps_change_of_view.
   */
  const char *description;
} byteps_view_change;

/*
 The group of all ranks of the job.
 */
#define BYTEPS_WORLD 0

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/*
 Describes `count` elements in ordinary memory.
 */
byteps_tensor byteps_host_tensor(void *data, size_t count, int dtype);

/*
 Describes `count` elements on the GPU with the ordinal `gpu`. An operation starts once `stream`,
 a `cudaStream_t` of the GPU's primary context, has done what was put on it before the call. When
 the operation has ended, every stream sees the result.
 */
byteps_tensor byteps_gpu_tensor(void *data, size_t count, int dtype, int gpu, void *stream);

/*
 Gives every rank the combination of all ranks' inputs. The input may be the output. With
 BYTEPS_WORLD it matches byteps_push_pull.

 This and all other calls that take a group and a handle block if `handle` is NULL. Otherwise they
 run in the background until byteps_wait. No call writes its input, unless that is also its output.
 */
int byteps_all_reduce(byteps_group group,
                      const char *name,
                      byteps_tensor input,
                      byteps_tensor output,
                      byteps_reduction how,
                      byteps_handle *handle);

/*
 Gives only rank `root` the combination of all ranks' inputs. The input may be the output. The other
 ranks' outputs are not used, and may be empty.
 */
int byteps_reduce(byteps_group group,
                  const char *name,
                  byteps_tensor input,
                  byteps_tensor output,
                  byteps_reduction how,
                  int root,
                  byteps_handle *handle);

/*
 Combines all ranks' inputs, and gives rank r piece r of the result. The input has one piece of the
 output's length for each rank.
 */
int byteps_reduce_scatter(byteps_group group,
                          const char *name,
                          byteps_tensor input,
                          byteps_tensor output,
                          byteps_reduction how,
                          byteps_handle *handle);

/*
 Does a byteps_broadcast in a group.
 */
int byteps_group_broadcast(byteps_group group,
                           const char *name,
                           byteps_tensor tensor,
                           int root,
                           byteps_handle *handle);

/*
 Gives every rank all ranks' inputs, in order of rank. The input may be this rank's piece of the output.
 */
int byteps_all_gather_into(byteps_group group,
                           const char *name,
                           byteps_tensor input,
                           byteps_tensor output,
                           byteps_handle *handle);

/*
 Gathers pieces of different lengths in place. `all` consists of `counts[r]` elements for each rank r,
 and all ranks give the same counts.
 */
int byteps_all_gather_unequal(byteps_group group,
                              const char *name,
                              byteps_tensor all,
                              const size_t *counts,
                              byteps_handle *handle);

/*
 Gives rank `root` all ranks' inputs, in order of rank. The other ranks' outputs may be empty.
 */
int byteps_gather(byteps_group group,
                  const char *name,
                  byteps_tensor input,
                  byteps_tensor output,
                  int root,
                  byteps_handle *handle);

/*
 Gives rank r piece r of the input of rank `root`. The other ranks' inputs may be empty.
 */
int byteps_scatter(byteps_group group,
                   const char *name,
                   byteps_tensor input,
                   byteps_tensor output,
                   int root,
                   byteps_handle *handle);

/*
 Sends piece r of the input to each rank r, and receives piece r of the output from it. Each array of
 counts has the elements of one piece for each rank. If both are NULL, the pieces are equal.
 */
int byteps_all_to_all(byteps_group group,
                      const char *name,
                      byteps_tensor input,
                      byteps_tensor output,
                      const size_t *input_counts,
                      const size_t *output_counts,
                      byteps_handle *handle);

/*
 Sends the tensor to rank `to`. The messages with one tag from one rank to another keep their order.
 A large message is sent only once its receiver has called byteps_recv.
 */
int byteps_send(byteps_group group,
                byteps_tensor tensor,
                int to,
                uint64_t tag,
                byteps_handle *handle);

/*
 Receives the next message with this tag from rank `from`, which may be BYTEPS_ANY_SOURCE. The message
 must have the tensor's length and type. Unless `sender` is NULL, the rank that sent it is written
 there: in the background by byteps_wait, until which it must stay valid.
 */
int byteps_recv(byteps_group group,
                byteps_tensor tensor,
                int from,
                uint64_t tag,
                int *sender,
                byteps_handle *handle);

/*
 Does a byteps_barrier in a group.
 */
int byteps_group_barrier(byteps_group group, byteps_handle *handle);

/*
 Makes a group of `count` ranks of `parent`, in which `ranks[i]` has rank i. Only those ranks call
 it, each with the same name and ranks. A group shares the job's threads and connections.
 */
int byteps_group_create(byteps_group parent,
                        const char *name,
                        const int *ranks,
                        size_t count,
                        byteps_group *group);

/*
 Makes a group of those ranks of `parent` that give the same `color`, in their present order. All
 ranks of `parent` call it.
 */
int byteps_group_split(byteps_group parent, const char *name, int64_t color, byteps_group *group);

/*
 Gives up this rank's use of a group. The operations that it has started on it still finish.
 */
int byteps_group_destroy(byteps_group group);

/*
 This process's rank in the group; or -1 on an error.
 */
int byteps_group_rank(byteps_group group);

/*
 The number of ranks in the group; or -1 on an error.
 */
int byteps_group_size(byteps_group group);

/*
 Sets `is_done` to 1 if byteps_wait would not wait for other ranks, and else to 0.
 */
int byteps_poll(byteps_handle handle, int *is_done);

/*
 Does a byteps_poll that first waits for the operation for at most `seconds`. The operation and the
 job go on after a timeout. Meanwhile no other thread may use the handle, which must not be that of a
 store's pull. Whatever the status, byteps_wait is still needed.
 */
int byteps_wait_timeout(byteps_handle handle,
                        double seconds,
                        int *is_done);

/*
 Blocks until the operation has ended, and returns its status. Whatever the status, the tensors
 may then be used again. Call it once for every handle.
 */
int byteps_wait(byteps_handle handle);

/*
 Joins the job that the environment describes, and returns when all its processes are connected. With
 no launcher it is a job of one. A further call does nothing.
 */
int byteps_init(void);

/*
 Reads the environment, so that byteps_rank and byteps_size work, but does not join the job. The
 first other call joins it.
 */
int byteps_lazy_init(void);

/*
 Ends this rank's part in the job. The operations that it has started still finish, and it serves
 the other ranks until they have shut down too. Exiting with status 0 does the same. Without a
 job the call does nothing.
 */
int byteps_shutdown(void);

/*
 Does the same as byteps_shutdown. Stores do not outlast the call.
 */
int byteps_suspend(void);

/*
 Joins a job again, which may have other members. As in BytePS, the environment describes the
 job. The arguments are checked against it: `num_workers` must count its ranks or their hosts.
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
 The number of ranks; or -1 if byteps is not initialised.
 */
int byteps_size(void);

/*
 This rank's index on its host; or -1 on an error.
 */
int byteps_local_rank(void);

/*
 The number of ranks on this rank's host; or -1 on an error.
 */
int byteps_local_size(void);

/*
 Returns a reduction with the default settings. `op` is one of BYTEPS_SUM to BYTEPS_BIT_XOR.
 */
byteps_reduction byteps_reduce_by(int op);

/*
 The all-reduce: replaces the tensor with the combination of all ranks' tensors of this name.
 Operations match by name, and never by the order of calls.
 */
int byteps_push_pull(const char *name, byteps_tensor tensor, byteps_reduction how);

/*
 Replaces the tensor with that of rank `root`.
 */
int byteps_broadcast(const char *name, byteps_tensor tensor, int root);

/*
 Gathers in place. `all` has an equal piece for each rank: this rank's is read, and the others
 are written.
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
 The text of this thread's last failure, or "". It lasts until the thread's next failure.
 */
const char *byteps_last_error(void);

/*
 Creates a store. `kind` is "local", "dist_sync" or "dist_async". For the last, `staleness`
 bounds by how many pushes a worker may be ahead; -1 is no bound. Ranks match their stores by the
 order in which they create them.
 */
int byteps_store_create(const char *kind, int64_t staleness, byteps_store *store);

/*
 Frees this rank's side of the store. The owners keep its values until the job ends.
 */
int byteps_store_destroy(byteps_store store);

/*
 Creates a key with rank 0's value. All ranks call it.
 */
int byteps_store_init(byteps_store store, byteps_key key, byteps_tensor value);

/*
 Sums `count` values, one for each device, and starts to push a copy of the sum.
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
 Starts a byteps_store_pull. The outputs are not written until byteps_wait.
 */
int byteps_store_pull_async(byteps_store store,
                            byteps_key key,
                            const byteps_tensor *outputs,
                            size_t count,
                            int priority,
                            byteps_handle *handle);

/*
 Pushes and pulls in one round trip, with `count` values and as many outputs, which may be the
 same.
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
 Pulls the given rows to the front of `output`, in sorted order and each once.
 */
int byteps_store_pull_rows(byteps_store store,
                           byteps_key key,
                           const size_t *rows,
                           size_t count,
                           size_t row_len,
                           byteps_tensor output);

/*
 Sets the optimizer, for which later pushes are gradients: MXNet's "sgd", "nag", "adam",
 "adagrad" or "rmsprop". All ranks call it.
 */
int byteps_store_set_optimizer(byteps_store store,
                               const char *name,
                               const byteps_setting *settings,
                               size_t count);

/*
 Sets the optimizer's learning rate, from this rank's next push on.
 */
int byteps_store_set_learning_rate(byteps_store store, double rate);

/*
 Compresses later pushes with a codec such as "2bit:0.5". All ranks call it.
 */
int byteps_store_set_compression(byteps_store store, const char *codec);

/*
 Writes to `count` how many times this rank has pushed the key. On a synchronous store, a joiner
 starts from the number of rounds that the key has had.
 */
int byteps_store_pushes(byteps_store store, byteps_key key, uint64_t *count);

/*
 Waits for this rank's pushes, and then for all ranks.
 */
int byteps_store_barrier(byteps_store store);

/*
 Saves the values and the optimizer's state to a safetensors file, which rank 0 writes. All ranks
 call it.
 */
int byteps_store_save(byteps_store store, const char *path);

/*
 Restores what byteps_store_save wrote. The keys and the optimizer must first be set up as they
 were. All ranks call it.
 */
int byteps_store_load(byteps_store store, const char *path);

/*
 Waits for the job's next view, or set of members, and makes all later calls use it. Call it after
 the status BYTEPS_VIEW_CHANGED. This rank's number and the number of ranks may change. Stores
 carry over, and groups do not. An operation of the old view may have succeeded on some ranks and failed
 on others, so the ranks must agree on where to go on.
 */
int byteps_next_view(void);

/*
 Takes in the processes that wait to join, and makes all later calls use the view that has them.
 While the job has fewer ranks than its minimum, it waits for more. All ranks must call it at the
 same point, with no operation under way, and a joiner must call it first of all.
 */
int byteps_admit_joiners(void);

/*
 1 if this process came to a job that was already running, and else 0; or -1 on an error.
 */
int byteps_is_joiner(void);

/*
 The number of the view that the calls use; or -1 on an error. A job starts with view 0.
 */
int byteps_view_number(void);

/*
 Writes the change that led to the view with this number to `change`. The status is BYTEPS_INPUT if
 this process has seen no such change.
 */
int byteps_change_of_view(int view, byteps_view_change *change);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BYTEPS_H */
