/* Each message's fields, in wire order, once for both directions. docs/protocol.md follows this. */
#include "protocol/codec.h"

#include "protocol/base/memory.h"
#include "protocol/cursor.h"
#include "protocol/limits.h"
#include "protocol/options.h"

#include <assert.h>
#include <stdlib.h>

enum frame_kind { KIND_REQUEST = 0, KIND_ANSWER = 1, KIND_PROGRESS = 2 };

/* The same in every version of the protocol, so that any peer can be told of a mismatch. */
struct frame_header {
    uint32_t size;
    uint16_t type;
    uint8_t kind;
    uint8_t status;
    uint64_t id;
};
_Static_assert(sizeof(struct frame_header) == FRAME_HEADER_BYTES, "the header has no padding");

/* ---- Parts ---- */

static void version_field(struct cursor *c, uint32_t *version) {
    cursor_u32(c, version);
    if (!c->out && (*version < 1 || *version > PROTOCOL_VERSION))
        CURSOR_FAIL(c, EMBC_VERSION,
                    "protocol version %u was offered, but this build speaks versions 1 to %d",
                    *version, PROTOCOL_VERSION);
}

static void extent_fields(struct cursor *c, struct extent *extent) {
    cursor_u32(c, &extent->buffer);
    cursor_u64(c, &extent->offset);
}

static void spec_fields(struct cursor *c, struct table_spec *spec) {
    cursor_u32(c, &spec->dim);
    cursor_u32(c, &spec->optimizer);
    cursor_u32(c, &spec->dtype);
    cursor_u32(c, &spec->state_dtype);
    cursor_u32(c, &spec->init);
    cursor_f64(c, &spec->init_scale);
    cursor_u64(c, &spec->seed);
    cursor_f64(c, &spec->initial_accumulator);
    cursor_u64(c, &spec->ttl_steps);
}

/* What protocol 2 adds to a message of protocol 1 follows its last field, and is left out unless it
 * is `needed`. Returns whether it is there. */
static bool has_tail(const struct cursor *c, bool needed) {
    return !c->status && (c->out ? needed : c->left > 0);
}

/* A tail with the options of each of `count` structs, which lie `stride` bytes apart. */
static void options_tail(struct cursor *c, const struct option_set *set, void *first, size_t stride,
                         uint32_t count) {
    bool needed = false;
    for (uint32_t i = 0; c->out && !needed && i < count; i++)
        needed = !options_are_default(set, (char *)first + i * stride);
    if (has_tail(c, needed))
        for (uint32_t i = 0; i < count; i++)
            options_fields(c, set, (char *)first + i * stride);
}

/* ---- Requests ---- */

static void feature_fields(struct cursor *c, void *item) {
    struct feature_request *feature = item;
    cursor_u32(c, &feature->table);
    cursor_u32(c, &feature->pooling);
    cursor_u32(c, &feature->key_count);
    cursor_u32(c, &feature->bag_count);
    extent_fields(c, &feature->keys);
    extent_fields(c, &feature->offsets);
    extent_fields(c, &feature->weights);
    extent_fields(c, &feature->output);
}

static void ticket_fields(struct cursor *c, void *item) {
    struct ticket_request *ticket = item;
    cursor_u64(c, &ticket->ticket);
    cursor_u32(c, &ticket->feature_count);
}

static void gradient_fields(struct cursor *c, void *item) {
    struct gradient_request *gradient = item;
    cursor_bool(c, &gradient->present);
    extent_fields(c, &gradient->values);
}

static void table_settings_fields(struct cursor *c, void *item) {
    struct table_request *table = item;
    struct hyperparameters *settings = &table->hyperparameters;
    cursor_u32(c, &table->table);
    cursor_f64(c, &settings->lr);
    cursor_f64(c, &settings->lr_decay);
    cursor_f64(c, &settings->beta1);
    cursor_f64(c, &settings->beta2);
    cursor_f64(c, &settings->eps);
    cursor_f64(c, &settings->weight_decay);
    cursor_f64(c, &settings->grad_scale);
    cursor_f64(c, &settings->max_gradient);
    cursor_f64(c, &settings->max_norm);
    cursor_u32(c, &settings->decay_mode);
    cursor_bool(c, &settings->bias_correction);
}

static void step_fields(struct cursor *c, struct step_request *step) {
    cursor_array(c, &step->ticket_count, &step->tickets, sizeof *step->tickets, 12, ticket_fields);
    cursor_array(c, &step->gradient_count, &step->gradients, sizeof *step->gradients, 13,
                 gradient_fields);
    cursor_array(c, &step->table_count, &step->tables, sizeof *step->tables, 81,
                 table_settings_fields);
    if (step->tables)
        options_tail(c, &step_options, &step->tables->hyperparameters, sizeof *step->tables,
                     step->table_count);
}

static void rows_fields(struct cursor *c, struct rows_request *rows) {
    cursor_u32(c, &rows->table);
    cursor_u32(c, &rows->count);
    cursor_u64(c, &rows->scan);
    cursor_u64(c, &rows->since_step);
    extent_fields(c, &rows->keys);
    extent_fields(c, &rows->stamps);
    extent_fields(c, &rows->weight);
    for (int state = 0; state < STEP_STATE; state++)
        extent_fields(c, &rows->states[state]);
    if (has_tail(c, rows->states[STEP_STATE].buffer))
        extent_fields(c, &rows->states[STEP_STATE]);
}

static void alter_fields(struct cursor *c, struct alter_request *alter) {
    cursor_u32(c, &alter->table);
    cursor_bool(c, &alter->named.ttl_steps);
    cursor_u64(c, &alter->values.ttl_steps);
    cursor_bool(c, &alter->named.admit_after);
    cursor_u64(c, &alter->values.admit_after);
    cursor_bool(c, &alter->named.max_rows);
    cursor_u64(c, &alter->values.max_rows);
}

static void staged_table_fields(struct cursor *c, struct staged_table_request *staged) {
    cursor_u64(c, &staged->stage);
    cursor_u32(c, &staged->action);
    cursor_text(c, "the table's name", staged->table.name, sizeof staged->table.name);
    spec_fields(c, &staged->table.spec);
    options_fields(c, &table_options, &staged->table.spec);
    cursor_u64(c, &staged->table.step);
    options_fields(c, &table_state, &staged->table);
    cursor_bool(c, &staged->adopts);
    group_starts_fields(c, &staged->groups);
}

static void switch_fields(struct cursor *c, struct switch_request *request) {
    cursor_u64(c, &request->stage);
    cursor_u64(c, &request->step_count);
    cursor_bool(c, &request->whole);
    cursor_bool(c, &request->restores);
    import_marks_fields(c, &request->expected);
    import_marks_fields(c, &request->marks);
}

static void request_fields(struct cursor *c, struct request *r) {
    switch (r->type) {
    case MESSAGE_HELLO:
        version_field(c, &r->hello.version);
        cursor_bool(c, &r->hello.create);
        cursor_text(c, "the model's name", r->hello.model, sizeof r->hello.model);
        options_tail(c, &connection_options, &r->hello, 0, 1);
        return;
    case MESSAGE_FORK:
        cursor_text(c, "the model's name", r->hello.model, sizeof r->hello.model);
        cursor_text(c, "the snapshot's name", r->hello.snapshot, sizeof r->hello.snapshot);
        return;
    case MESSAGE_CREATE_MODEL:
        cursor_text(c, "the model's name", r->hello.model, sizeof r->hello.model);
        cursor_u32(c, &r->hello.owner_uid);
        return;
    case MESSAGE_CREATE_BUFFER:
        cursor_u64(c, &r->create_buffer.bytes);
        cursor_bool(c, &r->create_buffer.device);
        return;
    case MESSAGE_DESTROY_BUFFER:
    case MESSAGE_RELEASE:
    case MESSAGE_CLOSE_SCAN:
    case MESSAGE_END_CLIENT:
    case MESSAGE_CLOSE_STAGE:
    case MESSAGE_HOLD:
        cursor_u64(c, &r->handle);
        return;
    case MESSAGE_DECLARE_TABLE:
        cursor_text(c, "the table's name", r->declare.name, sizeof r->declare.name);
        spec_fields(c, &r->declare.spec);
        options_tail(c, &table_options, &r->declare.spec, 0, 1);
        return;
    case MESSAGE_DESCRIBE:
    case MESSAGE_DROP_TABLE:
        cursor_u32(c, &r->table.id);
        return;
    case MESSAGE_ADVANCE:
        cursor_u32(c, &r->table.id);
        cursor_u64(c, &r->table.step);
        return;
    case MESSAGE_LOOKUP:
    case MESSAGE_PREFETCH:
        cursor_bool(c, &r->lookup.train);
        cursor_array(c, &r->lookup.feature_count, &r->lookup.features, sizeof *r->lookup.features,
                     64, feature_fields);
        return;
    case MESSAGE_STEP:
    case MESSAGE_MEASURE:
        step_fields(c, &r->step);
        return;
    case MESSAGE_READ:
    case MESSAGE_WRITE:
    case MESSAGE_SCAN:
    case MESSAGE_DELETE:
    case MESSAGE_STAGE_ROWS:
        rows_fields(c, &r->rows);
        return;
    case MESSAGE_SCAN_ENTRIES:
        extent_fields(c, &r->entries.absent);
        cursor_bool(c, &r->entries.waiting);
        cursor_bool(c, &r->entries.changes);
        cursor_u64(c, &r->entries.after_sequence);
        cursor_u64(c, &r->entries.after_deletions);
        rows_fields(c, &r->entries.rows);
        return;
    case MESSAGE_STAGE_ABSENT:
        cursor_u64(c, &r->rows.scan);
        cursor_u32(c, &r->rows.table);
        cursor_u32(c, &r->rows.count);
        extent_fields(c, &r->entries.absent);
        return;
    case MESSAGE_GROUPS:
        cursor_u64(c, &r->rows.scan);
        cursor_u32(c, &r->rows.table);
        return;
    case MESSAGE_HISTORY:
        cursor_u64(c, &r->history.scan);
        cursor_text(c, "the snapshot's name", r->history.snapshot, sizeof r->history.snapshot);
        return;
    case MESSAGE_STAGE_TABLE:
        staged_table_fields(c, &r->staged_table);
        return;
    case MESSAGE_SWITCH:
        switch_fields(c, &r->switch_in);
        return;
    case MESSAGE_ALTER:
        alter_fields(c, &r->alter);
        return;
    case MESSAGE_OPEN_SCAN:
    case MESSAGE_SNAPSHOT:
    case MESSAGE_RESTORE:
    case MESSAGE_DELETE_SNAPSHOT:
        cursor_text(c, "the snapshot's name", r->snapshot.name, sizeof r->snapshot.name);
        if (r->type == MESSAGE_SNAPSHOT)
            cursor_bool(c, &r->snapshot.replace);
        return;
    case MESSAGE_STATS:
    case MESSAGE_COMMIT:
    case MESSAGE_COMPACT:
    case MESSAGE_LIST_SNAPSHOTS:
    case MESSAGE_LIST_MODELS:
    case MESSAGE_DROP_MODEL:
    case MESSAGE_VERIFY:
    case MESSAGE_ADVISE:
    case MESSAGE_LIST_CLIENTS:
    case MESSAGE_USAGE:
    case MESSAGE_OPEN_STAGE:
        return;
    }
    CURSOR_FAIL(c, EMBC_PROTOCOL, "unknown message type %u", r->type);
}

/* ---- Replies ---- */

static void table_info_fields(struct cursor *c, void *item) {
    struct table_info *table = item;
    cursor_u32(c, &table->id);
    cursor_text(c, "a table's name", table->name, sizeof table->name);
    spec_fields(c, &table->spec);
    cursor_u64(c, &table->step);
    cursor_u64(c, &table->rows);
}

static void table_tails(struct cursor *c, struct table_info *tables, uint32_t count) {
    bool needed = false;
    for (uint32_t i = 0; c->out && !needed && i < count; i++)
        needed = !options_are_default(&table_options, &tables[i].spec) ||
                 !options_are_default(&table_state, &tables[i]);
    if (!has_tail(c, needed))
        return;
    for (uint32_t i = 0; i < count; i++) {
        options_fields(c, &table_options, &tables[i].spec);
        options_fields(c, &table_state, &tables[i]);
    }
}

static void norm_fields(struct cursor *c, void *item) {
    cursor_f64(c, item);
}

static void stat_fields(struct cursor *c, void *item) {
    embc_stat *stat = item;
    cursor_text(c, "a stat's name", stat->name, sizeof stat->name);
    cursor_u32(c, &stat->kind);
    if (stat->kind == EMBC_COUNT)
        cursor_u64(c, &stat->count);
    else if (stat->kind == EMBC_REAL)
        cursor_f64(c, &stat->real);
    else if (stat->kind == EMBC_TEXT)
        cursor_text(c, "a stat's text", stat->text, sizeof stat->text);
    else
        CURSOR_FAIL(c, EMBC_PROTOCOL, "unknown kind of stat %u", stat->kind);
}

static void snapshot_info_fields(struct cursor *c, void *item) {
    embc_snapshot_info *snapshot = item;
    cursor_text(c, "a snapshot's name", snapshot->name, sizeof snapshot->name);
    cursor_u64(c, &snapshot->step_count);
    cursor_bytes(c, &snapshot->created_unix_ns, sizeof snapshot->created_unix_ns);
    cursor_u64(c, &snapshot->disk_bytes);
}

static void model_info_fields(struct cursor *c, void *item) {
    embc_model_info *model = item;
    cursor_text(c, "a model's name", model->name, sizeof model->name);
    cursor_u32(c, &model->owner_uid);
    cursor_u32(c, &model->connections);
    cursor_u64(c, &model->disk_bytes);
}

static void advice_fields(struct cursor *c, void *item) {
    embc_advice *advice = item;
    cursor_u64(c, &advice->cache_bytes);
    cursor_f64(c, &advice->hit_rate);
}

static void client_info_fields(struct cursor *c, void *item) {
    embc_client_info *client = item;
    cursor_u64(c, &client->id);
    cursor_u32(c, &client->pid);
    cursor_u32(c, &client->uid);
    cursor_text(c, "a model's name", client->model, sizeof client->model);
    cursor_bool(c, &client->self);
    cursor_f64(c, &client->age_seconds);
    cursor_f64(c, &client->idle_seconds);
    cursor_u64(c, &client->requests);
    cursor_u64(c, &client->buffer_bytes);
    cursor_u32(c, &client->tickets);
    cursor_u32(c, &client->scans);
}

static void usage_fields(struct cursor *c, void *item) {
    embc_usage_info *usage = item;
    cursor_text(c, "a name", usage->name, sizeof usage->name);
    cursor_u64(c, &usage->cache_bytes);
    cursor_u64(c, &usage->host_bytes);
    cursor_u64(c, &usage->hits);
    cursor_u64(c, &usage->misses);
}

static void greeting_fields(struct cursor *c, struct reply *r) {
    version_field(c, &r->hello.version);
    cursor_text(c, "the release", r->hello.release, sizeof r->hello.release);
    cursor_text(c, "the device's name", r->hello.device, sizeof r->hello.device);
    cursor_bool(c, &r->hello.device_buffers);
    cursor_bytes(c, r->hello.gpu_uuid, sizeof r->hello.gpu_uuid);
    cursor_u64(c, &r->hello.request_bytes);
}

static void answer_fields(struct cursor *c, struct reply *r) {
    switch (r->type) {
    case MESSAGE_HELLO:
        greeting_fields(c, r);
        return;
    case MESSAGE_CREATE_BUFFER:
        cursor_u32(c, &r->buffer.id);
        cursor_u64(c, &r->buffer.bytes);
        return;
    case MESSAGE_DECLARE_TABLE:
    case MESSAGE_ALTER:
    case MESSAGE_DESCRIBE:
    case MESSAGE_OPEN_SCAN:
        cursor_u64(c, &r->tables.scan);
        cursor_u64(c, &r->tables.step_count);
        cursor_array(c, &r->tables.count, &r->tables.items, sizeof *r->tables.items, 74,
                     table_info_fields);
        table_tails(c, r->tables.items, r->tables.items ? r->tables.count : 0);
        return;
    case MESSAGE_LOOKUP:
    case MESSAGE_STEP:
    case MESSAGE_COMMIT:
    case MESSAGE_COMPACT:
    case MESSAGE_SNAPSHOT:
    case MESSAGE_RESTORE:
    case MESSAGE_VERIFY:
    case MESSAGE_OPEN_STAGE:
    case MESSAGE_STAGE_TABLE:
    case MESSAGE_HOLD:
        cursor_u64(c, &r->handle);
        return;
    case MESSAGE_MEASURE:
        cursor_array(c, &r->norms.count, &r->norms.items, sizeof *r->norms.items, 8, norm_fields);
        return;
    case MESSAGE_SCAN:
    case MESSAGE_SCAN_ENTRIES:
        cursor_u32(c, &r->scanned.count);
        cursor_bool(c, &r->scanned.finished);
        if (r->type == MESSAGE_SCAN_ENTRIES)
            cursor_u32(c, &r->scanned.absent_count);
        return;
    case MESSAGE_GROUPS:
        group_starts_fields(c, &r->groups);
        return;
    case MESSAGE_HISTORY:
        lineage_fields(c, &r->history.lineage);
        cursor_bool(c, &r->history.moved);
        cursor_u64(c, &r->history.step_count);
        import_marks_fields(c, &r->history.marks);
        return;
    case MESSAGE_STATS:
        cursor_array(c, &r->stats.count, &r->stats.items, sizeof *r->stats.items, 8, stat_fields);
        return;
    case MESSAGE_LIST_SNAPSHOTS:
        cursor_array(c, &r->snapshots.count, &r->snapshots.items, sizeof *r->snapshots.items, 26,
                     snapshot_info_fields);
        return;
    case MESSAGE_LIST_MODELS:
        cursor_array(c, &r->models.count, &r->models.items, sizeof *r->models.items, 18,
                     model_info_fields);
        return;
    case MESSAGE_ADVISE:
        cursor_array(c, &r->advice.count, &r->advice.items, sizeof *r->advice.items, 16,
                     advice_fields);
        return;
    case MESSAGE_LIST_CLIENTS:
        cursor_array(c, &r->clients.count, &r->clients.items, sizeof *r->clients.items, 59,
                     client_info_fields);
        return;
    case MESSAGE_USAGE:
        cursor_array(c, &r->usage.count, &r->usage.items, sizeof *r->usage.items, 34, usage_fields);
        return;
    case MESSAGE_DESTROY_BUFFER:
    case MESSAGE_DROP_TABLE:
    case MESSAGE_PREFETCH:
    case MESSAGE_RELEASE:
    case MESSAGE_READ:
    case MESSAGE_WRITE:
    case MESSAGE_DELETE:
    case MESSAGE_CLOSE_SCAN:
    case MESSAGE_DELETE_SNAPSHOT:
    case MESSAGE_DROP_MODEL:
    case MESSAGE_ADVANCE:
    case MESSAGE_END_CLIENT:
    case MESSAGE_CREATE_MODEL:
    case MESSAGE_FORK:
    case MESSAGE_STAGE_ROWS:
    case MESSAGE_STAGE_ABSENT:
    case MESSAGE_SWITCH:
    case MESSAGE_CLOSE_STAGE:
        return;
    }
    CURSOR_FAIL(c, EMBC_PROTOCOL, "unknown message type %u", r->type);
}

static void refusal_fields(struct cursor *c, struct reply *r) {
    size_t capacity = sizeof(((embc_error *)NULL)->message);
    if (!c->out && !(r->message = memory_new(capacity, 1)))
        CURSOR_FAIL(c, EMBC_NO_MEMORY, "out of memory for a message");
    else
        cursor_text(c, "an error's message", (char *)(r->message ? r->message : ""), capacity);
}

static void reply_fields(struct cursor *c, struct reply *r) {
    if (r->progress)
        return;
    if (r->status)
        refusal_fields(c, r);
    else
        answer_fields(c, r);
}

/* ---- Frames ---- */

embc_status frame_size(const uint8_t header[FRAME_HEADER_BYTES], size_t *size, embc_error *error) {
    uint32_t stated;
    memcpy(&stated, header, sizeof stated);
    *size = stated;
    if (stated < FRAME_HEADER_BYTES || stated > MAX_FRAME_BYTES)
        return FAIL(error, EMBC_PROTOCOL, "a frame must have from %d to %d bytes, not %u",
                    FRAME_HEADER_BYTES, MAX_FRAME_BYTES, stated);
    return EMBC_OK;
}

static struct cursor begin_writing(struct frame_header header, struct byte_buffer *out,
                                   embc_error *error) {
    assert(out);
    struct cursor c = {.out = out, .left = MAX_FRAME_BYTES, .error = error};
    cursor_bytes(&c, &header, sizeof header);
    return c;
}

static embc_status end_writing(struct cursor *c) {
    uint32_t size = (uint32_t)(MAX_FRAME_BYTES - c->left);
    if (c->status)
        c->out->size -= size;
    else
        memcpy(c->out->bytes + c->out->size - size, &size, sizeof size);
    return c->status;
}

static struct cursor begin_reading(const uint8_t *frame, size_t size, struct frame_header *header,
                                   embc_error *error) {
    struct cursor c = {.in = frame, .left = size, .error = error};
    *header = (struct frame_header){0};
    cursor_bytes(&c, header, sizeof *header);
    if (header->size != size)
        CURSOR_FAIL(&c, EMBC_PROTOCOL, "a frame of %zu bytes says that it has %u", size,
                    header->size);
    return c;
}

static embc_status end_reading(struct cursor *c) {
    if (c->left)
        CURSOR_FAIL(c, EMBC_PROTOCOL, "the frame has %zu bytes after its last field", c->left);
    return c->status;
}

embc_status request_encode(const struct request *request, struct byte_buffer *out,
                           embc_error *error) {
    struct frame_header header = {.type = request->type, .kind = KIND_REQUEST, .id = request->id};
    struct cursor c = begin_writing(header, out, error);
    request_fields(&c, (struct request *)request);
    return end_writing(&c);
}

embc_status reply_encode(const struct reply *reply, struct byte_buffer *out, embc_error *error) {
    struct frame_header header = {.type = reply->type,
                                  .kind = reply->progress ? KIND_PROGRESS : KIND_ANSWER,
                                  .status = reply->progress ? EMBC_OK : reply->status,
                                  .id = reply->id};
    struct cursor c = begin_writing(header, out, error);
    reply_fields(&c, (struct reply *)reply);
    return end_writing(&c);
}

embc_status request_decode(const uint8_t *frame, size_t size, struct request *request,
                           embc_error *error) {
    struct frame_header header;
    struct cursor c = begin_reading(frame, size, &header, error);
    memset(request, 0, sizeof *request);
    request->id = header.id;
    request->type = header.type;
    if (header.kind != KIND_REQUEST || header.status)
        CURSOR_FAIL(&c, EMBC_PROTOCOL, "a request's kind and status must be 0, not %u and %u",
                    header.kind, header.status);
    request_fields(&c, request);
    if (end_reading(&c))
        request_clear(request);
    return c.status;
}

embc_status reply_decode(const uint8_t *frame, size_t size, struct reply *reply,
                         embc_error *error) {
    struct frame_header header;
    struct cursor c = begin_reading(frame, size, &header, error);
    memset(reply, 0, sizeof *reply);
    reply->id = header.id;
    reply->type = header.type;
    reply->progress = header.kind == KIND_PROGRESS;
    reply->status = header.status;
    if (header.kind != KIND_ANSWER && (!reply->progress || header.status))
        CURSOR_FAIL(&c, EMBC_PROTOCOL, "a frame of kind %u and status %u is no reply", header.kind,
                    header.status);
    reply_fields(&c, reply);
    if (end_reading(&c))
        reply_clear(reply);
    return c.status;
}

void request_clear(struct request *request) {
    if (request->type == MESSAGE_LOOKUP || request->type == MESSAGE_PREFETCH) {
        free(request->lookup.features);
        request->lookup = (struct lookup_request){0};
    } else if (request->type == MESSAGE_STEP || request->type == MESSAGE_MEASURE) {
        free(request->step.tickets);
        free(request->step.gradients);
        free(request->step.tables);
        request->step = (struct step_request){0};
    } else if (request->type == MESSAGE_STAGE_TABLE) {
        group_starts_free(&request->staged_table.groups);
    } else if (request->type == MESSAGE_SWITCH) {
        free(request->switch_in.expected.items);
        free(request->switch_in.marks.items);
        request->switch_in = (struct switch_request){0};
    }
}

static void *items_of(const struct reply *reply) {
    switch (reply->type) {
    case MESSAGE_DECLARE_TABLE:
    case MESSAGE_DESCRIBE:
    case MESSAGE_OPEN_SCAN:
    case MESSAGE_ALTER:
        return reply->tables.items;
    case MESSAGE_MEASURE:
        return reply->norms.items;
    case MESSAGE_STATS:
        return reply->stats.items;
    case MESSAGE_LIST_SNAPSHOTS:
        return reply->snapshots.items;
    case MESSAGE_LIST_MODELS:
        return reply->models.items;
    case MESSAGE_ADVISE:
        return reply->advice.items;
    case MESSAGE_LIST_CLIENTS:
        return reply->clients.items;
    case MESSAGE_USAGE:
        return reply->usage.items;
    case MESSAGE_HISTORY:
        return reply->history.marks.items;
    default:
        return NULL;
    }
}

void reply_clear(struct reply *reply) {
    free((char *)reply->message);
    free(items_of(reply));
    if (reply->type == MESSAGE_HISTORY)
        lineage_free(&reply->history.lineage);
    if (reply->type == MESSAGE_GROUPS)
        group_starts_free(&reply->groups);
    reply->message = NULL;
    memset(&reply->hello, 0, sizeof *reply - offsetof(struct reply, hello));
}
