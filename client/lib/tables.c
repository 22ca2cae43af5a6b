/* Table handles. A name and a declaration have one handle on a connection. */
#include "client/lib/client.h"
#include "client/lib/public_structs.h"
#include "protocol/options.h"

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

static embc_status attach(embc_client *client, const struct table_info *info, embc_table **attached,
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
        table->public_spec = public_spec(&info->spec);
        memcpy(table->name, info->name, sizeof table->name);
        client->tables = table;
    }
    client_unlock(client);
    *attached = table;
    return table ? EMBC_OK : FAIL_NO_MEMORY(error, "a table");
}

static embc_status request_table(embc_client *client, struct request *request,
                                 struct table_info *info, embc_error *error) {
    void *items;
    size_t count;
    TRY(request_list(client, request, &items, &count, error));
    if (count == 1)
        *info = *(struct table_info *)items;
    free(items);
    return count == 1 ? EMBC_OK : FAIL(error, EMBC_PROTOCOL, "the daemon gave %zu tables", count);
}

embc_status table_declare(embc_client *client, const char *name, const struct table_spec *spec,
                          embc_table **table, embc_error *error) {
    *table = NULL;
    if (strlen(name) > EMBC_MAX_TABLE_NAME)
        return FAIL(error, EMBC_INVALID, "a table name has %d bytes at most, but this one has %zu",
                    EMBC_MAX_TABLE_NAME, strlen(name));
    struct request request = {.type = MESSAGE_DECLARE_TABLE, .declare.spec = *spec};
    memcpy(request.declare.name, name, strlen(name) + 1);
    struct table_info info;
    TRY(request_table(client, &request, &info, error));
    return attach(client, &info, table, error);
}

embc_status embc_declare_table_with(embc_client *client, const char *name,
                                    const embc_table_spec *spec, const embc_option *options,
                                    size_t option_count, embc_table **table, embc_error *error) {
    *table = NULL;
    if (!name || !spec)
        return FAIL(error, EMBC_INVALID, "a table needs a name and a spec");
    struct table_spec whole = table_spec_of(spec);
    TRY(options_apply(&table_options, options, option_count, &whole, error));
    return table_declare(client, name, &whole, table, error);
}

embc_status embc_declare_table(embc_client *client, const char *name, const embc_table_spec *spec,
                               embc_table **table, embc_error *error) {
    return embc_declare_table_with(client, name, spec, NULL, 0, table, error);
}

embc_status tables_describe(embc_client *client, const embc_table *table,
                            struct table_info **tables, size_t *count, embc_error *error) {
    struct request request = {.type = MESSAGE_DESCRIBE};
    if (table)
        TRY(table_id(client, table, &request.table.id, error));
    return request_list(client, &request, (void **)tables, count, error);
}

embc_status embc_tables(embc_client *client, embc_table_info **tables, size_t *count,
                        embc_error *error) {
    struct table_info *described;
    *tables = NULL;
    TRY(tables_describe(client, NULL, &described, count, error));
    *tables = public_infos(described, *count);
    free(described);
    return *tables ? EMBC_OK : FAIL_NO_MEMORY(error, "a list");
}

embc_status embc_describe_details(embc_client *client, const embc_table *table,
                                  embc_table_details **tables, size_t *count, embc_error *error) {
    struct table_info *described;
    *tables = NULL;
    TRY(tables_describe(client, table, &described, count, error));
    *tables = public_details(described, *count);
    free(described);
    return *tables ? EMBC_OK : FAIL_NO_MEMORY(error, "a list");
}

embc_status embc_open_table(embc_client *client, const char *name, embc_table **table,
                            embc_error *error) {
    *table = NULL;
    if (!name)
        return FAIL(error, EMBC_INVALID, "the table's name is NULL");
    struct table_info *infos;
    size_t count, i = 0;
    TRY(tables_describe(client, NULL, &infos, &count, error));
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
    return &table->public_spec;
}

embc_status embc_describe(const embc_table *table, embc_table_info *info, embc_error *error) {
    struct request request = {.type = MESSAGE_DESCRIBE};
    struct table_info described;
    TRY(table_id(NULL, table, &request.table.id, error));
    TRY(request_table(table->client, &request, &described, error));
    *info = public_info(&described);
    return EMBC_OK;
}

embc_status embc_alter(const embc_table *table, const embc_option *options, size_t option_count,
                       embc_error *error) {
    struct request request = {.type = MESSAGE_ALTER};
    struct alter_request *alter = &request.alter;
    TRY(table_id(NULL, table, &alter->table, error));
    TRY(options_apply(&retention_options, options, option_count, &alter->values, error));
    for (size_t i = 0; i < option_count; i++) {
        alter->named.ttl_steps |= strcmp(options[i].name, "ttl_steps") == 0;
        alter->named.admit_after |= strcmp(options[i].name, "admit_after") == 0;
        alter->named.max_rows |= strcmp(options[i].name, "max_rows") == 0;
    }
    alter->values.admit_after += !alter->values.admit_after;
    return request_table(table->client, &request, &(struct table_info){0}, error);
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
