#include "daemon/config/config.h"
#include "protocol/base/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>

static struct config config;
static embc_error error;

static embc_status parse(const char *text, size_t size) {
    config_defaults(&config);
    return config_parse("f.toml", text, size, &config, &error);
}

static void accept_file(const char *text) {
    if (parse(text, strlen(text)))
        fail_msg("%s", error.message);
}

static void assert_has(const char *text, const char *part) {
    if (!strstr(text, part))
        fail_msg("\"%s\" lacks \"%s\"", text, part);
}

static void refuse_file(const char *text, const char *why) {
    if (parse(text, strlen(text)) != EMBC_INVALID)
        fail_msg("`%s` was accepted", text);
    assert_has(error.message, why);
}

/* The key's value is `printed` afterwards, and that reads back to the same config. */
static void assert_means(const char *key, const char *value, const char *printed) {
    char line[256];
    snprintf(line, sizeof line, "%s = %s", key, value);
    accept_file(line);
    struct config first = config;
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    config_print(&config, out);
    fclose(out);
    snprintf(line, sizeof line, "%s = %s\n", key, printed);
    assert_has(text, line);
    accept_file(text);
    assert_memory_equal(&first, &config, sizeof config);
    free(text);
}

static void sizes_are_read_as_people_write_them(void **state) {
    (void)state;
    static const struct {
        const char *value;
        uint64_t bytes;
    } sizes[] = {
        {"1048576", MIB},         {"2_000_000", 2000000},   {"4e9", 4000000000},
        {"'1048576'", MIB},       {"'512MiB'", 512 * MIB},  {"'1.5 GB'", 1500000000},
        {"'1.1 GB'", 1100000000}, {"'8g'", 8 * GIB},        {"'8 gb'", 8000000000},
        {"' 8 Gi '", 8 * GIB},    {"'.5TiB'", 512 * GIB},   {"'8\u00a0GiB'", 8 * GIB},
        {"'2048 K'", 2 * MIB},    {"'2000000 B'", 2000000},
    };
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char line[64];
        snprintf(line, sizeof line, "cache.size = %s", sizes[i].value);
        accept_file(line);
        assert_int_equal(config.cache.bytes, sizes[i].bytes);
    }
}

static void each_spelling_of_a_value_has_its_meaning(void **state) {
    (void)state;
    setenv("HOME", "/home/a", 1);
    assert_means("server.socket", "'~/s'", "\"/home/a/s\"");
    assert_means("server.socket_mode", "0o666", "\"0666\"");
    assert_means("server.socket_mode", "'600'", "\"0600\"");
    assert_means("server.socket_group", "'root'", "0");
    assert_means("server.socket_group", "1234", "1234");
    assert_means("server.threads", "'12'", "12");
    assert_means("server.threads", "'Auto'", "0");
    assert_means("cache.device", "'CUDA'", "\"cuda:0\"");
    assert_means("cache.device", "' cuda:3 '", "\"cuda:3\"");
    assert_means("cache.device", "'CPU'", "\"cpu\"");
    assert_means("cache.size", "'62.5 %'", "\"62.5%\"");
    assert_means("cache.host_size", "false", "0");
    assert_means("storage.path", "'/a \"b\"/\u00e9'", "\"/a \\u0022b\\u0022/\u00e9\"");
    assert_means("storage.commit_interval", "90", "\"90s\"");
    assert_means("storage.commit_interval", "0.25", "\"250ms\"");
    assert_means("storage.commit_interval", "'1h 30m'", "\"90min\"");
    assert_means("storage.commit_interval", "'2 Minutes'", "\"2min\"");
    assert_means("storage.commit_interval", "'0.0001s'", "\"1ms\"");
    assert_means("storage.commit_interval", "'never'", "0");
    assert_means("storage.write_buffer_size", "'AUTO'", "\"auto\"");
    assert_means("log.level", "'WARN'", "\"warning\"");
    assert_means("metrics.listen", "'0.0.0.0:9464'", "\"0.0.0.0:9464\"");
    assert_means("metrics.listen", "'[::1]:9464'", "\"[::1]:9464\"");
    assert_means("metrics.listen", "0", "\"off\"");
}

static void metrics_stay_on_loopback_unless_an_address_is_named(void **state) {
    (void)state;
    assert_means("metrics.listen", "9464", "\"127.0.0.1:9464\"");
    assert_means("metrics.listen", "':9464'", "\"127.0.0.1:9464\"");
    assert_means("metrics.listen", "'localhost:9464'", "\"127.0.0.1:9464\"");
}

static void a_bad_value_gets_its_line_and_the_rule(void **state) {
    (void)state;
    refuse_file("\n[cache]\nsize = 8", "f.toml:3: cache.size = 8: that is 8 bytes, and it must");
    refuse_file("cache.size = 1.5", "a fraction needs a unit");
    refuse_file("cache.size = '1,5 GB'", "a comma is ambiguous");
    refuse_file("cache.size = '8 gigs'", "a size is a number and a unit");
    refuse_file("cache.size = -1", "cannot be negative");
    refuse_file("cache.size = nan", "a number was expected");
    refuse_file("cache.size = '16384 PiB'", "1 PiB at most");
    refuse_file("cache.size = '18446744073710600192'", "too many digits");
    refuse_file("cache.size = '101%'", "100% at most");
    refuse_file("cache.size = ['1g']", "is an array, but must be a value such as \"8GiB\"");
    refuse_file("cache.host_size = '1KiB'", "1 MiB at least");
    refuse_file("cache.device = 'gpu'", "use \"auto\", \"cpu\", \"cuda\" or \"cuda:N\"");
    refuse_file("cache.device = 'cuda:-1'", "cuda:N");
    refuse_file("server.threads = 2.5", "a whole number");
    refuse_file("server.socket = ''", "a path was expected");
    refuse_file("server.socket = \"a\\u0000b\"", "NUL");
    refuse_file("server.socket_mode = 660", "could be decimal or octal");
    refuse_file("server.socket_mode = '0680'", "a mode is octal");
    refuse_file("server.socket_group = 'no such group'", "there is no such group");
    refuse_file("storage.commit_interval = '1h30'", "a duration is a number and a unit");
    refuse_file("storage.commit_interval = 00:10:00", "is a date or a time");
    refuse_file("metrics.listen = 65536", "use a port");
    refuse_file("metrics.listen = true", "use a port");
    refuse_file("metrics.listen = 'a.example:9464'", "numeric address");
}

static void an_unknown_key_gets_its_line_and_a_suggestion(void **state) {
    (void)state;
    refuse_file("[log]\n\n[cache]\nszie = 1",
                "f.toml:4: unknown key \"cache.szie\"; did you mean \"cache.size\"?");
    refuse_file("[Cache]\nSize = 1", "did you mean \"cache.size\"");
    refuse_file("[cache]\nhost-size = 1", "did you mean \"cache.host_size\"");
    refuse_file("[cache]\nthreads = 1", "did you mean \"server.threads\"");
    refuse_file("socket = 's'", "did you mean \"server.socket\"");
    refuse_file("[metrics]\ncache.size = 1", "\"metrics.cache.size\"; did you mean \"cache.size\"");
    refuse_file("[storage]\ninterval = 1", "did you mean \"storage.commit_interval\"");
    refuse_file("learning_rate = 1", "embcached.toml(5) lists them all");
    refuse_file("[cahce]", "unknown section \"cahce\"; use server, cache");
    refuse_file("cache = '1g'", "\"cache\" is a section");
    refuse_file("zebra = 1\napple = 1", "f.toml:1:");
}

static void a_file_means_the_same_however_it_was_saved(void **state) {
    (void)state;
    const char *files[] = {
        "\xef\xbb\xbf[cache]\r\nsize = \"8g\"\r\n",
        "\xef\xbb\xbf# caf\u00e9\r\n \t\n[ cache ]\n\tsize='8g' # more later  ",
        "cache = { size = \"8g\" }\n[log]\n",
        "\"cache\".size = \"\"\"8g\"\"\"",
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        accept_file(files[i]);
        assert_int_equal(config.cache.bytes, 8 * GIB);
    }
}

static void a_file_that_is_not_toml_gets_the_cause(void **state) {
    (void)state;
    refuse_file("[cache]\nsize = 8 GiB", "f.toml:2: not valid TOML, in `size = 8 GiB`");
    refuse_file("[cache]\nsize = 8GiB", "needs quotes");
    refuse_file("[server]\nsocket_mode = 0660", "needs quotes");
    refuse_file("cache.size = \u201c8g\u201d", "use plain quotes");
    refuse_file("cache.size =\u00a0'8g'", "no-break or invisible space");
    refuse_file("cache:\n  size: 8g", "expected '='");
    refuse_file("cache.size = '1g'\ncache.size = '2g'", "f.toml:2: not valid TOML");
    refuse_file("[cache]\n# caf\xe9\n", "f.toml:2: the file is not UTF-8");
    refuse_file("[cache]\rsize = '8g'\r", "CR alone");
    assert_int_equal(parse("\xff\xfe[\0c\0", 6), EMBC_INVALID);
    assert_has(error.message, "UTF-16");
}

/* As Debian builds it, toml++ asserts, reaches unreachable code or overflows the stack on these. */
static void text_that_trips_the_toml_library_is_refused(void **state) {
    (void)state;
    const char *files[] = {"\u00e9 = 1", "a = \u3042", "[\u00b5]", "[=", "a = [}"};
    for (size_t i = 0; i < COUNT_OF(files); i++)
        refuse_file(files[i], "not valid TOML");
    static char dotted[60000];
    for (size_t i = 0; i < sizeof dotted - 4; i++)
        dotted[i] = i % 2 ? '.' : 'a';
    snprintf(dotted + sizeof dotted - 4, 4, "a=1");
    refuse_file(dotted, "too many dots");
}

static void a_reload_keeps_and_names_the_keys_that_need_a_restart(void **state) {
    (void)state;
    accept_file("storage.path = '/a/long/path'\nserver.threads = 2");
    struct config running = config;
    char names[512];
    accept_file("storage.path = '/a/long/path'\nserver.threads = '2'\ncache.size = '2g'");
    config_keep_fixed(&running, &config, names, sizeof names);
    assert_string_equal(names, "");
    accept_file("storage.path = '/b'\ncache.size = '2g'");
    config_keep_fixed(&running, &config, names, sizeof names);
    assert_string_equal(names, "server.threads, storage.path");
    assert_string_equal(config.storage_path, "/a/long/path");
    assert_int_equal(config.threads, 2);
    assert_int_equal(config.cache.bytes, 2 * GIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_read_as_people_write_them),
        cmocka_unit_test(each_spelling_of_a_value_has_its_meaning),
        cmocka_unit_test(metrics_stay_on_loopback_unless_an_address_is_named),
        cmocka_unit_test(a_bad_value_gets_its_line_and_the_rule),
        cmocka_unit_test(an_unknown_key_gets_its_line_and_a_suggestion),
        cmocka_unit_test(a_file_means_the_same_however_it_was_saved),
        cmocka_unit_test(a_file_that_is_not_toml_gets_the_cause),
        cmocka_unit_test(text_that_trips_the_toml_library_is_refused),
        cmocka_unit_test(a_reload_keeps_and_names_the_keys_that_need_a_restart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
