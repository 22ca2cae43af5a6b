#include "clicks.h"

#include <err.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { GENERATED_ROWS = 40000, CELLS = 1 + FIELDS, LINE_BYTES = 4096 };

/* Keys are any 64 bits, so all fields share a table with no vocabulary and no collisions. An empty
 * cell is a value of its own. */
static uint64_t key_of(int field, bool empty, uint64_t id) {
    return (uint64_t)(2 * field + empty) << ID_BITS | (id & ((UINT64_C(1) << ID_BITS) - 1));
}

/* ---- Generated ---- */

/* A number in [0, 1) that depends on the arguments alone. */
static double noise(uint64_t what, uint64_t stream) {
    uint64_t bits = what + (stream + 1) * 0x9E3779B97F4A7C15U;
    for (int round = 0; round < 3; round++)
        bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93U;
    return (double)(bits >> 11) * 0x1p-53;
}

/* Fields have from ten to a million values, a few of them popular. Each value has a hidden effect
 * on the odds of a click, and so has the pair of the first two. */
static bool generate(size_t row, uint64_t keys[FIELDS]) {
    enum { EFFECT = FIELDS, PAIR, LABEL };
    double logit = -1.5;
    for (int field = 0; field < FIELDS; field++) {
        double values = pow(10, 1 + field % 6);
        keys[field] = key_of(field, false, (uint64_t)pow(values, noise(row, field)));
        logit += noise(keys[field], EFFECT) - 0.5;
    }
    logit += 4 * (noise(keys[0], PAIR) - 0.5) * (noise(keys[1], PAIR) - 0.5);
    return noise(row, LABEL) < 1 / (1 + exp(-logit));
}

/* ---- Criteo's format ---- */

#define REJECT(log, format, ...)                                                                   \
    errx(EXIT_FAILURE, "%s:%zu: " format, (log)->path, (log)->position, __VA_ARGS__)

/* Lines end in LF, CRLF or CR. */
static bool read_line(struct click_log *log, char line[LINE_BYTES]) {
    size_t length = 0;
    int byte;
    log->position++;
    while ((byte = getc(log->file)) != EOF && byte != '\n' && byte != '\r') {
        if (byte == 0)
            REJECT(log, "%s", "this is not plain text; unpack it, or save it as UTF-8");
        if (length == LINE_BYTES - 1)
            REJECT(log, "the line is longer than %d bytes", LINE_BYTES - 1);
        line[length++] = (char)byte;
    }
    if (ferror(log->file))
        err(EXIT_FAILURE, "cannot read %s", log->path);
    if (byte == '\r' && (byte = getc(log->file)) != '\n')
        (void)ungetc(byte, log->file);
    line[length] = '\0';
    return byte != EOF || length > 0;
}

static char *trim(char *cell) {
    cell += strspn(cell, " \"");
    size_t length = strlen(cell);
    while (length > 0 && strchr(" \"", cell[length - 1]))
        cell[--length] = '\0';
    return cell;
}

/* Empty cells after the last field are ignored. */
static void split(const struct click_log *log, char *line, const char *cells[CELLS]) {
    int count = 0;
    for (int seen = 1; line != NULL; seen++) {
        char *end = strchr(line, log->separator);
        if (end != NULL)
            *end++ = '\0';
        const char *cell = trim(line);
        if (seen <= CELLS)
            cells[seen - 1] = cell;
        if (seen <= CELLS || *cell != '\0')
            count = seen;
        line = end;
    }
    if (count != CELLS)
        REJECT(log, "expected %d columns (a label, %d integers and %d hex ids), but found %d",
               CELLS, INTEGER_FIELDS, FIELDS - INTEGER_FIELDS, count);
}

/* pandas writes 260.0 in a column with gaps. 1.000 could be a thousand, so it is not taken. */
static bool parse_integer(const char *cell, long long *value) {
    char *end;
    *value = strtoll(cell, &end, 10);
    return end != cell && end - cell < 19 &&
           (*end == '\0' || strcmp(end, ".0") == 0 || strcmp(end, ".00") == 0);
}

/* Counts above 2 share buckets, which are numbered from 3. */
static long long bucket_of(long long count) {
    return count > 2 ? 2 + (long long)pow(log((double)count), 2) : count;
}

static uint64_t parse_field(const struct click_log *log, int field, const char *cell) {
    if (*cell == '\0')
        return key_of(field, true, 0);
    if (field >= INTEGER_FIELDS) {
        if (cell[strspn(cell, "0123456789abcdefABCDEF")] != '\0' || strlen(cell) > ID_BITS / 4)
            REJECT(log, "column %d is \"%.40s\", which is not a hex id of up to %d digits",
                   field + 2, cell, ID_BITS / 4);
        return key_of(field, false, strtoull(cell, NULL, 16));
    }
    long long value;
    if (!parse_integer(cell, &value))
        REJECT(log, "column %d is \"%.40s\", which is not an integer", field + 2, cell);
    return key_of(field, false, (uint64_t)bucket_of(value));
}

static bool parse_row(const struct click_log *log, const char *cells[CELLS],
                      uint64_t keys[FIELDS]) {
    long long label;
    if (!parse_integer(cells[0], &label) || (label != 0 && label != 1))
        REJECT(log, "the label is \"%.40s\", which is not 0 or 1", cells[0]);
    for (int field = 0; field < FIELDS; field++)
        keys[field] = parse_field(log, field, cells[field + 1]);
    return label == 1;
}

static bool is_header(const char *cells[CELLS]) {
    long long value;
    for (int cell = 0; cell <= INTEGER_FIELDS; cell++)
        if (*cells[cell] == '\0' || parse_integer(cells[cell], &value))
            return false;
    return true;
}

/* Passes over a byte order mark, blank lines, comments and a header. False at the end. */
static bool read_row(struct click_log *log, uint64_t keys[FIELDS], bool *clicked) {
    char buffer[LINE_BYTES] = "";
    while (read_line(log, buffer)) {
        char *line = strncmp(buffer, "\xEF\xBB\xBF", 3) == 0 ? buffer + 3 : buffer;
        if (line[strspn(line, " \t,;\"")] == '\0' || strncmp(line, "# ", 2) == 0)
            continue;
        if (log->separator == '\0') {
            const char *separator = strpbrk(line, "\t,;|");
            log->separator = separator != NULL ? *separator : '\t';
        }
        const char *cells[CELLS];
        split(log, line, cells);
        if (!is_header(cells)) {
            *clicked = parse_row(log, cells, keys);
            return true;
        }
    }
    return false;
}

struct click_log click_log_open(const char *path) {
    if (path == NULL)
        return (struct click_log){.rows = GENERATED_ROWS};
    struct click_log log = {.path = path, .file = fopen(path, "rb")};
    if (log.file == NULL)
        err(EXIT_FAILURE, "cannot open %s", path);
    uint64_t keys[FIELDS];
    bool clicked;
    while (read_row(&log, keys, &clicked))
        log.rows++;
    if (fseek(log.file, 0, SEEK_SET) != 0)
        errx(EXIT_FAILURE, "%s is read twice, so it must be a file and not a pipe", path);
    log.position = 0;
    return log;
}

bool click_log_next(struct click_log *log, uint64_t keys[FIELDS]) {
    if (log->file == NULL)
        return generate(log->position++, keys);
    bool clicked;
    if (!read_row(log, keys, &clicked))
        errx(EXIT_FAILURE, "%s became shorter while it was being read", log->path);
    return clicked;
}

void click_log_close(struct click_log *log) {
    if (log->file != NULL)
        (void)fclose(log->file);
}
