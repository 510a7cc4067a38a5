// NCCL. Making a communicator blocks until every member has come, as the real one does. Messages carry nothing.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "null_gpu.h"

typedef struct {
    char name[128];
} UniqueId;

long null_communicators, null_messages, null_collectives;
long null_peer_is_frozen;  // While it is set, no receive ever ends.

int ncclGetVersion(int *version) {
    *version = 23007;
    return SUCCESS;
}

const char *ncclGetErrorString(int error) { return "an error of the null NCCL"; }
const char *ncclGetLastError(void *communicator) { return ""; }

// The id names a folder, in which each member makes an entry.
int ncclGetUniqueId(UniqueId *id) {
    *id = (UniqueId){};
    snprintf(id->name, sizeof id->name, "%s/XXXXXX", getenv("NULL_GPU_FOLDER"));
    return mkdtemp(id->name) == NULL;
}

int ncclCommInitRankConfig(void **communicator, int size, UniqueId id, int rank) {
    char entry[sizeof id + 16];
    sprintf(entry, "%s/%d", id.name, rank);
    mkdir(entry, 0700);
    for (int member = 0; member < size; member++) {
        sprintf(entry, "%s/%d", id.name, member);
        while (access(entry, F_OK) != 0) usleep(1000);
    }
    null_communicators++;
    *communicator = malloc(1);
    return SUCCESS;
}

int ncclCommGetAsyncError(void *communicator, int *error) {
    *error = SUCCESS;
    return SUCCESS;
}

int ncclCommAbort(void *communicator) {
    null_is_aborted = 1;
    return SUCCESS;
}

int ncclSend(void *data, size_t count, int dtype, int peer, void *communicator, void *stream) {
    null_messages++;
    return SUCCESS;
}

int ncclRecv(void *data, size_t count, int dtype, int peer, void *communicator, void *stream) {
    null_messages++;
    if (null_peer_is_frozen) enqueue(stream, INFINITY);
    return SUCCESS;
}

static int collective(void) {
    null_collectives++;
    return SUCCESS;
}

int ncclAllReduce(void) { return collective(); }
int ncclReduce(void) { return collective(); }
int ncclBcast(void) { return collective(); }
int ncclBroadcast(void) { return collective(); }
