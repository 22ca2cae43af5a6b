#include "daemon/model/live_bytes.h"

/* A deletion counts for as long as it is remembered, even if its key has a row again. */
static uint64_t live_bytes(const struct table_info *table, uint32_t row_bytes) {
    uint64_t absences = table->waiting + table->deletions - table->expiry.deletions;
    return table->rows * (row_bytes + ROW_OVERHEAD_BYTES) +
           absences * (sizeof(struct absence) + ROW_OVERHEAD_BYTES);
}

void model_report_live_bytes(const struct model *model) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < model->table_count; i++) {
        const struct table *table = model->tables[i];
        if (!table->dead)
            bytes += live_bytes(&table->record.info, table->layout.row_bytes);
    }
    store_set_live_bytes(model->store, bytes);
}

uint64_t catalog_live_bytes(const struct catalog *catalog) {
    struct model_record record = {0};
    bool decoded = catalog_decode(catalog->bytes, catalog->size, &record, NULL) == EMBC_OK;
    uint64_t bytes = 0;
    for (uint32_t i = 0; decoded && i < record.table_count; i++) {
        const struct table_info *table = &record.tables[i].info;
        bytes += live_bytes(table, row_layout_of(table->name, &table->spec).row_bytes);
    }
    model_record_clear(&record);
    return decoded ? bytes : LIVE_BYTES_UNKNOWN;
}
