#include "daemon/config/values.h"

#include "daemon/config/config.h"
#include "daemon/config/units.h"
#include "protocol/base/util.h"

#include <arpa/inet.h>
#include <grp.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_THREADS = 1024, MAX_GPU_ORDINAL = 255 };

/* Whatever its case, and whatever spaces surround it. */
static bool is_word(const char *text, const char *word) {
    text += strspn(text, " \t");
    size_t length = strlen(word);
    return strncasecmp(text, word, length) == 0 && !text[length + strspn(text + length, " \t")];
}

static bool means_off(const struct toml_entry *entry) {
    return is_word(entry->text, "off") || is_word(entry->text, "false");
}

static bool read_whole(const char *text, int base, uint32_t most, uint32_t *value) {
    char *end = NULL;
    long long number = strtoll(text, &end, base);
    *value = (uint32_t)number;
    return end != text && is_word(end, "") && number >= 0 && number <= most;
}

/* ---- Files ---- */

static embc_status read_path(const struct toml_entry *entry, void *field, embc_error *error) {
    const char *text = entry->text;
    if (entry->kind != TOML_STRING || !text[0])
        return FAIL(error, EMBC_INVALID, "a path was expected");
    const char *home = text[0] == '~' ? getenv("HOME") : "";
    if (text[0] == '~' && (text[1] != '/' || !home || !home[0]))
        return FAIL(error, EMBC_INVALID, "\"~\" works only as \"~/\", and with HOME set");
    if (snprintf(field, PATH_MAX, "%s%s", home, text + (text[0] == '~')) >= PATH_MAX)
        return FAIL(error, EMBC_INVALID, "a path has %d bytes at most", PATH_MAX - 1);
    return EMBC_OK;
}

static void print_path(const void *field, FILE *out) {
    fputc('"', out);
    for (const unsigned char *at = field; *at; at++)
        fprintf(out, *at < ' ' || *at == 0x7f || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
    fputc('"', out);
}

const struct value_type path_value = {"\"/srv/embcached\"", read_path, print_path};

static embc_status read_mode(const struct toml_entry *entry, void *field, embc_error *error) {
    uint32_t *mode = field;
    if (entry->kind == TOML_INTEGER && !entry->octal)
        return FAIL(error, EMBC_INVALID, "it could be decimal or octal: write it as \"0660\"");
    if (!read_whole(entry->text, entry->octal ? 10 : 8, 0777, mode) || (*mode & 0600) != 0600)
        return FAIL(error, EMBC_INVALID, "a mode is octal, from \"0600\" to \"0777\"");
    return EMBC_OK;
}

static void print_mode(const void *field, FILE *out) {
    fprintf(out, "\"%04o\"", *(const uint32_t *)field);
}

const struct value_type mode_value = {"\"0660\"", read_mode, print_mode};

static embc_status read_group(const struct toml_entry *entry, void *field, embc_error *error) {
    uint32_t *gid = field;
    if (read_whole(entry->text, 10, NO_GROUP - 1, gid))
        return EMBC_OK;
    const struct group *group = entry->text[0] ? getgrnam(entry->text) : NULL;
    if (entry->text[0] && !group)
        return FAIL(error, EMBC_INVALID, "there is no such group");
    *gid = group ? group->gr_gid : NO_GROUP;
    return EMBC_OK;
}

static void print_group(const void *field, FILE *out) {
    uint32_t gid = *(const uint32_t *)field;
    if (gid == NO_GROUP)
        fputs("\"\"", out);
    else
        fprintf(out, "%u", gid);
}

const struct value_type group_value = {"\"trainers\"", read_group, print_group};

/* ---- Amounts ---- */

static embc_status read_threads(const struct toml_entry *entry, void *field, embc_error *error) {
    if (is_word(entry->text, "auto") || read_whole(entry->text, 10, MAX_THREADS, field))
        return EMBC_OK;
    return FAIL(error, EMBC_INVALID, "it must be a whole number from 0 to %d", MAX_THREADS);
}

static void print_threads(const void *field, FILE *out) {
    fprintf(out, "%u", *(const uint32_t *)field);
}

const struct value_type threads_value = {"8", read_threads, print_threads};

static embc_status read_size(const char *text, uint64_t least, uint64_t *bytes, embc_error *error) {
    TRY(parse_size(text, bytes, error));
    if (*bytes >= least)
        return EMBC_OK;
    return FAIL(error, EMBC_INVALID, "that is %" PRIu64 " bytes, and it must be %s at least",
                *bytes, size_text(least).text);
}

static void print_size(const void *field, FILE *out) {
    static const char *const units[] = {"", "KiB", "MiB", "GiB", "TiB"};
    uint64_t amount = *(const uint64_t *)field;
    size_t unit = 0;
    for (; amount && amount % KIB == 0 && unit + 1 < COUNT_OF(units); unit++)
        amount /= KIB;
    fprintf(out, unit ? "\"%" PRIu64 "%s\"" : "%" PRIu64 "%s", amount, units[unit]);
}

static embc_status read_budget(const struct toml_entry *entry, void *field, embc_error *error) {
    return read_size(entry->text, 64 * KIB, field, error);
}

const struct value_type budget_value = {"\"4GiB\"", read_budget, print_size};

static embc_status read_cache_size(const struct toml_entry *entry, void *field, embc_error *error) {
    struct cache_size *size = field;
    return strchr(entry->text, '%') ? parse_percent(entry->text, &size->percent, error)
                                    : read_size(entry->text, MIB, &size->bytes, error);
}

static void print_cache_size(const void *field, FILE *out) {
    const struct cache_size *size = field;
    if (size->percent > 0)
        fprintf(out, size->percent < 0.001 ? "\"%.17f%%\"" : "\"%.15g%%\"", size->percent);
    else
        print_size(&size->bytes, out);
}

const struct value_type cache_size_value = {"\"8GiB\"", read_cache_size, print_cache_size};

static embc_status read_tier_size(const struct toml_entry *entry, void *field, embc_error *error) {
    if (means_off(entry))
        return EMBC_OK;
    TRY(parse_size(entry->text, field, error));
    return *(uint64_t *)field ? read_size(entry->text, MIB, field, error) : EMBC_OK;
}

const struct value_type tier_size_value = {"\"64GiB\"", read_tier_size, print_size};

static embc_status read_write_buffer(const struct toml_entry *entry, void *field,
                                     embc_error *error) {
    return is_word(entry->text, "auto") ? EMBC_OK : read_size(entry->text, 128 * KIB, field, error);
}

static void print_write_buffer(const void *field, FILE *out) {
    if (*(const uint64_t *)field)
        print_size(field, out);
    else
        fputs("\"auto\"", out);
}

const struct value_type write_buffer_value = {"\"128MiB\"", read_write_buffer, print_write_buffer};

static embc_status read_interval(const struct toml_entry *entry, void *field, embc_error *error) {
    return means_off(entry) || is_word(entry->text, "never")
               ? EMBC_OK
               : parse_duration(entry->text, field, error);
}

static void print_interval(const void *field, FILE *out) {
    uint64_t ms = *(const uint64_t *)field;
    if (ms % 60000 == 0)
        fprintf(out, ms ? "\"%" PRIu64 "min\"" : "%" PRIu64, ms / 60000);
    else
        fprintf(out, ms % 1000 ? "\"%" PRIu64 "ms\"" : "\"%" PRIu64 "s\"",
                ms % 1000 ? ms : ms / 1000);
}

const struct value_type interval_value = {"\"10min\"", read_interval, print_interval};

/* ---- Choices ---- */

static const char *const device_names[] = {
    [DEVICE_AUTO] = "auto", [DEVICE_CPU] = "cpu", [DEVICE_CUDA] = "cuda"};

static embc_status read_device(const struct toml_entry *entry, void *field, embc_error *error) {
    struct cache_device *device = field;
    for (device->choice = 0; device->choice < COUNT_OF(device_names); device->choice++)
        if (is_word(entry->text, device_names[device->choice]))
            return EMBC_OK;
    const char *text = entry->text + strspn(entry->text, " \t");
    uint32_t ordinal = 0;
    if (strncasecmp(text, "cuda:", 5) != 0 || !read_whole(text + 5, 10, MAX_GPU_ORDINAL, &ordinal))
        return FAIL(error, EMBC_INVALID, "use \"auto\", \"cpu\", \"cuda\" or \"cuda:N\"");
    *device = (struct cache_device){DEVICE_CUDA, (int)ordinal};
    return EMBC_OK;
}

static void print_device(const void *field, FILE *out) {
    const struct cache_device *device = field;
    if (device->choice == DEVICE_CUDA)
        fprintf(out, "\"cuda:%d\"", device->ordinal);
    else
        fprintf(out, "\"%s\"", device_names[device->choice]);
}

const struct value_type device_value = {"\"cuda:0\"", read_device, print_device};

static const char *const level_names[] = {[LEVEL_ERROR] = "error",
                                          [LEVEL_WARNING] = "warning",
                                          [LEVEL_INFO] = "info",
                                          [LEVEL_DEBUG] = "debug"};

static embc_status read_level(const struct toml_entry *entry, void *field, embc_error *error) {
    const char *text = is_word(entry->text, "warn") ? "warning" : entry->text;
    enum log_level *level = field;
    for (*level = LEVEL_ERROR; *level < COUNT_OF(level_names); (*level)++)
        if (level_names[*level] && is_word(text, level_names[*level]))
            return EMBC_OK;
    return FAIL(error, EMBC_INVALID, "use \"error\", \"warning\", \"info\" or \"debug\"");
}

static void print_level(const void *field, FILE *out) {
    fprintf(out, "\"%s\"", level_names[*(const enum log_level *)field]);
}

const struct value_type level_value = {"\"info\"", read_level, print_level};

/* ---- The metrics address ---- */

/* Names are not looked up: the answer could open the endpoint more widely than was meant. */
static bool read_host(const char *text, size_t length, struct listen_address *address) {
    bool bracketed = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    if (length >= sizeof address->host)
        return false;
    if (length == 0 || (length == 9 && strncasecmp(text, "localhost", length) == 0))
        snprintf(address->host, sizeof address->host, "127.0.0.1");
    else
        memcpy(address->host, text + bracketed, length - 2 * bracketed);
    struct in6_addr parsed;
    return inet_pton(bracketed ? AF_INET6 : AF_INET, address->host, &parsed) == 1;
}

static embc_status read_address(const struct toml_entry *entry, void *field, embc_error *error) {
    struct listen_address *address = field;
    const char *text = entry->text + strspn(entry->text, " \t");
    if (!text[0] || means_off(entry) || is_word(text, "0"))
        return EMBC_OK;
    const char *colon = strrchr(text, ':');
    if (read_whole(colon ? colon + 1 : text, 10, UINT16_MAX, &address->port) &&
        read_host(text, colon ? (size_t)(colon - text) : 0, address))
        return EMBC_OK;
    return FAIL(
        error, EMBC_INVALID,
        "use a port, or a numeric address with one: 9464, \"0.0.0.0:9464\", \"[::1]:9464\"");
}

static void print_address(const void *field, FILE *out) {
    const struct listen_address *address = field;
    if (address->host[0])
        fprintf(out, strchr(address->host, ':') ? "\"[%s]:%u\"" : "\"%s:%u\"", address->host,
                address->port);
    else
        fputs("\"off\"", out);
}

const struct value_type address_value = {"\"127.0.0.1:9464\"", read_address, print_address};
