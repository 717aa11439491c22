/* An MPI all-to-all and all-reduce, from eager to rendezvous sizes, with every element checked.
 * Rank 0 prints how many bytes the all-to-alls had to move between ranks. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define LONGEST (1 << 16)

static uint64_t element(int from, int to, int index) {
    return ((uint64_t)from << 48 | (uint64_t)to << 32 | index) * 0x9e3779b97f4a7c15;
}

static void check(const char *what, int count, int index, uint64_t actual, uint64_t expected) {
    if (actual == expected) return;
    fprintf(stderr, "%s of %d elements: element %d is wrong\n", what, count, index);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    uint64_t *out = calloc(ranks, LONGEST * sizeof *out), *in = calloc(ranks, LONGEST * sizeof *in);
    size_t moved = 0;

    for (int count = 1; count <= LONGEST; count *= 16) {
        for (int i = 0; i < ranks * count; i++) out[i] = element(rank, i / count, i % count);
        MPI_Alltoall(out, count, MPI_UINT64_T, in, count, MPI_UINT64_T, MPI_COMM_WORLD);
        for (int i = 0; i < ranks * count; i++)
            check("all-to-all", count, i, in[i], element(i / count, rank, i % count));
        moved += ranks * (ranks - 1) * count * sizeof *out;

        MPI_Allreduce(out, in, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 0; i < count; i++) {
            uint64_t sum = 0;
            for (int from = 0; from < ranks; from++) sum += element(from, 0, i);
            check("all-reduce", count, i, in[i], sum);
        }
    }
    if (rank == 0) printf("checked %zu\n", moved);
    MPI_Finalize();
}
