// What the parts of the null GPU share. See __init__.py for what it is.
#pragma once
#include <stddef.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_READY = 600, MOST_GPUS = 8 };

// A stream or an event is the wall-clock time at which its work will be done.
typedef struct Timeline {
    double done_at;
    int device;
    struct Timeline *next;
} Timeline;

// Tests read and set these by name, through ctypes.
extern long null_launches, null_stream_syncs, null_event_syncs, null_pinned_bytes, null_pageable_uploads;
extern long null_slowdown, null_is_aborted, null_has_context[MOST_GPUS];

double setting(const char *variable, double fallback);
int current_device(void);
Timeline *timeline_of(void *stream);
void enqueue(void *stream, double seconds);
int launch(void *stream, double seconds);
void wait_for_device(void);
void wait_until(double time);
