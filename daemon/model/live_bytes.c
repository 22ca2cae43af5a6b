#include "daemon/model/live_bytes.h"

void model_report_live_bytes(const struct model *model) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < model->table_count; i++) {
        const struct table *table = model->tables[i];
        if (!table->dead)
            bytes += table->record.info.rows * (table->layout.row_bytes + ROW_OVERHEAD_BYTES);
    }
    store_set_live_bytes(model->store, bytes);
}

uint64_t catalog_live_bytes(const struct catalog *catalog) {
    struct model_record record = {0};
    bool decoded = catalog_decode(catalog->bytes, catalog->size, &record, NULL) == EMBC_OK;
    uint64_t bytes = 0;
    for (uint32_t i = 0; decoded && i < record.table_count; i++) {
        const struct table_info *table = &record.tables[i].info;
        bytes +=
            table->rows * (row_layout_of(table->name, &table->spec).row_bytes + ROW_OVERHEAD_BYTES);
    }
    model_record_clear(&record);
    return decoded ? bytes : LIVE_BYTES_UNKNOWN;
}
