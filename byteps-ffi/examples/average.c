/* Fits y = 3x on samples that are spread over the ranks.
 *
 *   cc average.c $(pkg-config --cflags --libs byteps) -o average
 *   byteps run -n 2 ./average
 */
#include <byteps.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int status) {
    if (status != BYTEPS_OK) {
        fprintf(stderr, "%s\n", byteps_last_error());
        exit(1);
    }
}

int main(void) {
    check(byteps_init());
    int rank = byteps_rank();

    float weight = (float)rank;
    check(byteps_broadcast("weight", byteps_host_tensor(&weight, 1, BYTEPS_FLOAT32), 0));

    for (int step = 0; step < 100; step++) {
        float x = 1.0f / (float)(1 + rank), error = weight * x - 3.0f * x;
        float gradient = error * x, loss = error * error;

        /* The gradient travels while the loss is averaged. */
        byteps_reduction mean = byteps_reduce_by(BYTEPS_AVERAGE);
        byteps_handle handle;
        check(byteps_push_pull_async("gradient", byteps_host_tensor(&gradient, 1, BYTEPS_FLOAT32),
                                     mean, &handle));
        check(byteps_push_pull("loss", byteps_host_tensor(&loss, 1, BYTEPS_FLOAT32), mean));
        check(byteps_wait(handle));
        weight -= 0.9f * gradient;
    }
    printf("rank %d of %d: the weight is %.3f\n", rank, byteps_size(), weight);
    check(byteps_shutdown());
    return 0;
}
