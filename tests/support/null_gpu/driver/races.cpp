// Counts the pairs of accesses that no wait orders, whatever values they happen to give. The host's own are not seen.
#include <cstdio>
#include <map>

#include "streams.h"

long null_races;

namespace gpu {
namespace {

constexpr long MOST_PRINTED = 5;

struct Access {
    int stream;
    long count;
    bool is_write;
};

// A range of bytes with one history: its last write, and each stream's last read since.
struct Range {
    const char *end;
    std::vector<Access> accesses;
};

auto &ranges = immortal<std::map<const char *, Range>>();

// Makes sure that no range straddles `address`. Returns the first range from there on.
auto split_at(const char *address) {
    auto next = ranges.lower_bound(address);
    if (next == ranges.begin()) return next;
    Range &before = std::prev(next)->second;
    if (before.end <= address) return next;
    next = ranges.emplace_hint(next, address, before);
    before.end = address;
    return next;
}

void check(const Access &earlier, const Access &later, const Clock &clock, const char *address) {
    bool is_ordered = earlier.stream < (int)clock.size() && clock[earlier.stream] >= earlier.count;
    if (is_ordered || !(earlier.is_write || later.is_write) || null_races++ >= MOST_PRINTED) return;
    auto verb = [](const Access &access) { return access.is_write ? "write" : "read"; };
    fprintf(stderr, "A race at %p: a %s by item %ld of stream %d, and a %s by item %ld of stream %d.\n", address,
            verb(earlier), earlier.count, earlier.stream, verb(later), later.count, later.stream);
}

}  // namespace

void note_access(Span span, int stream, const Clock &clock) {
    const char *start = (const char *)span.start, *end = start + span.size;
    Access now{stream, clock[stream], span.is_written};
    split_at(end);
    auto range = split_at(start);
    for (const char *address = start; address < end; address = (range++)->second.end) {
        if (range == ranges.end() || range->first > address)
            range = ranges.emplace(address, Range{range == ranges.end() ? end : std::min(end, range->first)}).first;
        auto &accesses = range->second.accesses;
        for (const Access &earlier : accesses) check(earlier, now, clock, address);
        std::erase_if(accesses, [&](const Access &each) { return each.stream == stream && !each.is_write; });
        accesses.push_back(now);
    }
    if (span.is_written) {
        forget_accesses(start, span.size);
        ranges[start] = {end, {now}};
    }
}

void forget_accesses(const void *start, size_t size) {
    auto last = split_at((const char *)start + size);
    ranges.erase(split_at((const char *)start), last);
}

}  // namespace gpu
