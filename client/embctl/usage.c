/* usage. */
#include "client/embctl/commands.h"

#include <stdlib.h>
#include <string.h>

static json_t *describe(const char *name, const embc_usage_info *usage) {
    uint64_t all = usage->hits + usage->misses;
    return json_pack("{ss sI sI sI sI so}", "name", name, "cache_bytes",
                     integer(usage->cache_bytes), "host_bytes", integer(usage->host_bytes), "hits",
                     integer(usage->hits), "misses", integer(usage->misses), "hit_rate",
                     all ? json_real((double)usage->hits / (double)all) : json_null());
}

/* A model that is not open has no usage but its disk. */
static embc_status describe_models(struct run *run, const embc_usage_info *usage, size_t open_count,
                                   json_t *list, embc_error *error) {
    embc_model_info *models;
    size_t count;
    TRY(embc_models(run->client, &models, &count, error));
    for (const embc_model_info *model = models; model < models + count; model++) {
        embc_usage_info sum = {0};
        for (const embc_usage_info *part = usage; part < usage + open_count; part++) {
            if (!is_of_model(part->name, model->name))
                continue;
            sum.cache_bytes += part->cache_bytes;
            sum.host_bytes += part->host_bytes;
            sum.hits += part->hits;
            sum.misses += part->misses;
        }
        json_t *row = describe(model->name, &sum);
        json_object_set_new(row, "owner", user_name(model->owner_uid));
        json_object_set_new(row, "disk_bytes", json_integer(integer(model->disk_bytes)));
        json_array_append_new(list, row);
    }
    free(models);
    return EMBC_OK;
}

embc_status command_usage(struct run *run, embc_error *error) {
    static const struct field of_tables[] = {{"name", "TABLE", AS_TEXT},
                                             {"cache_bytes", "CACHE", AS_BYTES},
                                             {"host_bytes", "RAM TIER", AS_BYTES},
                                             {"hit_rate", "HIT RATE", AS_PERCENT},
                                             {0}};
    static const struct field of_models[] = {{"name", "MODEL", AS_TEXT},
                                             {"owner", "OWNER", AS_TEXT},
                                             {"cache_bytes", "CACHE", AS_BYTES},
                                             {"host_bytes", "RAM TIER", AS_BYTES},
                                             {"hit_rate", "HIT RATE", AS_PERCENT},
                                             {"disk_bytes", "DISK", AS_BYTES},
                                             {0}};
    bool by_table = run->arguments.given[OPTION_MODEL];
    embc_usage_info *usage;
    size_t count;
    TRY(run_connect(run, by_table ? REACH_MODEL : REACH_DAEMON, error));
    TRY(embc_usage(run->client, &usage, &count, error));
    json_t *list = json_array();
    embc_status status = by_table ? EMBC_OK : describe_models(run, usage, count, list, error);
    for (size_t i = 0; by_table && i < count; i++)
        json_array_append_new(list, describe(usage[i].name, &usage[i]));
    free(usage);
    if (status)
        json_decref(list);
    else
        run_list(run, list, by_table ? of_tables : of_models);
    return status;
}
