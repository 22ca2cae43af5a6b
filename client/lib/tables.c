/* Table handles. A name and a declaration have one handle on a connection. */
#include "client/lib/client.h"

#include <stdlib.h>
#include <string.h>

embc_status table_id(const embc_client *client, const embc_table *table, uint32_t *id,
                     embc_error *error) {
    if (!table)
        return FAIL(error, EMBC_INVALID, "the table is NULL");
    if (client && table->client != client)
        return FAIL(error, EMBC_INVALID, "table \"%s\" belongs to another connection", table->name);
    *id = table->id;
    return EMBC_OK;
}

static embc_status attach(embc_client *client, const embc_table_info *info, embc_table **attached,
                          embc_error *error) {
    TRY(client_lock(client, error));
    embc_table *table = client->tables;
    while (table && (table->id != info->id || strcmp(table->name, info->name) != 0))
        table = table->next;
    if (!table && (table = calloc(1, sizeof *table))) {
        table->next = client->tables;
        table->client = client;
        table->id = info->id;
        table->spec = info->spec;
        memcpy(table->name, info->name, sizeof table->name);
        client->tables = table;
    }
    client_unlock(client);
    *attached = table;
    return table ? EMBC_OK : FAIL_NO_MEMORY(error, "a table");
}

static embc_status request_table(embc_client *client, struct request *request,
                                 embc_table_info *info, embc_error *error) {
    void *items;
    size_t count;
    TRY(request_list(client, request, &items, &count, error));
    if (count == 1)
        *info = *(embc_table_info *)items;
    free(items);
    return count == 1 ? EMBC_OK : FAIL(error, EMBC_PROTOCOL, "the daemon gave %zu tables", count);
}

embc_status embc_declare_table(embc_client *client, const char *name, const embc_table_spec *spec,
                               embc_table **table, embc_error *error) {
    *table = NULL;
    if (!name || !spec)
        return FAIL(error, EMBC_INVALID, "a table needs a name and a spec");
    if (strlen(name) > EMBC_MAX_TABLE_NAME)
        return FAIL(error, EMBC_INVALID, "a table name has %d bytes at most, but this one has %zu",
                    EMBC_MAX_TABLE_NAME, strlen(name));
    struct request request = {.type = MESSAGE_DECLARE_TABLE, .declare.spec = *spec};
    memcpy(request.declare.name, name, strlen(name) + 1);
    embc_table_info info;
    TRY(request_table(client, &request, &info, error));
    return attach(client, &info, table, error);
}

embc_status embc_tables(embc_client *client, embc_table_info **tables, size_t *count,
                        embc_error *error) {
    struct request request = {.type = MESSAGE_DESCRIBE};
    return request_list(client, &request, (void **)tables, count, error);
}

embc_status embc_open_table(embc_client *client, const char *name, embc_table **table,
                            embc_error *error) {
    *table = NULL;
    if (!name)
        return FAIL(error, EMBC_INVALID, "the table's name is NULL");
    embc_table_info *infos;
    size_t count, i = 0;
    TRY(embc_tables(client, &infos, &count, error));
    while (i < count && strcmp(infos[i].name, name) != 0)
        i++;
    embc_status status = i < count
                             ? attach(client, &infos[i], table, error)
                             : FAIL(error, EMBC_NOT_FOUND, "the model has no table \"%s\"", name);
    free(infos);
    return status;
}

const char *embc_table_name(const embc_table *table) {
    return table->name;
}

const embc_table_spec *embc_table_get_spec(const embc_table *table) {
    return &table->spec;
}

embc_status embc_describe(const embc_table *table, embc_table_info *info, embc_error *error) {
    struct request request = {.type = MESSAGE_DESCRIBE};
    TRY(table_id(NULL, table, &request.table.id, error));
    return request_table(table->client, &request, info, error);
}

embc_status embc_drop_table(embc_table *table, embc_error *error) {
    struct request request = {.type = MESSAGE_DROP_TABLE};
    TRY(table_id(NULL, table, &request.table.id, error));
    return request_handle(table->client, &request, NULL, error);
}

embc_status embc_advance(embc_client *client, const embc_table *table, uint64_t step,
                         embc_error *error) {
    struct request request = {.type = MESSAGE_ADVANCE, .table.step = step};
    if (table)
        TRY(table_id(client, table, &request.table.id, error));
    return request_handle(client, &request, NULL, error);
}
