/* embcached: the command line, and the state of the process. */
#include "build_info.h"
#include "daemon/notify.h"
#include "daemon/server/server.h"
#include "daemon/service.h"
#include "protocol/base/version.h"

#include <fcntl.h>
#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { EXIT_USAGE = 2 };

static const char usage[] =
    "Usage: embcached [--config FILE] [--set KEY=VALUE]... [--check-config]\n"
    "Keeps hot embedding rows on a GPU or in RAM, and the rest in RocksDB.\n"
    "\n"
    "  -c, --config FILE    read settings from FILE (TOML); every key has a default\n"
    "  -s, --set KEY=VALUE  override one key, as in --set cache.size=8GiB\n"
    "      --check-config   print the settings and the memory that they take, and exit\n"
    "  -h, --help           print this text\n"
    "  -V, --version        print the release, the commit, and RocksDB's and CUDA's\n"
    "\n"
    "It runs in the foreground. SIGHUP reloads FILE. SIGTERM and SIGINT commit and exit.\n"
    "See embcached(8) and embcached.toml(5).\n";

static const char version[] = "embcached " EMBC_RELEASE "\ncommit " BUILD_COMMIT
                              "\nRocksDB " BUILD_ROCKSDB "\nCUDA " BUILD_CUDA "\n";

static void print_memory(const char *what, uint64_t bytes) {
    printf("#   %-36s %10s  (%" PRIu64 " bytes)\n", what, size_text(bytes).text, bytes);
}

static embc_status check_config(const struct config *config, embc_error *error) {
    struct engine_options options = config_engine_options(config);
    struct engine_footprint footprint;
    TRY(engine_footprint(&options, &footprint, error));
    config_print(config, stdout);
    printf("\n# Back end: %s\n# Memory, at most:\n", footprint.device);
    if (!footprint.on_gpu)
        print_memory("cache", footprint.cache_bytes);
    print_memory("host tier", footprint.host_bytes);
    print_memory("slots and indexes", footprint.bookkeeping_bytes);
    print_memory("staging", footprint.staging_bytes);
    print_memory("storage", footprint.storage_bytes);
    print_memory("buffers, plans and tickets", footprint.request_bytes);
    print_memory("frames", server_memory_bound());
    print_memory("total RAM", footprint.ram_bytes + server_memory_bound());
    printf("# In practice, expect about %s of RAM, of the %s that the daemon may have. That is\n"
           "# with full tiers, rows of 256 bytes and one trainer. Add 24 bytes for each row on "
           "disk.\n",
           size_text(footprint.usual_ram_bytes).text, size_text(footprint.allowed_ram_bytes).text);
    if (footprint.on_gpu) {
        puts("# On the GPU, at most, beside CUDA's context and its rounding:");
        print_memory("cache", footprint.cache_bytes);
        print_memory("transfers", footprint.gpu_transfer_bytes);
        print_memory("device buffers and plans", footprint.request_bytes);
        print_memory("total GPU", footprint.gpu_bytes);
    }
    if (fflush(stdout) != 0)
        return FAIL(error, EMBC_IO, "cannot print the settings: %m");
    return EMBC_OK;
}

static void prepare_process(void) {
    /* With stderr closed, the log would go into whichever file was opened first. */
    for (int descriptor = 0; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0)
            open("/dev/null", O_RDWR);
    umask(0077);
    /* By default glibc raises this as it goes, and each thread then keeps up to 64 MiB that it has
     * freed, such as a large catalog. */
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    mallopt(M_TRIM_THRESHOLD, 4 << 20);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* The engine's slow storage calls each hold a thread of this pool. */
    setenv("UV_THREADPOOL_SIZE", "32", 1);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static int run(const struct config_source *source, bool check_only) {
    prepare_process();
    log_configure(LEVEL_INFO, logs_to_journal());
    struct config config;
    embc_error error;
    if (config_load(source, &config, &error) || (check_only && check_config(&config, &error))) {
        log_line(LEVEL_ERROR, "%s", error.message);
        notify_status(error.message);
        return EXIT_FAILURE;
    }
    log_configure(config.log_level, logs_to_journal());
    return check_only || service_run(source, &config) ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int refuse_usage(void) {
    fputs("Try 'embcached --help'.\n", stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"config", required_argument, NULL, 'c'}, {"set", required_argument, NULL, 's'},
        {"check-config", no_argument, NULL, 'C'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},      {0},
    };
    const char *overrides[argc + 1];
    struct config_source source = {.overrides = overrides};
    bool check_only = false;
    for (int option; (option = getopt_long(argc, argv, "c:s:hV", options, NULL)) != -1;) {
        if (option == 'h' || option == 'V') {
            fputs(option == 'h' ? usage : version, stdout);
            return EXIT_SUCCESS;
        }
        if (option == 'c')
            source.path = optarg;
        else if (option == 's')
            overrides[source.override_count++] = optarg;
        else if (option == 'C')
            check_only = true;
        else
            return refuse_usage();
    }
    if (optind < argc) {
        fprintf(stderr, "embcached: unexpected argument '%s'; a file follows --config\n",
                argv[optind]);
        return refuse_usage();
    }
    return run(&source, check_only);
}
