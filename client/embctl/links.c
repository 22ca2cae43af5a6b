#include "client/embctl/links.h"

#include "client/files/lists.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#define TIME_FORMAT "%Y%m%dT%H%M%S"

int64_t unix_ms_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

struct link_path link_path(const char *folder, const struct link_name *link) {
    char shard[40] = "", when[40] = "";
    if (link->shards > 1)
        snprintf(shard, sizeof shard, "-shard%uof%u", link->shard, link->shards);
    time_t seconds = link->unix_ms / 1000;
    struct tm parts = {0};
    gmtime_r(&seconds, &parts);
    strftime(when, sizeof when, TIME_FORMAT, &parts);
    struct link_path path;
    snprintf(path.text, sizeof path.text,
             "%s/%06" PRIu64 "-%06" PRIu64 "-step%" PRIu64 "%s-%s.%03dZ", folder, link->chain,
             link->index, link->step, shard, when, (int)(link->unix_ms % 1000));
    return path;
}

/* Reads `before` and a number. After a mismatch, `*text` is NULL. */
static uint64_t take_number(const char **text, const char *before) {
    if (!*text || strncmp(*text, before, strlen(before)) != 0) {
        *text = NULL;
        return 0;
    }
    return strtoull(*text + strlen(before), (char **)text, 10);
}

bool link_parse_name(const char *name, struct link_name *link) {
    const char *text = name;
    *link = (struct link_name){.shards = 1};
    link->chain = take_number(&text, "");
    link->index = take_number(&text, "-");
    link->step = take_number(&text, "-step");
    if (text && strncmp(text, "-shard", strlen("-shard")) == 0) {
        link->shard = (uint32_t)take_number(&text, "-shard");
        link->shards = (uint32_t)take_number(&text, "of");
    }
    struct tm parts = {0};
    text = text ? strptime(text, "-" TIME_FORMAT, &parts) : NULL;
    link->unix_ms = timegm(&parts) * 1000 + (int64_t)(take_number(&text, ".") % 1000);
    return text && link->shard < link->shards && link->shards <= MOST_SHARDS &&
           link->chain < INT64_MAX && strcmp(link_path("", link).text + 1, name) == 0;
}

static int compare_links(const void *left, const void *right) {
    const struct link_name *a = left, *b = right;
    const uint64_t fields[][2] = {{a->chain, b->chain},
                                  {a->shards, b->shards},
                                  {a->shard, b->shard},
                                  {a->index, b->index},
                                  {(uint64_t)a->unix_ms, (uint64_t)b->unix_ms}};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (fields[i][0] != fields[i][1])
            return fields[i][0] < fields[i][1] ? -1 : 1;
    return 0;
}

static embc_status read_names(DIR *listing, struct link_list *links, embc_error *error) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry)
            return errno ? file_failure("list", error) : EMBC_OK;
        struct link_name link;
        if (!link_parse_name(entry->d_name, &link))
            continue;
        if (!list_grow(&links->items, links->count, sizeof link))
            return FAIL_NO_MEMORY(error, "the list of links");
        links->items[links->count++] = link;
    }
}

embc_status links_list(const char *folder, struct link_list *links, embc_error *error) {
    *links = (struct link_list){0};
    DIR *listing = opendir(folder);
    if (!listing)
        return errno == ENOENT ? EMBC_OK : file_blame(folder, file_failure("open", error), error);
    embc_status status = file_blame(folder, read_names(listing, links, error), error);
    closedir(listing);
    if (links->count)
        qsort(links->items, links->count, sizeof *links->items, compare_links);
    return status;
}
