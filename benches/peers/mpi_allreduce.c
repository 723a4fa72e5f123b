/* Times an in-place f32 sum with MPI_Allreduce; docs/reference/performance.md gives the method.
 *
 *   mpi_allreduce LABEL SIZE...      SIZE in bytes, with an optional K, M or G
 *
 * ITERS in the environment overrides the number of timed iterations.
 */
#include <mpi.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define PERIOD 251 /* prime, so that a misplaced chunk changes the result */

static void die(const char *why)
{
    fprintf(stderr, "mpi_allreduce: %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static size_t parse_size(const char *text)
{
    char *end;
    size_t n = strtoull(text, &end, 10);
    int shift = *end == 'K' ? 10 : *end == 'M' ? 20 : *end == 'G' ? 30 : 0;
    if (end[shift != 0] || n > ((size_t)INT_MAX * 4) >> shift || !n || (n << shift) % 4)
        die("a size must be a positive multiple of 4 bytes, below 8G");
    return n << shift;
}

static int iterations(size_t bytes)
{
    const char *forced = getenv("ITERS");
    if (forced && atoi(forced) > 0)
        return atoi(forced);
    size_t n = ((size_t)512 << 20) / bytes;
    return n < 9 ? 9 : n > 1000 ? 1000 : (int)n;
}

static int ascending(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void measure(const char *label, size_t bytes, int rank, int ranks)
{
    int count = (int)(bytes / 4), iters = iterations(bytes), warmup = 1 + iters / 10;
    float *buf = aligned_alloc(64, (bytes + 63) / 64 * 64);
    double *us = malloc((size_t)iters * sizeof *us);
    if (!buf || !us)
        die("out of memory");

    for (int it = -warmup; it < iters; it++) {
        /* Small integers: the sum is exact in any order. */
        for (int i = 0; i < count; i++)
            buf[i] = (float)(i % PERIOD + rank + 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, buf, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (it >= 0)
            us[it] = (MPI_Wtime() - start) * 1e6;
        /* Keeps an early rank's refill from taking the CPU of a late one. */
        MPI_Barrier(MPI_COMM_WORLD);
    }
    for (int i = 0; i < count; i++)
        if (buf[i] != (float)(i % PERIOD * ranks + ranks * (ranks + 1) / 2))
            die("wrong result");

    MPI_Allreduce(MPI_IN_PLACE, us, iters, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(us, (size_t)iters, sizeof *us, ascending);
    if (rank == 0) {
        printf("{\"peer\":\"%s\",\"ranks\":%d,\"bytes\":%zu,\"median_us\":%.2f,"
               "\"min_us\":%.2f,\"p90_us\":%.2f,\"iters\":%d}\n",
               label, ranks, bytes, us[iters / 2], us[0], us[iters * 9 / 10], iters);
        fflush(stdout);
    }
    free(us);
    free(buf);
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc < 3)
        die("usage: mpi_allreduce LABEL SIZE...");
    for (int i = 2; i < argc; i++)
        measure(argv[1], parse_size(argv[i]), rank, ranks);
    MPI_Finalize();
    return 0;
}
