/* Shows that the emulator enforces each rule, by breaking it. rules_*.cc has them. */
#include "tests/gpu/rules.h"

#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

extern "C" {
#include <cmocka.h>
}

void check(bool holds, const char *text) {
    if (holds)
        return;
    fprintf(stderr, "this does not hold: %s\n", text);
    _exit(EXIT_FAILURE);
}

char *device_memory(size_t bytes) {
    void *address = nullptr;
    WORKS(cudaMalloc(&address, bytes));
    return (char *)address;
}

char *pinned_memory(size_t bytes) {
    void *address = nullptr;
    WORKS(cudaHostAlloc(&address, bytes, cudaHostAllocDefault));
    return (char *)memset(address, 0, bytes);
}

cudaStream_t new_stream() {
    cudaStream_t stream = nullptr;
    WORKS(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

cudaEvent_t new_event() {
    cudaEvent_t event = nullptr;
    WORKS(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return event;
}

[[noreturn]] static void run_in_child(const Rule &rule, int output) {
    rlimit no_core = {};
    setrlimit(RLIMIT_CORE, &no_core);
    dup2(output, STDERR_FILENO);
    signal(SIGSEGV, SIG_DFL); /* cmocka would catch it */
    setenv("EMBCACHE_EMULATE_GPU", "2", 1);
    unsetenv("CUDA_VISIBLE_DEVICES");
    rule.run();
    _exit(EXIT_SUCCESS);
}

static void test_rule(void **state) {
    const Rule &rule = *(const Rule *)*state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    fflush(nullptr);
    pid_t child = fork();
    if (child == 0)
        run_in_child(rule, ends[1]);
    close(ends[1]);
    std::string words;
    char text[256];
    for (ssize_t count; (count = read(ends[0], text, sizeof text)) > 0;)
        words.append(text, count);
    close(ends[0]);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV)
        words += SEGFAULT;
    if (rule.last_words ? !status || words.find(rule.last_words) == std::string::npos : status)
        fail_msg("it ended with status %d, and said: %s", status, words.c_str());
}

int main() {
    std::vector<Rule> rules;
    for (const std::vector<Rule> &more : {runtime_rules(), driver_rules(), kernel_rules()})
        rules.insert(rules.end(), more.begin(), more.end());
    std::vector<CMUnitTest> tests;
    tests.reserve(rules.size());
    for (Rule &rule : rules)
        tests.push_back({rule.name, test_rule, nullptr, nullptr, &rule});
    return _cmocka_run_group_tests("emulator", tests.data(), tests.size(), nullptr, nullptr) != 0;
}
