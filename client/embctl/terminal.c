#include "client/embctl/terminal.h"

#include "protocol/base/error.h"

#include <inttypes.h>
#include <langinfo.h>
#include <locale.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <wchar.h>

enum { MAX_FIELDS = 16 };

static bool has_blocks;

void terminal_init(void) {
    has_blocks = setlocale(LC_CTYPE, "") && strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
    if (!has_blocks) /* names are UTF-8 whatever the locale */
        setlocale(LC_CTYPE, "C.UTF-8");
}

/* These reorder the text around them. */
static bool is_directional(wchar_t code) {
    return code == 0x61c || code == 0x200e || code == 0x200f ||
           (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

int put_text(FILE *out, const char *text) {
    int columns = 0;
    for (size_t left = strlen(text), length; left; left -= length, text += length) {
        wchar_t code = 0;
        length = mbrtowc(&code, text, left, &(mbstate_t){0});
        bool whole = length <= left && code <= 0x10ffff;
        length = whole ? length : 1;
        if (whole && wcwidth(code) >= 0 && !is_directional(code)) {
            columns += wcwidth(code);
            if (out)
                fwrite(text, 1, length, out);
            continue;
        }
        char escape[16];
        unsigned number = whole ? (unsigned)code : (unsigned char)*text;
        columns += snprintf(escape, sizeof escape, number < 0x100 ? "\\x%02x" : "\\u{%x}", number);
        if (out)
            fputs(escape, out);
    }
    return columns;
}

json_t *printable_string(const char *text) {
    char *bytes = NULL;
    size_t size;
    FILE *out = open_memstream(&bytes, &size);
    if (!out)
        return NULL;
    put_text(out, text);
    fclose(out);
    json_t *string = json_string(bytes);
    free(bytes);
    return string;
}

json_t *user_name(uint32_t uid) {
    const struct passwd *user = getpwuid(uid);
    return user ? printable_string(user->pw_name) : json_sprintf("%u", uid);
}

void put_bar(FILE *out, double share, int columns) {
    static const char *const blocks[] = {" ", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█"};
    int eighths = (int)(share * columns * 8 + 0.5);
    fputc('|', out);
    for (int column = 0; column < columns; column++, eighths -= 8) {
        int filled = eighths < 0 ? 0 : eighths > 8 ? 8 : eighths;
        fputs(has_blocks ? blocks[filled] : filled < 4 ? " " : "#", out);
    }
    fputc('|', out);
}

int terminal_columns(FILE *out) {
    struct winsize size;
    return ioctl(fileno(out), TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

struct figure count_figure(uint64_t count) {
    char digits[24];
    struct figure figure = {0};
    char *out = figure.text;
    for (int i = 0, length = snprintf(digits, sizeof digits, "%" PRIu64, count); i < length; i++) {
        if (i && (length - i) % 3 == 0)
            *out++ = ',';
        *out++ = digits[i];
    }
    return figure;
}

struct figure bytes_figure(uint64_t bytes) {
    struct figure figure;
    snprintf(figure.text, sizeof figure.text, "%s", size_text(bytes).text);
    return figure;
}

struct figure seconds_figure(double seconds) {
    struct figure figure;
    unsigned long whole = seconds < 1e15 ? (unsigned long)seconds : 0;
    if (seconds < 60)
        snprintf(figure.text, sizeof figure.text, "%.1f s", seconds);
    else if (whole < 3600)
        snprintf(figure.text, sizeof figure.text, "%lum%02lus", whole / 60, whole % 60);
    else if (whole < 86400)
        snprintf(figure.text, sizeof figure.text, "%luh%02lum", whole / 3600, whole / 60 % 60);
    else
        snprintf(figure.text, sizeof figure.text, "%lud%02luh", whole / 86400, whole / 3600 % 24);
    return figure;
}

struct figure percent_figure(double share) {
    struct figure figure;
    snprintf(figure.text, sizeof figure.text, "%.1f%%", 100 * share);
    return figure;
}

/* A NULL row is the headings. */
static const char *cell(const json_t *row, const struct field *field, struct figure *figure) {
    const json_t *value = json_object_get(row, field->key);
    if (!json_is_number(value))
        return !row ? field->heading : json_is_string(value) ? json_string_value(value) : "-";
    uint64_t number = (uint64_t)json_integer_value(value);
    if (field->style == AS_NUMBER)
        snprintf(figure->text, sizeof figure->text, "%ju", (uintmax_t)number);
    else if (field->style == AS_SECONDS)
        *figure = seconds_figure(json_number_value(value));
    else if (field->style == AS_PERCENT)
        *figure = percent_figure(json_number_value(value));
    else
        *figure = field->style == AS_BYTES ? bytes_figure(number) : count_figure(number);
    return figure->text;
}

static void print_line(const json_t *row, const struct field *fields, const int *widths) {
    int owed = 0; /* spaces, which the end of a line does without */
    for (size_t i = 0; fields[i].key; i++) {
        struct figure figure;
        const char *text = cell(row, &fields[i], &figure);
        int padding = widths[i] - put_text(NULL, text);
        bool left = fields[i].style == AS_TEXT;
        printf("%*s", *text ? owed + (left ? 0 : padding) : 0, "");
        put_text(stdout, text);
        owed = 2 + (!*text ? owed + padding : left ? padding : 0);
    }
    putchar('\n');
}

void print_grid(const json_t *rows, const struct field *fields) {
    int widths[MAX_FIELDS] = {0};
    size_t count = json_array_size(rows);
    for (size_t row = 0; row <= count; row++) {
        for (size_t i = 0; fields[i].key; i++) {
            struct figure figure;
            int width = put_text(NULL, cell(json_array_get(rows, row), &fields[i], &figure));
            widths[i] = width > widths[i] ? width : widths[i];
        }
    }
    print_line(NULL, fields, widths);
    for (size_t row = 0; row < count; row++)
        print_line(json_array_get(rows, row), fields, widths);
}
