/* A private daemon on the first GPU. */
#include "tests/bench/gpu/gpu.h"

#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void write_config(const char *path, const char *folder, struct daemon_settings settings) {
    FILE *file = allocated(fopen(path, "w"));
    fprintf(file,
            "server.socket = '%s/socket'\nserver.request_memory = '16GiB'\n"
            "cache.device = 'cuda'\ncache.size = %" PRIu64 "\ncache.host_size = %" PRIu64 "\n"
            "storage.path = '%s/store'\nstorage.commit_interval = 0\nlog.level = 'warning'\n",
            folder, settings.cache_bytes, settings.host_bytes, folder);
    if (settings.threads)
        fprintf(file, "server.threads = %u\n", settings.threads);
    fclose(file);
}

struct daemon daemon_start(const char *program, struct daemon_settings settings) {
    struct daemon daemon = {0};
    snprintf(daemon.folder, sizeof daemon.folder, "%s/embcache-bench-XXXXXX",
             getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    char config[PATH_MAX], socket[PATH_MAX];
    allocated(mkdtemp(daemon.folder));
    snprintf(config, sizeof config, "%s/embcached.toml", daemon.folder);
    snprintf(socket, sizeof socket, "%s/socket", daemon.folder);
    write_config(config, daemon.folder, settings);
    daemon.pid = fork();
    if (daemon.pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl(program, program, "--config", config, NULL);
        perror(program);
        _exit(EXIT_FAILURE);
    }
    while (embc_connect(socket, NULL, NULL, &daemon.client, NULL) != EMBC_OK) {
        if (daemon.pid < 0 || waitpid(daemon.pid, NULL, WNOHANG) != 0) {
            daemon.pid = 0;
            daemon_end(&daemon);
            fputs("the daemon did not start\n", stderr);
            exit(EXIT_FAILURE);
        }
        usleep(10000);
    }
    return daemon;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void daemon_end(struct daemon *daemon) {
    if (daemon->pid) {
        embc_close(daemon->client);
        kill(daemon->pid, SIGKILL);
        waitpid(daemon->pid, NULL, 0);
    }
    nftw(daemon->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

double daemon_stat(const struct daemon *daemon, const char *name) {
    embc_stat *stats;
    size_t count, i = 0;
    MUST(embc_stats(daemon->client, &stats, &count, &error));
    while (i < count && strcmp(stats[i].name, name) != 0)
        i++;
    if (i == count)
        abort();
    double value = stats[i].kind == EMBC_REAL ? stats[i].real : (double)stats[i].count;
    free(stats);
    return value;
}
