#include "daemon/config/config.h"

#include "daemon/config/values.h"
#include "protocol/address.h"
#include "protocol/base/util.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

enum { MAX_FILE_BYTES = 64 << 10, MAX_KEY_BYTES = 64 };

enum when { AT_RESTART, AT_RELOAD };

struct key {
    const char *name;
    const struct value_type *type;
    size_t offset;
    size_t size;
    enum when takes_effect;
};

#define FIELD(member) offsetof(struct config, member), sizeof(((struct config *)NULL)->member)

static const struct key keys[] = {
    {"server.socket", &path_value, FIELD(socket), AT_RESTART},
    {"server.socket_mode", &mode_value, FIELD(socket_mode), AT_RESTART},
    {"server.socket_group", &group_value, FIELD(socket_group), AT_RESTART},
    {"server.threads", &threads_value, FIELD(threads), AT_RESTART},
    {"server.request_memory", &budget_value, FIELD(request_bytes), AT_RELOAD},
    {"cache.device", &device_value, FIELD(device), AT_RESTART},
    {"cache.size", &cache_size_value, FIELD(cache), AT_RELOAD},
    {"cache.host_size", &tier_size_value, FIELD(host_bytes), AT_RELOAD},
    {"storage.path", &path_value, FIELD(storage_path), AT_RESTART},
    {"storage.commit_interval", &interval_value, FIELD(commit_interval_ms), AT_RELOAD},
    {"storage.model_limit", &tier_size_value, FIELD(model_limit_bytes), AT_RELOAD},
    {"storage.write_buffer_size", &write_buffer_value, FIELD(write_buffer_bytes), AT_RESTART},
    {"storage.index_size", &budget_value, FIELD(index_bytes), AT_RESTART},
    {"log.level", &level_value, FIELD(log_level), AT_RELOAD},
    {"log.slow_request", &interval_value, FIELD(slow_request_ms), AT_RELOAD},
    {"metrics.listen", &address_value, FIELD(metrics), AT_RESTART},
};

void config_defaults(struct config *config) {
    memset(config, 0, sizeof *config);
    default_socket_path(config->socket);
    default_storage_path(config->storage_path);
    config->socket_mode = 0660;
    config->socket_group = NO_GROUP;
    config->request_bytes = 4 * GIB;
    config->device.choice = DEVICE_AUTO;
    config->cache.bytes = GIB;
    config->commit_interval_ms = 10 * 60 * 1000;
    config->index_bytes = GIB;
    config->log_level = LEVEL_INFO;
    config->slow_request_ms = 10 * 1000;
}

struct engine_options config_engine_options(const struct config *config) {
    return (struct engine_options){
        .threads = config->threads,
        .device = config->device.choice,
        .gpu_ordinal = config->device.ordinal,
        .storage_path = config->storage_path,
        .write_buffer_bytes = config->write_buffer_bytes,
        .index_bytes = config->index_bytes,
        .cache_bytes = config->cache.bytes,
        .cache_percent = config->cache.percent,
        .host_bytes = config->host_bytes,
        .request_bytes = config->request_bytes,
        .commit_interval_ms = config->commit_interval_ms,
        .slow_request_ms = config->slow_request_ms,
        .model_limit_bytes = config->model_limit_bytes,
    };
}

/* ---- Unknown keys ---- */

/* The edits that turn `typed` into `known`, case aside. */
static size_t distance(const char *typed, const char *known) {
    size_t length = strlen(known);
    size_t row[MAX_KEY_BYTES] = {0};
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (tolower((unsigned char)*typed) != known[j - 1]);
            diagonal = row[j];
            row[j] = min_u64(replaced, min_u64(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

static const char *last_part(const char *key) {
    const char *dot = strrchr(key, '.');
    return dot ? dot + 1 : key;
}

/* Finds slips of the finger, a key in the wrong section, and a key that is cut short. */
static const char *nearest_key(const char *typed) {
    const char *best = NULL;
    size_t best_cost = 5;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const char *known = keys[i].name;
        size_t cost =
            min_u64(distance(typed, known), 1 + 2 * distance(last_part(typed), last_part(known)));
        if (strlen(last_part(typed)) >= 4 && strstr(known, last_part(typed)))
            cost = min_u64(cost, 4);
        if (cost < best_cost) {
            best = known;
            best_cost = cost;
        }
    }
    return best;
}

static embc_status refuse_unknown(const struct toml_entry *entry, embc_error *error) {
    if (entry->kind == TOML_SECTION)
        return FAIL(error, EMBC_INVALID,
                    "unknown section \"%.100s\"; use server, cache, storage, log or metrics",
                    entry->key);
    const char *nearest = nearest_key(entry->key);
    if (nearest)
        return FAIL(error, EMBC_INVALID, "unknown key \"%.100s\"; did you mean \"%s\"?", entry->key,
                    nearest);
    return FAIL(error, EMBC_INVALID, "unknown key \"%.100s\"; embcached.toml(5) lists them all",
                entry->key);
}

/* ---- Reading ---- */

static embc_status set_value(const struct key *key, const struct toml_entry *entry,
                             struct config *config, embc_error *error) {
    if (entry->kind == TOML_SECTION || entry->kind == TOML_OTHER)
        return FAIL(error, EMBC_INVALID, "%s is %s, but must be a value such as %s", key->name,
                    entry->text, key->type->example);
    void *field = (char *)config + key->offset;
    memset(field, 0, key->size);
    embc_error cause;
    if (!key->type->read(entry, field, &cause))
        return EMBC_OK;
    const char *quote = entry->kind == TOML_STRING ? "\"" : "";
    return FAIL(error, EMBC_INVALID, "%s = %s%.100s%s: %s", key->name, quote, entry->text, quote,
                cause.message);
}

static embc_status apply(const struct toml_entry *entry, struct config *config, embc_error *error) {
    size_t length = strlen(entry->key);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (strncmp(keys[i].name, entry->key, length) != 0)
            continue;
        if (keys[i].name[length] == '\0')
            return set_value(&keys[i], entry, config, error);
        if (keys[i].name[length] == '.' && entry->kind == TOML_SECTION)
            return EMBC_OK;
        if (keys[i].name[length] == '.')
            return FAIL(error, EMBC_INVALID, "\"%s\" is a section: put its keys under [%s]",
                        entry->key, entry->key);
    }
    return refuse_unknown(entry, error);
}

struct reading {
    const char *name;
    struct config *config;
};

static embc_status apply_from_file(void *context, const struct toml_entry *entry,
                                   embc_error *error) {
    const struct reading *reading = context;
    embc_error cause;
    if (apply(entry, reading->config, &cause))
        return FAIL(error, EMBC_INVALID, "%s:%u: %s", reading->name, entry->line, cause.message);
    return EMBC_OK;
}

embc_status config_parse(const char *name, const char *text, size_t size, struct config *config,
                         embc_error *error) {
    bool wide_mark =
        size >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0);
    if (wide_mark || memchr(text, 0, size))
        return FAIL(error, EMBC_INVALID, "%s: the file is UTF-16 or binary; save it as UTF-8",
                    name);
    if (memchr(text, '\r', size) && !memchr(text, '\n', size))
        return FAIL(error, EMBC_INVALID, "%s: its lines end in CR alone; save it with LF or CRLF",
                    name);
    struct reading reading = {name, config};
    return toml_parse(name, text, size, apply_from_file, &reading, error);
}

embc_status config_override(const char *assignment, struct config *config, embc_error *error) {
    const char *equals = strchr(assignment, '=');
    if (!equals)
        return FAIL(error, EMBC_INVALID, "--set takes KEY=VALUE, not \"%s\"", assignment);
    char key[MAX_KEY_BYTES];
    snprintf(key, sizeof key, "%.*s", (int)(equals - assignment), assignment);
    struct toml_entry entry = {.key = key, .kind = TOML_STRING, .text = equals + 1};
    embc_error cause;
    if (apply(&entry, config, &cause))
        return FAIL(error, EMBC_INVALID, "--set: %s", cause.message);
    return EMBC_OK;
}

static embc_status read_file(const char *path, struct config *config, embc_error *error) {
    char text[MAX_FILE_BYTES + 1];
    FILE *file = fopen(path, "re");
    if (!file)
        return FAIL(error, EMBC_IO, "cannot read %s: %s", path, strerror(errno));
    size_t size = fread(text, 1, sizeof text, file);
    int cause = ferror(file) ? errno : 0;
    fclose(file);
    if (cause)
        return FAIL(error, EMBC_IO, "cannot read %s: %s", path, strerror(cause));
    if (size > MAX_FILE_BYTES)
        return FAIL(error, EMBC_INVALID, "%s: a config file has %s at most", path,
                    size_text(MAX_FILE_BYTES).text);
    return config_parse(path, text, size, config, error);
}

embc_status config_load(const struct config_source *source, struct config *config,
                        embc_error *error) {
    config_defaults(config);
    if (source->path)
        TRY(read_file(source->path, config, error));
    for (size_t i = 0; i < source->override_count; i++)
        TRY(config_override(source->overrides[i], config, error));
    if (!config->socket[0] || !config->storage_path[0])
        return FAIL(error, EMBC_INVALID, "%s has no default, as HOME is not set",
                    config->socket[0] ? "storage.path" : "server.socket");
    return EMBC_OK;
}

/* ---- Comparing and printing ---- */

void config_keep_fixed(const struct config *running, struct config *fresh, char *names,
                       size_t size) {
    names[0] = '\0';
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const void *old = (const char *)running + keys[i].offset;
        void *asked = (char *)fresh + keys[i].offset;
        if (keys[i].takes_effect == AT_RELOAD || memcmp(old, asked, keys[i].size) == 0)
            continue;
        memcpy(asked, old, keys[i].size);
        size_t length = strlen(names);
        snprintf(names + length, size - length, "%s%s", length ? ", " : "", keys[i].name);
    }
}

void config_print(const struct config *config, FILE *out) {
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        fprintf(out, "%s = ", keys[i].name);
        keys[i].type->print((const char *)config + keys[i].offset, out);
        fputc('\n', out);
    }
}
