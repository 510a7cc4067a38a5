// NCCL. Each call is work on its stream, and each message a file in its communicator's folder.

// nccl.h would include these three, which need headers that torch's wheels lack.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <utility>

#include "streams.h"

extern "C" {
long null_communicators, null_messages, null_collectives;
}

using namespace gpu;
namespace fs = std::filesystem;

struct ncclComm {
    fs::path folder;
    int size, rank, device;
    std::map<int, long> sent, received;
    std::atomic<bool> is_aborted;

    // NCCL has no tags: the n-th send from one rank to another meets the n-th receive.
    fs::path file(int from, int to, long number) {
        return folder / (std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number));
    }

    std::vector<int> members() {
        std::vector<int> ranks(size);
        std::iota(ranks.begin(), ranks.end(), 0);
        return ranks;
    }
};

namespace {

using Parts = std::vector<std::string>;
using Combine = std::function<std::string(Parts &)>;

size_t width_of(ncclDataType_t type) {
    switch (type) {
        case ncclFloat16:
        case ncclBfloat16: return 2;
        case ncclInt32:
        case ncclUint32:
        case ncclFloat32: return 4;
        case ncclInt64:
        case ncclUint64:
        case ncclFloat64: return 8;
        default: return 1;
    }
}

std::string concatenate(Parts &parts) { return std::accumulate(parts.begin(), parts.end(), std::string()); }

// Elements of type `Stored`, worked on as `Wide`.
template <class Stored, class Wide = Stored>
Combine folding(ncclRedOp_t op) {
    return [op](Parts &parts) {
        auto at = [&](size_t rank, size_t index) -> Stored & { return ((Stored *)parts[rank].data())[index]; };
        for (size_t index = 0; index < parts[0].size() / sizeof(Stored); index++) {
            Wide all = at(0, index);
            for (size_t rank = 1; rank < parts.size(); rank++) {
                Wide own = at(rank, index);
                if (op == ncclMax || op == ncclMin) all = op == ncclMax ? std::max(all, own) : std::min(all, own);
                else all = op == ncclProd ? all * own : all + own;
            }
            at(0, index) = Stored(op == ncclAvg ? all / Wide(parts.size()) : all);
        }
        return parts[0];
    };
}

Combine reduction(ncclDataType_t type, ncclRedOp_t op) {
    switch (type) {
        case ncclInt8: return folding<int8_t>(op);
        case ncclUint8: return folding<uint8_t>(op);
        case ncclInt32: return folding<int32_t>(op);
        case ncclInt64: return folding<int64_t>(op);
        case ncclFloat16: return folding<c10::Half, float>(op);
        case ncclBfloat16: return folding<c10::BFloat16, float>(op);
        case ncclFloat32: return folding<float>(op);
        case ncclFloat64: return folding<double>(op);
        default: return nullptr;
    }
}

// One call's traffic. A send ends only once it is received, as a large one does, so a wrong order hangs at any size.
struct Exchange {
    ncclComm_t communicator;
    const void *data;
    void *result;
    size_t size;
    Combine combine;
    std::vector<fs::path> outgoing, incoming;
    bool has_values = null_computes, has_sent = false;

    bool operator()() {
        auto exists = [](const fs::path &file) { return fs::exists(file); };
        if (communicator->is_aborted) return true;
        if (!std::exchange(has_sent, true)) send();
        if (!std::ranges::all_of(incoming, exists)) return false;
        if (!incoming.empty()) receive();
        return std::ranges::none_of(outgoing, exists);
    }

    void send() {
        for (const fs::path &file : outgoing) {
            fs::path draft = file.string() + "~";
            std::ofstream(draft).write(has_values ? touch({data, size, false}) : "", has_values * size);
            fs::resize_file(draft, size);
            fs::rename(draft, file);
        }
    }

    void receive() {
        Parts parts;
        for (const fs::path &file : std::exchange(incoming, {})) {
            bool is_as_expected = fs::file_size(file) == size;
            if (has_values) std::ifstream(file).read(parts.emplace_back(size, 0).data(), size);
            fs::remove(file);
            if (!is_as_expected) throw std::runtime_error("NCCL: two ranks disagree on the size of a message");
        }
        if (!has_values) return;
        std::string combined = combine(parts);
        combined.copy(touch({result, combined.size(), true}), combined.size());
    }
};

thread_local int group_depth;
thread_local std::map<Stream *, std::vector<Exchange>> grouped;

ncclResult_t start(Exchange exchange, cudaStream_t handle, std::vector<int> targets, std::vector<int> sources) {
    Stream *stream = stream_of(handle);
    if (stream->graph || !exchange.combine) return ncclInvalidUsage;  // Real NCCL can be captured.
    ncclComm &own = *exchange.communicator;
    for (int target : targets) exchange.outgoing.push_back(own.file(own.rank, target, own.sent[target]++));
    for (int source : sources) exchange.incoming.push_back(own.file(source, own.rank, own.received[source]++));
    ncclGroupStart();
    if (exchange.size) grouped[stream].push_back(exchange);
    return ncclGroupEnd();
}

std::vector<int> all_if(bool is_wanted, ncclComm_t comm) { return is_wanted ? comm->members() : std::vector<int>(); }

}  // namespace

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t) { return "an error of the null GPU's NCCL"; }
const char *ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }

// The id names a folder, in which each member makes an entry.
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%s/XXXXXX", getenv("NULL_GPU_FOLDER"));
    return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

// It blocks until every member has come, as the real one does.
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *) {
    fs::path folder = id.internal;
    fs::create_directory(folder / std::to_string(rank));
    for (int member = 0; member < size; member++)
        while (!fs::exists(folder / std::to_string(member))) usleep(1000);
    __atomic_add_fetch(&null_communicators, 1, __ATOMIC_RELAXED);
    *comm = new ncclComm{folder, size, rank, current_device()};
    return ncclSuccess;
}

// The real one frees memory, and so waits for the GPU: also for a receive that spins on another communicator.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm && !comm->is_aborted.exchange(true)) {
        __atomic_sub_fetch(&null_communicators, 1, __ATOMIC_RELAXED);
        wait_for_device(comm->device);
    }
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return wait_for_device(comm->device), ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm), ncclCommAbort(comm); }

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

// The calls of a group make progress together.
ncclResult_t ncclGroupEnd() {
    if (--group_depth) return ncclSuccess;
    Locked locked(streams_lock);
    for (auto &[stream, exchanges] : std::exchange(grouped, {}))
        enqueue_message(stream, [left = std::move(exchanges)]() mutable {
            std::erase_if(left, [](Exchange &exchange) { return exchange(); });
            return left.empty();
        });
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    null_messages++;
    return start({comm, data, nullptr, count * width_of(type), concatenate}, stream, {peer}, {});
}

ncclResult_t ncclRecv(void *result, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    null_messages++;
    return start({comm, nullptr, result, count * width_of(type), concatenate}, stream, {}, {peer});
}

ncclResult_t ncclBroadcast(const void *data, void *result, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    null_collectives++;
    Exchange exchange{comm, data, result, count * width_of(type), concatenate};
    auto targets = all_if(comm->rank == root, comm);
    bool only_reads = comm->rank == root && data == result;
    if (only_reads) std::erase(targets, root);
    return start(exchange, stream, targets, only_reads ? std::vector<int>{} : std::vector{root});
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *data, void *result, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    null_collectives++;
    return start({comm, data, result, count * width_of(type), concatenate}, stream, comm->members(), comm->members());
}

ncclResult_t ncclReduce(const void *data, void *result, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    null_collectives++;
    Exchange exchange{comm, data, result, count * width_of(type), reduction(type, op)};
    return start(exchange, stream, {root}, all_if(comm->rank == root, comm));
}

ncclResult_t ncclAllReduce(const void *data, void *result, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    null_collectives++;
    Exchange exchange{comm, data, result, count * width_of(type), reduction(type, op)};
    return start(exchange, stream, comm->members(), comm->members());
}
