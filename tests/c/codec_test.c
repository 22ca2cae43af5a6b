#include "protocol/base/util.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "tests/faults/faults.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>

/* Bodies as docs/protocol.md describes them, so that a field that moves or is left out shows. */
#define U32(low) low "\0\0\0"
#define U64(low) low "\0\0\0\0\0\0\0"
#define EXTENT(buffer, offset) U32(buffer) U64(offset)
#define F64(top) "\0\0\0\0\0\0" top
#define HALF F64("\xe0\x3f")
#define TWO F64("\0\x40")
#define ZERO F64("\0\0")
#define BODY(bytes) bytes, sizeof(bytes) - 1

// clang-format off
#define SPEC {64, EMBC_ADAM, EMBC_FP16, EMBC_BF16, EMBC_UNIFORM, 0.5, 7, 2.0, .ttl_steps = 9}
#define SPEC_BYTES U32("\x40") U32("\3") U32("\1") U32("\2") U32("\0") HALF U64("\7") TWO U64("\11")

static struct feature_request feature = {3, EMBC_MEAN, 5, 2, {1, 8}, {2, 16}, {3, 24}, {4, 32}};
#define LOOKUP {true, 1, &feature}
#define LOOKUP_BYTES                                                                               \
    "\1" U32("\1") U32("\3") U32("\1") U32("\5") U32("\2") EXTENT("\1", "\10") EXTENT("\2", "\20") \
        EXTENT("\3", "\30") EXTENT("\4", "\40")

static struct ticket_request ticket = {6, 2};
static struct gradient_request gradients[] = {{true, {1, 8}}, {false, {0, 0}}};
static struct table_request settings = {3, {2, 0.5, 0, 2, 4, 8, 16, 32, 64, EMBC_L2, .bias_correction = true}};
#define STEP {1, &ticket, 2, gradients, 1, &settings}
#define STEP_BYTES                                                                                 \
    U32("\1") U64("\6") U32("\2") U32("\2") "\1" EXTENT("\1", "\10") "\0" EXTENT("\0", "\0")       \
    U32("\1") U32("\3") TWO HALF ZERO TWO F64("\x10\x40") F64("\x20\x40") F64("\x30\x40")          \
    F64("\x40\x40") F64("\x50\x40") U32("\1") "\1"

#define ROWS {3, 4, 5, 6, {1, 8}, {2, 16}, {3, 24}, {{4, 32}, {5, 40}}}
#define ROWS_BYTES                                                                                 \
    U32("\3") U32("\4") U64("\5") U64("\6") EXTENT("\1", "\10") EXTENT("\2", "\20")                \
    EXTENT("\3", "\30") EXTENT("\4", "\40") EXTENT("\5", "\50")
// clang-format on

static const struct request_case {
    struct request message;
    const char *body;
    size_t size;
} requests[] = {
    {{.type = 1, .hello = {1, true, "m", 0}}, BODY(U32("\1") "\1\1\0m")},
    {{.type = 2, .create_buffer = {9, true}}, BODY(U64("\11") "\1")},
    {{.type = 3, .handle = 5}, BODY(U64("\5"))},
    {{.type = 4, .declare = {"t", SPEC}}, BODY("\1\0t" SPEC_BYTES)},
    {{.type = 5, .table.id = NO_TABLES}, BODY("\xff\xff\xff\xff")},
    {{.type = 6, .table.id = 3}, BODY(U32("\3"))},
    {{.type = 7, .lookup = LOOKUP}, BODY(LOOKUP_BYTES)},
    {{.type = 8, .lookup = LOOKUP}, BODY(LOOKUP_BYTES)},
    {{.type = 9, .step = STEP}, BODY(STEP_BYTES)},
    {{.type = 10, .step = STEP}, BODY(STEP_BYTES)},
    {{.type = 11, .handle = 5}, BODY(U64("\5"))},
    {{.type = 12, .rows = ROWS}, BODY(ROWS_BYTES)},
    {{.type = 13, .rows = ROWS}, BODY(ROWS_BYTES)},
    {{.type = 14, .snapshot.name = ""}, BODY("\0\0")},
    {{.type = 15, .rows = ROWS}, BODY(ROWS_BYTES)},
    {{.type = 16, .handle = 5}, BODY(U64("\5"))},
    {{.type = 17}, BODY("")},
    {{.type = 18}, BODY("")},
    {{.type = 19, .snapshot = {"s", true}}, BODY("\1\0s\1")},
    {{.type = 20, .snapshot.name = "s"}, BODY("\1\0s")},
    {{.type = 21}, BODY("")},
    {{.type = 22, .snapshot.name = "s"}, BODY("\1\0s")},
    {{.type = 23}, BODY("")},
    {{.type = 24}, BODY("")},
    {{.type = 25}, BODY("")},
    {{.type = 26}, BODY("")},
    {{.type = 27, .table = {3, 4}}, BODY(U32("\3") U64("\4"))},
    {{.type = 28}, BODY("")},
    {{.type = 29, .handle = 5}, BODY(U64("\5"))},
    {{.type = 30, .hello = {.model = "m", .owner_uid = 5}}, BODY("\1\0m" U32("\5"))},
    {{.type = 31}, BODY("")},
    {{.type = 34, .rows = ROWS}, BODY(ROWS_BYTES)},
    {{.type = 35, .alter = {3, {true, false, true}, {4, 5, 6}}},
     BODY(U32("\3") "\1" U64("\4") "\0" U64("\5") "\1" U64("\6"))},
    {{.type = 36}, BODY("")},
    {{.type = 38, .history = {5, "s"}}, BODY(U64("\5") "\1\0s")},
    {{.type = 39, .entries = {ROWS, {1, 8}, true, false, 2, 3}},
     BODY(EXTENT("\1", "\10") "\1\0" U64("\2") U64("\3") ROWS_BYTES)},
    {{.type = 40, .rows = {.table = 3, .scan = 5}}, BODY(U64("\5") U32("\3"))},
    {{.type = 41, .entries = {.rows = {.table = 3, .count = 4, .scan = 5}, .absent = {1, 8}}},
     BODY(U64("\5") U32("\3") U32("\4") EXTENT("\1", "\10"))},
    {{.type = 42}, BODY("")},
    {{.type = 44, .rows = ROWS}, BODY(ROWS_BYTES)},
    {{.type = 45, .switch_in = {3, 4, true, .restores = false}},
     BODY(U64("\3") U64("\4") "\1\0" U32("\0") U32("\0"))},
    {{.type = 46, .handle = 5}, BODY(U64("\5"))},
    {{.type = 47, .handle = 5}, BODY(U64("\5"))},
};

static struct table_info table = {3, "", SPEC, 4, .rows = 5};
#define TABLES                                                                                     \
    { 1, 2, 1, &table }
#define TABLES_BYTES U64("\1") U64("\2") U32("\1") U32("\3") "\0\0" SPEC_BYTES U64("\4") U64("\5")

static embc_stat stats[] = {
    {"n", EMBC_COUNT, .count = 5}, {"r", EMBC_REAL, .real = 0.5}, {"t", EMBC_TEXT, .text = "x"}};

static const struct reply_case {
    struct reply message;
    const char *body;
    size_t size;
} replies[] = {
    {{.type = 1, .hello = {1, "r", "g", true, {1, [15] = 2}, 9}},
     BODY(U32("\1") "\1\0r\1\0g\1" U64("\1") "\0\0\0\0\0\0\0\2" U64("\11"))},
    {{.type = 2, .buffer = {3, 4}}, BODY(U32("\3") U64("\4"))},
    {{.type = 3}, BODY("")},
    {{.type = 4, .tables = TABLES}, BODY(TABLES_BYTES)},
    {{.type = 5, .tables = TABLES}, BODY(TABLES_BYTES)},
    {{.type = 38,
      .history = {{1, 1, &(struct position){2, 3}, 1, &(struct linked_table){"t", 4, 5, 6, 7}},
                  true,
                  2,
                  {1, &(struct import_mark){1, 2, {3, 4}, 5, 6, 7}}}},
     BODY(U64("\1") U32("\1") U64("\2") U64("\3") U32("\1") "\1\0t" U32("\4") U64("\5") U64("\6")
              U64("\7") "\1" U64("\2") U32("\1") U64("\1") U64("\2") U64("\3") U64("\4") U64("\5")
                  U32("\6") U64("\7"))},
    {{.type = 39, .scanned = {2, true, 3}}, BODY(U32("\2") "\1" U32("\3"))},
    {{.type = 40, .groups = {{1, 0}, {&(struct age){2, 3}}}},
     BODY(U32("\1") U64("\2") U64("\3") U32("\0"))},
    {{.type = 6}, BODY("")},
    {{.type = 7, .handle = 5}, BODY(U64("\5"))},
    {{.type = 8}, BODY("")},
    {{.type = 9, .handle = 5}, BODY(U64("\5"))},
    {{.type = 10, .norms = {2, (double[]){0.5, 2}}}, BODY(U32("\2") HALF TWO)},
    {{.type = 11}, BODY("")},
    {{.type = 12}, BODY("")},
    {{.type = 13}, BODY("")},
    {{.type = 14, .tables = TABLES}, BODY(TABLES_BYTES)},
    {{.type = 15, .scanned = {3, true}}, BODY(U32("\3") "\1")},
    {{.type = 16}, BODY("")},
    {{.type = 17, .stats = {3, stats}},
     BODY(U32("\3") "\1\0n" U32("\0") U64("\5") "\1\0r" U32("\1") HALF "\1\0t" U32("\2") "\1\0x")},
    {{.type = 18, .handle = 5}, BODY(U64("\5"))},
    {{.type = 19, .handle = 5}, BODY(U64("\5"))},
    {{.type = 20, .handle = 5}, BODY(U64("\5"))},
    {{.type = 21, .snapshots = {1, &(embc_snapshot_info){"", 2, 3, 4}}},
     BODY(U32("\1") "\0\0" U64("\2") U64("\3") U64("\4"))},
    {{.type = 22}, BODY("")},
    {{.type = 23, .models = {1, &(embc_model_info){"", 2, 3, 4}}},
     BODY(U32("\1") "\0\0" U32("\2") U32("\3") U64("\4"))},
    {{.type = 24}, BODY("")},
    {{.type = 25, .handle = 5}, BODY(U64("\5"))},
    {{.type = 26, .advice = {1, &(embc_advice){2, 0.5}}}, BODY(U32("\1") U64("\2") HALF)},
    {{.type = 27}, BODY("")},
    {{.type = 28, .clients = {1, &(embc_client_info){1, 2, 3, "", true, 2, 0.5, 4, 5, 6, 7}}},
     BODY(U32("\1") U64("\1") U32("\2") U32("\3") "\0\0\1" TWO HALF U64("\4") U64("\5") U32("\6")
              U32("\7"))},
    {{.type = 29}, BODY("")},
    {{.type = 30}, BODY("")},
    {{.type = 31, .usage = {1, &(embc_usage_info){"", 2, 3, 4, 5}}},
     BODY(U32("\1") "\0\0" U64("\2") U64("\3") U64("\4") U64("\5"))},
    {{.type = 34}, BODY("")},
    {{.type = 35, .tables = {1, 2, 1, &(struct table_info){3, "", SPEC, 4, 5, .waiting = 6}}},
     BODY(TABLES_BYTES U32("\0") U32("\1") "\7\0waiting" U32("\0") U64("\6"))},
    {{.type = 36, .handle = 5}, BODY(U64("\5"))},
    {{.type = 9, .status = EMBC_NOT_FINITE, .message = "no"}, BODY("\2\0no")},
    {{.type = 18, .progress = true}, BODY("")},
};

enum { REQUEST, ANSWER, PROGRESS, ID = 0x55 };

/* With no slack after it, so that ASan sees a read past its end. */
static struct byte_buffer frame_of(int type, int kind, int status, const char *body, size_t size) {
    struct byte_buffer frame = {malloc(16 + size), 16 + size, 16 + size};
    uint8_t header[16] = {frame.size, frame.size >> 8, 0, 0, type, 0, kind, status, ID};
    memcpy(frame.bytes, header, sizeof header);
    memcpy(frame.bytes + sizeof header, body, size);
    return frame;
}

static struct byte_buffer reply_frame(const struct reply_case *reply, size_t size) {
    const struct reply *message = &reply->message;
    return frame_of(message->type, message->progress ? PROGRESS : ANSWER, message->status,
                    reply->body, size);
}

static void assert_holds_and_free(struct byte_buffer *actual, const struct byte_buffer *expected) {
    assert_int_equal(actual->size, expected->size);
    assert_memory_equal(actual->bytes, expected->bytes, expected->size);
    free(actual->bytes);
    *actual = (struct byte_buffer){0};
}

static void assert_request_refused(struct byte_buffer frame, embc_status status, const char *why) {
    struct request request;
    embc_error error;
    assert_int_equal(request_decode(frame.bytes, frame.size, &request, &error), status);
    assert_non_null(strstr(error.message, why));
    assert_int_equal(request.id, ID);
    assert_int_equal(request.type, frame.bytes[4]);
    free(frame.bytes);
}

static void assert_reply_refused(struct byte_buffer frame, const char *why) {
    struct reply reply;
    embc_error error;
    assert_int_equal(reply_decode(frame.bytes, frame.size, &reply, &error), EMBC_PROTOCOL);
    assert_non_null(strstr(error.message, why));
    free(frame.bytes);
}

static void every_request_has_the_documented_bytes(void **state) {
    (void)state;
    assert_int_equal(requests[MESSAGE_USAGE - 1].message.type, MESSAGE_USAGE);
    for (const struct request_case *c = requests; c < requests + COUNT_OF(requests); c++) {
        struct byte_buffer frame = frame_of(c->message.type, REQUEST, 0, c->body, c->size);
        struct byte_buffer out = {0};
        struct request request = c->message;
        request.id = ID;
        assert_int_equal(request_encode(&request, &out, NULL), EMBC_OK);
        assert_holds_and_free(&out, &frame);
        assert_int_equal(request_decode(frame.bytes, frame.size, &request, NULL), EMBC_OK);
        assert_int_equal(request_encode(&request, &out, NULL), EMBC_OK);
        assert_holds_and_free(&out, &frame);
        request_clear(&request);
        free(frame.bytes);
    }
}

static void every_reply_has_the_documented_bytes(void **state) {
    (void)state;
    for (const struct reply_case *c = replies; c < replies + COUNT_OF(replies); c++) {
        struct byte_buffer frame = reply_frame(c, c->size);
        struct byte_buffer out = {0};
        struct reply reply = c->message;
        reply.id = ID;
        assert_int_equal(reply_encode(&reply, &out, NULL), EMBC_OK);
        assert_holds_and_free(&out, &frame);
        assert_int_equal(reply_decode(frame.bytes, frame.size, &reply, NULL), EMBC_OK);
        assert_int_equal(reply_encode(&reply, &out, NULL), EMBC_OK);
        assert_holds_and_free(&out, &frame);
        reply_clear(&reply);
        free(frame.bytes);
    }
}

/* A body's string literal has a NUL after it, which serves as the byte too many. */
static void a_frame_cut_anywhere_or_a_byte_too_long_is_refused(void **state) {
    (void)state;
    for (const struct request_case *c = requests; c < requests + COUNT_OF(requests); c++)
        for (size_t size = 0; size <= c->size + 1; size++)
            if (size != c->size)
                assert_request_refused(frame_of(c->message.type, REQUEST, 0, c->body, size),
                                       EMBC_PROTOCOL,
                                       size < c->size ? "ends before" : "its last field");
    for (const struct reply_case *c = replies; c < replies + COUNT_OF(replies); c++)
        for (size_t size = 0; size <= c->size + 1; size++)
            if (size != c->size && (c->message.type != MESSAGE_ALTER || /* whole without its tail */
                                    size != sizeof TABLES_BYTES - 1))
                assert_reply_refused(reply_frame(c, size),
                                     size < c->size ? "ends before" : "its last field");
}

static void a_malformed_field_is_named(void **state) {
    (void)state;
    assert_request_refused(frame_of(0, REQUEST, 0, BODY("")), EMBC_PROTOCOL, "message type 0");
    assert_request_refused(frame_of(99, REQUEST, 0, BODY("")), EMBC_PROTOCOL, "message type 99");
    assert_request_refused(frame_of(17, ANSWER, 0, BODY("")), EMBC_PROTOCOL, "kind and status");
    assert_request_refused(frame_of(17, REQUEST, 1, BODY("")), EMBC_PROTOCOL, "kind and status");
    assert_request_refused(frame_of(19, REQUEST, 0, BODY("\1\0s\2")), EMBC_PROTOCOL, "0 or 1");
    assert_request_refused(frame_of(20, REQUEST, 0, BODY("\2\0s\0")), EMBC_INVALID, "NUL");
    char body[2 + EMBC_MAX_NAME + 1];
    memset(body, 's', sizeof body);
    memcpy(body, &(uint16_t){EMBC_MAX_NAME + 1}, 2);
    assert_request_refused(frame_of(20, REQUEST, 0, body, sizeof body), EMBC_INVALID,
                           "longer than 128");
    assert_reply_refused(frame_of(3, REQUEST, 0, BODY("")), "is no reply");
    assert_reply_refused(frame_of(3, PROGRESS, 1, BODY("")), "is no reply");
    assert_reply_refused(frame_of(17, ANSWER, 0, BODY(U32("\1") "\0\0" U32("\3") U64("\0"))),
                         "kind of stat 3");
}

static void a_hello_of_another_version_is_told_so_whatever_follows(void **state) {
    (void)state;
    assert_request_refused(frame_of(1, REQUEST, 0, BODY(U32("\3") "\7\7")), EMBC_VERSION,
                           "version 3");
}

static void a_count_that_the_frame_cannot_hold_allocates_nothing(void **state) {
    (void)state;
    faults_fail(FAULT_ALLOC, 1, 0);
    assert_request_refused(frame_of(7, REQUEST, 0, BODY("\1\xff\xff\xff\xff")), EMBC_PROTOCOL,
                           "ends before");
    assert_reply_refused(frame_of(26, ANSWER, 0, BODY("\0\0\0\x10" U64("\2") HALF)), "ends before");
    assert_int_equal(faults_clear(), 0);
}

static void a_frame_has_from_16_bytes_to_8_mib(void **state) {
    (void)state;
    const uint32_t sizes[] = {0, 15, 16, 8 << 20, (8 << 20) + 1, UINT32_MAX};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint8_t header[FRAME_HEADER_BYTES] = {0};
        memcpy(header, &sizes[i], sizeof sizes[i]);
        size_t size;
        assert_int_equal(frame_size(header, &size, NULL),
                         i == 2 || i == 3 ? EMBC_OK : EMBC_PROTOCOL);
    }
}

static void the_largest_messages_within_the_limits_fit_a_frame(void **state) {
    (void)state;
    void *zeros = calloc(MAX_FEATURES, sizeof(struct feature_request));
    struct table_info *tables = calloc(MAX_TABLES, sizeof *tables);
    for (int i = 0; i < MAX_TABLES; i++)
        memset(tables[i].name, 't', EMBC_MAX_TABLE_NAME);
    struct byte_buffer out = {0};
    struct request lookup = {.type = MESSAGE_LOOKUP, .lookup = {true, MAX_FEATURES, zeros}};
    struct request step = {.type = MESSAGE_STEP,
                           .step = {MAX_TICKETS, zeros, MAX_FEATURES, zeros, MAX_TABLES, zeros}};
    struct reply list = {.type = MESSAGE_DESCRIBE, .tables = {0, 0, MAX_TABLES, tables}};
    assert_int_equal(request_encode(&lookup, &out, NULL), EMBC_OK);
    assert_int_equal(request_encode(&step, &out, NULL), EMBC_OK);
    assert_int_equal(reply_encode(&list, &out, NULL), EMBC_OK);
    free(out.bytes);
    free(tables);
    free(zeros);
}

static void a_message_that_cannot_be_encoded_leaves_earlier_frames_alone(void **state) {
    (void)state;
    struct byte_buffer out = {0};
    assert_int_equal(request_encode(&(struct request){.type = MESSAGE_STATS}, &out, NULL), EMBC_OK);
    enum { TOO_MANY = MAX_FRAME_BYTES / 64 };
    struct request large = {.type = MESSAGE_LOOKUP, .lookup.feature_count = TOO_MANY};
    large.lookup.features = calloc(TOO_MANY, sizeof *large.lookup.features);
    assert_int_equal(request_encode(&large, &out, NULL), EMBC_LIMIT);
    assert_int_equal(out.size, FRAME_HEADER_BYTES);
    large.lookup.feature_count = 1000;
    faults_fail(FAULT_ALLOC, 1, 0);
    assert_int_equal(request_encode(&large, &out, NULL), EMBC_NO_MEMORY);
    faults_clear();
    assert_int_equal(out.size, FRAME_HEADER_BYTES);
    request_clear(&large);
    free(out.bytes);
}

static void running_out_of_memory_in_mid_decode_leaks_nothing(void **state) {
    (void)state;
    for (int nth = 1; nth <= 3; nth++) {
        faults_fail(FAULT_ALLOC, nth, 1);
        assert_request_refused(frame_of(9, REQUEST, 0, BODY(STEP_BYTES)), EMBC_NO_MEMORY,
                               "out of memory");
        assert_int_equal(faults_clear(), 1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_request_has_the_documented_bytes),
        cmocka_unit_test(every_reply_has_the_documented_bytes),
        cmocka_unit_test(a_frame_cut_anywhere_or_a_byte_too_long_is_refused),
        cmocka_unit_test(a_malformed_field_is_named),
        cmocka_unit_test(a_hello_of_another_version_is_told_so_whatever_follows),
        cmocka_unit_test(a_count_that_the_frame_cannot_hold_allocates_nothing),
        cmocka_unit_test(a_frame_has_from_16_bytes_to_8_mib),
        cmocka_unit_test(the_largest_messages_within_the_limits_fit_a_frame),
        cmocka_unit_test(a_message_that_cannot_be_encoded_leaves_earlier_frames_alone),
        cmocka_unit_test(running_out_of_memory_in_mid_decode_leaks_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
