// When a stream's work runs: as late as the program allows, or as early. Either way a missing wait changes values.
#include <unistd.h>

#include <algorithm>
#include <random>
#include <thread>
#include <utility>

#include "streams.h"

long null_computes, null_slowdown = 1;

namespace gpu {

std::mutex streams_lock;

namespace {

constexpr long LONGEST_QUEUE = 1 << 14;
// A host that has polled this often, and queued nothing meanwhile, is waiting.
constexpr long IDLE_POLLS = 16;
constexpr int IDLE_MICROSECONDS = 2000, RETRY_MICROSECONDS = 100;

auto &used = immortal<std::vector<Stream *>>();
auto &busy = immortal<std::vector<Stream *>>();
auto &host_clock = immortal<Clock>();  // All threads share it, so one thread's wait can excuse another's.
auto &fault = immortal<std::string>(), &reported_fault = immortal<std::string>();
auto &order = immortal<std::string>(getenv("GPU_ORDER") ?: "late");
std::mt19937_64 dice(atol(order.c_str()));
uint64_t drawn_to_hurry = dice();
long enqueued, idle_polls;
Stream *running;

bool has_passed(const Mark &mark) { return !mark.stream || mark.stream->done >= mark.count; }

void merge(Clock &into, const Clock &other) {
    into.resize(std::max(into.size(), other.size()));
    for (size_t number = 0; number < other.size(); number++) into[number] = std::max(into[number], other[number]);
}

bool hurries(Stream *stream) {
    if (order == "early") return !stream->is_default;
    return order == "now" || drawn_to_hurry >> stream->number % 64 & 1;
}

// False if the stream's first item waits for another process.
bool run_first(Stream *stream) {
    Item &item = stream->queue.front();
    running = stream;
    try {
        if (item.attempt && !item.attempt()) return false;
    } catch (const std::exception &error) {
        if (fault.empty()) fault = error.what();
    }
    stream->done = item.count;
    stream->queue.pop_front();
    if (stream->queue.empty()) std::erase(busy, stream);
    return true;
}

void hurry() {
    auto advance = [](Stream *each) {
        return hurries(each) && has_passed(each->queue.front().awaited) && run_first(each);
    };
    while (order != "late" && std::ranges::any_of(std::vector(busy), advance)) {
    }
}

// Runs the work that `goal` depends on. False if that waits for another process.
bool reach(const Mark &goal) {
    for (hurry(); !has_passed(goal); hurry()) {
        Stream *stream = goal.stream;
        while (!has_passed(stream->queue.front().awaited)) stream = stream->queue.front().awaited.stream;
        if (!run_first(stream)) return false;
    }
    return true;
}

// A peer may need a message while this process waits for something else, such as gloo.
void push_messages_when_idle() {
    for (long seen = -1;;) {
        usleep(IDLE_MICROSECONDS * null_slowdown);
        Locked locked(streams_lock);
        if (std::exchange(seen, enqueued) == enqueued)
            for (Stream *stream : std::vector(busy)) reach({stream, stream->last_message});
    }
}

}  // namespace

Mark end_of(Stream *stream) { return {stream, stream->issued, stream->clock}; }

void enqueue(Stream *stream, Attempt attempt, const Mark &awaited) {
    if (stream->number < 0) {
        stream->number = used.size();
        used.push_back(stream);
    }
    enqueued++, idle_polls = 0, stream->issued++;
    if (null_computes) {
        stream->clock.resize(used.size());
        merge(stream->clock, host_clock);
        merge(stream->clock, awaited.clock);
        stream->clock[stream->number] = stream->issued;
    }
    if (stream->queue.empty()) busy.push_back(stream);
    bool is_blank = !attempt && !awaited.stream;
    if (is_blank && !stream->queue.empty() && !stream->queue.back().attempt && !stream->queue.back().awaited.stream)
        stream->queue.back().count = stream->issued;  // Host timings should not measure this queue.
    else stream->queue.push_back({std::move(attempt), {awaited.stream, awaited.count}, stream->issued, stream->clock});
    reach({stream, stream->issued - LONGEST_QUEUE});
}

void enqueue_message(Stream *stream, Attempt attempt) {
    static std::once_flag is_started;
    std::call_once(is_started, [] { std::thread(push_messages_when_idle).detach(); });
    enqueue(stream, std::move(attempt));
    stream->last_message = stream->issued;
}

cudaError_t wait_until(Mark goal, Locked &locked) {
    while (!reach(goal)) {
        locked.unlock();
        usleep(RETRY_MICROSECONDS);
        locked.lock();
    }
    drawn_to_hurry = dice();
    merge(host_clock, goal.clock);
    if (fault.empty()) return cudaSuccess;
    // CUDA's faults are for good. This one is reported once, so that one test's failure spares the next.
    reported_fault = std::exchange(fault, {});
    return cudaErrorLaunchFailure;
}

cudaError_t poll(const Mark &goal) {
    if (!has_passed(goal) && !(++idle_polls > IDLE_POLLS * null_slowdown && reach(goal))) return cudaErrorNotReady;
    merge(host_clock, goal.clock);
    return cudaSuccess;
}

std::vector<Mark> ends_on(int device) {
    std::vector<Mark> ends(1);  // An empty mark, for a fault to be reported at.
    for (Stream *stream : used)
        if (stream->device == device) ends.push_back(end_of(stream));
    return ends;
}

const char *last_fault() { return reported_fault.c_str(); }

char *touch(Span span) {
    note_access(span, running->number, running->queue.front().clock);
    return bytes_at(span.start);
}

extern "C" void null_set_order(const char *name) {
    Locked locked(streams_lock);
    order = name;
    dice.seed(atol(name));
}

}  // namespace gpu
