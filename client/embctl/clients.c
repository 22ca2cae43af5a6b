/* clients and disconnect. */
#include "client/embctl/commands.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A JSON array of the connections but for our own, and of the model's alone if one is named. */
static embc_status fetch(struct run *run, json_t **list, embc_error *error) {
    const char *model = run->arguments.given[OPTION_MODEL];
    embc_client_info *clients;
    size_t count;
    TRY(run_connect(run, REACH_DAEMON, error));
    TRY(embc_clients(run->client, &clients, &count, error));
    *list = json_array();
    for (const embc_client_info *client = clients; client < clients + count; client++) {
        if (client->self || (model && !is_of_model(client->model, model)))
            continue;
        json_array_append_new(
            *list,
            json_pack("{sI so so sI ss? sf sf sI sI sI sI}", "id", integer(client->id), "pid",
                      client->pid ? json_integer(client->pid) : json_null(), "user",
                      user_name(client->uid), "uid", integer(client->uid), "model",
                      client->model[0] ? client->model : NULL, "age_seconds", client->age_seconds,
                      "idle_seconds", client->idle_seconds, "requests", integer(client->requests),
                      "buffer_bytes", integer(client->buffer_bytes), "tickets",
                      integer(client->tickets), "scans", integer(client->scans)));
    }
    free(clients);
    return EMBC_OK;
}

embc_status command_clients(struct run *run, embc_error *error) {
    static const struct field fields[] = {
        {"id", "CLIENT", AS_NUMBER},
        {"pid", "PID", AS_NUMBER},
        {"user", "USER", AS_TEXT},
        {"model", "MODEL", AS_TEXT},
        {"age_seconds", "AGE", AS_SECONDS},
        {"idle_seconds", "IDLE", AS_SECONDS},
        {"requests", "REQUESTS", AS_COUNT},
        {"buffer_bytes", "BUFFERS", AS_BYTES},
        {"tickets", "TICKETS", AS_COUNT},
        {"scans", "SCANS", AS_COUNT},
        {0},
    };
    json_t *list;
    TRY(fetch(run, &list, error));
    run_list(run, list, fields);
    return EMBC_OK;
}

/* So that nobody is asked about a client that is not there. */
static embc_status find_client(struct run *run, uint64_t id, json_t **found, embc_error *error) {
    json_t *list, *client;
    size_t index;
    TRY(fetch(run, &list, error));
    *found = NULL;
    json_array_foreach(list, index, client) {
        if (json_integer_value(json_object_get(client, "id")) == integer(id))
            *found = json_incref(client);
    }
    json_decref(list);
    if (!*found)
        return FAIL(error, EMBC_NOT_FOUND, "embctl clients lists no client %" PRIu64, id);
    return EMBC_OK;
}

embc_status command_disconnect(struct run *run, embc_error *error) {
    const char *text = run->arguments.operands[0];
    uint64_t id;
    if (*text == '-' || parse_key(&run->arguments, text, &id, error))
        return MISUSE(run, error, "a client is a number from embctl clients, not \"%s\"", text);
    json_t *client;
    TRY(find_client(run, id, &client, error));
    embc_status status = run_confirm(run, error, "end client %" PRIu64 " of %s, and fail its job",
                                     id, json_string_value(json_object_get(client, "user")));
    if (!status)
        status = embc_end_client(run->client, id, error);
    if (status)
        json_decref(client);
    else
        run_report(run, client, "Ended client %" PRIu64 ".", id);
    return status;
}
