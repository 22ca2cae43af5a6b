/* Streams and events, as unkind as the rules allow. Nothing runs until a host thread waits for it.
 * The GPU's thread then takes the newest work first, and before it only what it was told to wait
 * for. So a missing wait, on the host or between streams, gives a wrong result. */
#include "tests/emulator/machine.h"

#include <condition_variable>
#include <csignal>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <thread>

namespace emulator {
namespace {

struct Stream;

/* The moment at which a stream has done its first `count` entries. */
struct Moment {
    std::shared_ptr<Stream> stream;
    uint64_t count = 0;
    uint64_t newest = 0; /* the serial of the newest work that it comes after */
};

struct StreamEntry {
    uint64_t serial;
    Work work;          /* or */
    Moment after;       /* a wait */
    bool leads = false; /* it waits for newer work than any that its stream has before it */
};

struct Stream {
    int device;
    std::deque<StreamEntry> entries; /* not done yet */
    uint64_t done = 0;
    uint64_t wanted = 0;
    uint64_t newest = 0;
};

struct Event {
    int device;
    Moment moment;
};

/* Never destroyed, because the GPU's thread outlives main(). No handle is given out twice. */
auto &streams = *new std::map<uintptr_t, std::shared_ptr<Stream>>;
auto &events = *new std::map<uintptr_t, Event>;
auto &wanted = *new std::vector<std::shared_ptr<Stream>>;
auto &changed = *new std::condition_variable;
constexpr uintptr_t FIRST_HANDLE = 1024; /* those below are the GPUs' default streams */
uintptr_t next_handle = FIRST_HANDLE;
uint64_t last_serial;
uint64_t kernels_run;
bool gpu_started;
bool gpu_busy;
bool gpu_held;

int current_device() {
    return context_stack().empty() ? 0 : context_stack().back();
}

std::shared_ptr<Stream> stream_of(cudaStream_t handle) {
    if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
        std::shared_ptr<Stream> &stream = streams[current_device()];
        if (!stream)
            stream = std::make_shared<Stream>(Stream{current_device(), {}});
        return stream;
    }
    auto found = streams.find((uintptr_t)handle);
    if (found == streams.end())
        violation("a stream is used that was destroyed or never made");
    return found->second;
}

Event &event_of(cudaEvent_t handle) {
    auto found = events.find((uintptr_t)handle);
    if (found == events.end())
        violation("an event is used that was destroyed or never made");
    return found->second;
}

Moment end_of(const std::shared_ptr<Stream> &stream) {
    return {stream, stream->done + stream->entries.size(), stream->newest};
}

void want(const Moment &moment) {
    Stream *stream = moment.stream.get();
    if (!stream || moment.count <= std::max(stream->wanted, stream->done))
        return;
    uint64_t from = std::max(stream->wanted, stream->done);
    stream->wanted = moment.count;
    wanted.push_back(moment.stream);
    for (uint64_t i = from; i < moment.count; i++)
        want(stream->entries[i - stream->done].after);
}

void execute(Lock &lock, const Work &work) {
    if (work.kernel && ++kernels_run == setting("EMBCACHE_EMULATE_GPU_FAULT", 0))
        sticky_error = cudaErrorIllegalAddress;
    if (sticky_error)
        return;
    for (const Work::Range &range : work.touches)
        if (!device_reaches(range.address, range.bytes))
            violation("work uses memory that the GPU cannot reach: pageable, freed or unmapped");
    open_device_memory(true);
    lock.unlock();
    work.run();
    lock.lock();
}

void run_until(Lock &lock, const Moment &moment) {
    Stream &stream = *moment.stream;
    for (uint64_t count = moment.count; count > stream.done; count--)
        if (const StreamEntry &entry = stream.entries[count - 1 - stream.done]; entry.leads)
            run_until(lock, Moment(entry.after));
    for (; stream.done < moment.count; stream.done++) {
        const StreamEntry &entry = stream.entries.front();
        if (entry.work.run)
            execute(lock, entry.work);
        else if (entry.after.stream)
            run_until(lock, entry.after);
        stream.entries.pop_front();
    }
}

/* Up to the newest work that is wanted; when only waits are left, up to the last of some. */
Moment next_goal() {
    Moment goal;
    uint64_t newest = 0;
    for (const std::shared_ptr<Stream> &stream : wanted)
        for (uint64_t count = stream->wanted; count > stream->done; count--) {
            const StreamEntry &entry = stream->entries[count - 1 - stream->done];
            uint64_t rank = entry.work.run ? entry.serial + 1 : 1;
            if (rank > newest) {
                newest = rank;
                goal = {stream, count};
            }
        }
    return goal;
}

void gpu_thread() {
    Lock lock = lock_machine();
    for (;;) {
        changed.wait(lock, [] { return !wanted.empty() && !gpu_held; });
        gpu_busy = true;
        for (Moment goal = next_goal(); goal.stream; goal = next_goal())
            run_until(lock, goal);
        wanted.clear();
        open_device_memory(false);
        gpu_busy = false;
        changed.notify_all();
    }
}

void start_gpu() {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread(gpu_thread).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    gpu_started = true;
}

cudaError_t synchronize(Lock &lock, const Moment &moment) {
    if (!moment.stream || moment.stream->done >= moment.count)
        return sticky_error;
    if (!gpu_started)
        start_gpu();
    want(moment);
    changed.notify_all();
    changed.wait(lock, [&] { return !gpu_busy && moment.stream->done >= moment.count; });
    return sticky_error;
}

} // namespace

cudaStream_t create_stream() {
    streams[next_handle] = std::make_shared<Stream>(Stream{current_device(), {}});
    counters.streams_and_events++;
    return (cudaStream_t)next_handle++;
}

void destroy_stream(cudaStream_t stream) {
    if (!streams.erase((uintptr_t)stream))
        violation("a stream is destroyed twice");
    counters.streams_and_events--;
}

cudaEvent_t create_event() {
    events[next_handle] = {current_device(), {}};
    counters.streams_and_events++;
    return (cudaEvent_t)next_handle++;
}

void destroy_event(cudaEvent_t event) {
    if (!events.erase((uintptr_t)event))
        violation("an event is destroyed twice");
    counters.streams_and_events--;
}

cudaError_t enqueue(cudaStream_t handle, Work work) {
    std::shared_ptr<Stream> stream = stream_of(handle);
    if (work.kernel && stream->device != current_device())
        return cudaErrorInvalidResourceHandle;
    stream->entries.push_back({++last_serial, std::move(work), {}});
    stream->newest = last_serial;
    return cudaSuccess;
}

/* A pageable source is read before the call returns, and a pageable target is written by then. */
cudaError_t enqueue_copy(Lock &lock, cudaStream_t stream, void *to, const void *from,
                         size_t bytes) {
    if (!bytes)
        return cudaSuccess;
    Work work;
    for (const void *side : {(const void *)to, from}) {
        if (memory_at(side) == Memory::pageable)
            counters.pageable_copies++;
        else if (device_reaches(side, bytes))
            work.touches.push_back({side, bytes});
        else
            return cudaErrorInvalidValue;
    }
    if ((char *)to < (const char *)from + bytes && (const char *)from < (char *)to + bytes)
        violation("the two sides of a copy overlap");
    if (memory_at(from) == Memory::pageable)
        work.run = [to,
                    staged = std::vector<char>((const char *)from, (const char *)from + bytes)] {
            memcpy(to, staged.data(), staged.size());
        };
    else
        work.run = [=] { memcpy(to, from, bytes); };
    enqueue(stream, std::move(work));
    return memory_at(to) == Memory::pageable ? synchronize_stream(lock, stream) : cudaSuccess;
}

cudaError_t record_event(cudaEvent_t event, cudaStream_t handle) {
    std::shared_ptr<Stream> stream = stream_of(handle);
    if (event_of(event).device != stream->device)
        return cudaErrorInvalidResourceHandle;
    event_of(event).moment = end_of(stream);
    return cudaSuccess;
}

void wait_for_event(cudaStream_t handle, cudaEvent_t event) {
    std::shared_ptr<Stream> stream = stream_of(handle);
    const Moment &after = event_of(event).moment;
    stream->entries.push_back({++last_serial, {}, after, after.newest > stream->newest});
    stream->newest = std::max(stream->newest, after.newest);
}

cudaError_t synchronize_stream(Lock &lock, cudaStream_t stream) {
    return synchronize(lock, end_of(stream_of(stream)));
}

cudaError_t synchronize_event(Lock &lock, cudaEvent_t event) {
    return synchronize(lock, Moment(event_of(event).moment));
}

cudaError_t synchronize_device(Lock &lock) {
    counters.device_syncs++;
    std::vector<Moment> ends;
    for (const auto &[handle, stream] : streams)
        if (stream->device == current_device())
            ends.push_back(end_of(stream));
    for (const Moment &end : ends)
        want(end);
    for (const Moment &end : ends)
        synchronize(lock, end);
    return sticky_error;
}

void wait_while_held(Lock &lock) {
    changed.wait(lock, [] { return !gpu_held; });
}

} // namespace emulator

void emulator_hold(bool held) {
    emulator::Lock lock = emulator::lock_machine();
    emulator::gpu_held = held;
    emulator::changed.notify_all();
}
