/* A rule of CUDA's, and code that breaks it. Each runs in a process of its own, on two GPUs. */
#ifndef EMBC_GPU_RULES_H
#define EMBC_GPU_RULES_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <vector>

struct Rule {
    const char *name;
    /* What the process must print as it dies. With nullptr it must live, and all checks hold. */
    const char *last_words;
    void (*run)();
};

#define RULE(run)                                                                                  \
    Rule {                                                                                         \
#run, nullptr, run                                                                         \
    }
#define FATAL(run, last_words)                                                                     \
    Rule {                                                                                         \
#run, last_words, run                                                                      \
    }
constexpr const char *SEGFAULT = "segmentation fault";

std::vector<Rule> driver_rules();
std::vector<Rule> kernel_rules();
std::vector<Rule> runtime_rules();

#define CHECK(condition) check((condition), #condition)
#define WORKS(call) CHECK((call) == 0)
void check(bool holds, const char *text);

char *device_memory(size_t bytes);
char *pinned_memory(size_t bytes);
cudaStream_t new_stream();
cudaEvent_t new_event();

#endif
