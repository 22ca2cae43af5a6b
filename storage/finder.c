#include "storage/finder.h"

#include "protocol/base/memory.h"
#include "storage/guide_cache.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* A run that is open for reading. It passes from one lineup to the next. */
struct source {
    struct run *run;
    struct run_facts facts;
    struct file *file;
    uint64_t first_page; /* its number in the cache */
    uint32_t page_count;
    uint32_t lineups;
};

struct member {
    struct entry_key first, last;
    struct source *source;
};

/* The runs at one time. It never changes. */
struct lineup {
    uint32_t readers; /* under the finder's lock */
    uint32_t layer_count;
    size_t count;
    size_t *layer_starts; /* [layer_count + 1], into `members` */
    struct member *members;
    struct source **by_id;
};

struct finder {
    struct guide_cache *cache;
    struct io *io;
    pthread_mutex_t lock;
    pthread_cond_t unread;
    struct lineup *lineup; /* or NULL */
};

/* ---- Lineups ---- */

static embc_status open_source(struct finder *finder, struct run *run, struct source **out,
                               embc_error *error) {
    struct run_facts facts = run_facts(run);
    struct source *source = memory_new(1, sizeof *source);
    int number = source ? file_open(finder->io, run_path(run).text, &source->file) : ENOMEM;
    if (number) {
        free(source);
        return disk_fail(error, number, "open", run_path(run).text);
    }
    source->run = run_hold(run);
    source->facts = facts;
    source->page_count = (uint32_t)((facts.size - facts.table_bytes) / sizeof(struct guide_page));
    source->first_page = guide_cache_number(finder->cache, source->page_count);
    *out = source;
    return EMBC_OK;
}

static void free_lineup(struct finder *finder, struct lineup *lineup) {
    if (!lineup)
        return;
    for (size_t i = 0; i < lineup->count; i++) {
        struct source *source = lineup->members[i].source;
        if (--source->lineups)
            continue;
        guide_cache_forget(finder->cache, source->first_page, source->page_count);
        file_close(source->file);
        run_release(source->run);
        free(source);
    }
    free(lineup->layer_starts);
    free(lineup->members);
    free(lineup->by_id);
    free(lineup);
}

static int by_id(const void *left, const void *right) {
    uint64_t a = (*(struct source *const *)left)->facts.id;
    uint64_t b = (*(struct source *const *)right)->facts.id;
    return (a > b) - (a < b);
}

static struct source *source_in(const struct lineup *lineup, const struct run *run) {
    const struct source *like = &(struct source){.facts = run_facts(run)};
    struct source **found =
        lineup ? bsearch(&like, lineup->by_id, lineup->count, sizeof(struct source *), by_id)
               : NULL;
    return found ? *found : NULL;
}

static embc_status line_up(struct finder *finder, struct lineup *lineup,
                           const struct listed_run *runs, size_t count, embc_error *error) {
    if (!lineup || !(lineup->layer_starts = memory_new(count + 1, sizeof(size_t))) ||
        !(lineup->members = memory_new(count, sizeof(struct member))) ||
        !(lineup->by_id = memory_new(count, sizeof(struct source *))))
        return FAIL_NO_MEMORY(error, "the list of runs");
    for (const struct listed_run *listed = runs; listed < runs + count; listed++) {
        struct source *source = source_in(finder->lineup, listed->run);
        if (!source)
            TRY(open_source(finder, listed->run, &source, error));
        source->lineups++;
        lineup->by_id[lineup->count] = source;
        lineup->members[lineup->count++] = (struct member){listed->first, listed->last, source};
        lineup->layer_count = listed->layer + 1;
        lineup->layer_starts[lineup->layer_count] = lineup->count;
    }
    qsort(lineup->by_id, count, sizeof(struct source *), by_id);
    return EMBC_OK;
}

struct finder *finder_create(struct guide_cache *cache, struct io *io) {
    struct finder *finder = memory_new(1, sizeof *finder);
    if (!finder)
        return NULL;
    *finder = (struct finder){.cache = cache, .io = io};
    pthread_mutex_init(&finder->lock, NULL);
    pthread_cond_init(&finder->unread, NULL);
    return finder;
}

void finder_destroy(struct finder *finder) {
    if (!finder)
        return;
    free_lineup(finder, finder->lineup);
    pthread_cond_destroy(&finder->unread);
    pthread_mutex_destroy(&finder->lock);
    free(finder);
}

embc_status finder_follow(struct finder *finder, const struct listed_run *runs, size_t count,
                          embc_error *error) {
    struct lineup *fresh = memory_new(1, sizeof *fresh), *unused = fresh;
    embc_status status = line_up(finder, fresh, runs, count, error);
    if (status == EMBC_OK) {
        pthread_mutex_lock(&finder->lock);
        unused = finder->lineup;
        finder->lineup = fresh;
        while (unused && unused->readers)
            pthread_cond_wait(&finder->unread, &finder->lock);
        pthread_mutex_unlock(&finder->lock);
    }
    free_lineup(finder, unused);
    return status;
}

/* ---- Reading ---- */

enum quest_state {
    QUEST_LOOKING,
    QUEST_NEEDS_PAGE,
    QUEST_HAS_CANDIDATE,
    QUEST_FOUND,
};

/* One row's way down the layers. If it is still looking after the last, there is no such row. */
struct quest {
    struct row_read *row;
    struct entry_key key;
    enum quest_state state;
    uint32_t layer;
    uint32_t passed; /* candidates in this layer that were other keys' */
    const struct source *source;
    struct guide_spot spot;
    const struct guide_page *page;
    struct guide_lead lead;
    struct entry_start start;
    const struct file_read *read; /* of its page; or of its start, followed by that of its row */
};

struct search {
    struct guide_cache *cache;
    const struct lineup *lineup;
    struct quest quests[FINDER_ROWS];
    struct quest *end;
    struct file_read reads[MAX_FILE_READS];
    unsigned read_count;
    struct guide_page pages[FINDER_ROWS];
    unsigned page_count;
};

static const struct source *source_for(const struct lineup *lineup, const struct quest *quest) {
    const struct member *low = lineup->members + lineup->layer_starts[quest->layer];
    const struct member *end = lineup->members + lineup->layer_starts[quest->layer + 1];
    for (const struct member *high = end; low < high;) {
        const struct member *middle = low + (high - low) / 2;
        if (entry_key_before(&middle->last, &quest->key))
            low = middle + 1;
        else
            high = middle;
    }
    return low < end && !entry_key_before(&quest->key, &low->first) ? low->source : NULL;
}

static void consult_page(struct quest *quest) {
    quest->lead = guide_candidate(quest->page, quest->spot, quest->passed);
    quest->state = quest->lead.offset ? QUEST_HAS_CANDIDATE : QUEST_LOOKING;
    if (!quest->lead.offset) {
        quest->layer++;
        quest->passed = 0;
    }
}

/* In several passes, so that the waits for memory overlap. */
static void look_in_layer(struct search *search, uint32_t layer) {
    struct quest *asking[FINDER_ROWS];
    uint64_t numbers[FINDER_ROWS];
    const struct guide_page *pages[FINDER_ROWS];
    unsigned count = 0;
    for (struct quest *quest = search->quests; quest < search->end; quest++) {
        if (quest->state != QUEST_LOOKING || quest->layer != layer)
            continue;
        const struct source *source = quest->source = source_for(search->lineup, quest);
        if (!source) {
            quest->layer++;
            continue;
        }
        quest->spot = guide_spot_of(&quest->key, source->facts.tail_checksum, source->page_count);
        numbers[count] = source->first_page + quest->spot.page;
        asking[count++] = quest;
    }
    if (count)
        guide_cache_find(search->cache, numbers, count, pages);
    for (unsigned i = 0; i < count; i++) {
        asking[i]->page = pages[i];
        if (pages[i])
            __builtin_prefetch(&pages[i]->buckets[asking[i]->spot.bucket], 0, 2);
        else
            asking[i]->state = QUEST_NEEDS_PAGE;
    }
    for (unsigned i = 0; i < count; i++)
        if (pages[i])
            consult_page(asking[i]);
}

static const struct file_read *add_read(struct search *search, const struct quest *quest,
                                        uint64_t offset, size_t size, void *buffer) {
    struct file_read *read = &search->reads[search->read_count++];
    *read = (struct file_read){quest->source->file, offset, size, buffer, 0};
    return read;
}

static void ask_for_page(struct search *search, struct quest *quest) {
    for (const struct quest *other = search->quests; other < quest; other++) {
        if (other->state == QUEST_NEEDS_PAGE && other->source == quest->source &&
            other->spot.page == quest->spot.page) {
            quest->page = other->page;
            quest->read = NULL;
            return;
        }
    }
    struct guide_page *page = &search->pages[search->page_count++];
    uint64_t offset = quest->source->facts.table_bytes + quest->spot.page * sizeof *page;
    quest->page = page;
    quest->read = add_read(search, quest, offset, sizeof *page, page);
}

static void ask_for_entry(struct search *search, struct quest *quest) {
    quest->read = add_read(search, quest, quest->lead.offset, sizeof quest->start, &quest->start);
    add_read(search, quest, quest->lead.offset + sizeof quest->start, quest->row->size,
             quest->row->bytes);
}

static embc_status damaged(const struct quest *quest, const char *part, embc_error *error) {
    return FAIL(error, EMBC_CORRUPT, "%s is damaged: %s does not match its checksum",
                run_path(quest->source->run).text, part);
}

static embc_status check_read(const struct quest *quest, const struct file_read *read,
                              embc_error *error) {
    return read->error ? disk_fail(error, read->error, "read", run_path(quest->source->run).text)
                       : EMBC_OK;
}

static embc_status take_page(struct search *search, struct quest *quest, embc_error *error) {
    const struct source *source = quest->source;
    if (quest->read) {
        TRY(check_read(quest, quest->read, error));
        if (quest->read->size != sizeof *quest->page ||
            !guide_page_is_whole(quest->page, source->facts.tail_checksum, quest->spot.page))
            return damaged(quest, "its guide", error);
        guide_cache_add(search->cache, source->first_page + quest->spot.page, quest->page);
    }
    consult_page(quest);
    return EMBC_OK;
}

static embc_status take_entry(struct quest *quest, embc_error *error) {
    TRY(check_read(quest, &quest->read[0], error));
    TRY(check_read(quest, &quest->read[1], error));
    enum entry_verdict verdict = quest->read[0].size == sizeof quest->start
                                     ? entry_check(&quest->start, quest->lead.proof, quest->row)
                                     : ENTRY_DAMAGED;
    if (verdict == ENTRY_DAMAGED)
        return damaged(quest, "a row", error);
    quest->row->found = verdict == ENTRY_WANTED;
    quest->row->stamp = quest->start.head.stamp;
    quest->state = quest->row->found ? QUEST_FOUND : QUEST_LOOKING;
    quest->passed++;
    return EMBC_OK;
}

/* Each round takes every row as far as RAM allows, and then goes to the disk for all. */
static embc_status run_search(struct search *search, embc_error *error) {
    for (;;) {
        guide_cache_enter(search->cache);
        for (uint32_t layer = 0; layer < search->lineup->layer_count; layer++)
            look_in_layer(search, layer);
        guide_cache_leave(search->cache);

        search->read_count = search->page_count = 0;
        for (struct quest *quest = search->quests; quest < search->end; quest++) {
            if (quest->state == QUEST_NEEDS_PAGE)
                ask_for_page(search, quest);
            else if (quest->state == QUEST_HAS_CANDIDATE)
                ask_for_entry(search, quest);
        }
        if (!search->read_count)
            return EMBC_OK;
        file_read(search->reads, search->read_count);
        for (struct quest *quest = search->quests; quest < search->end; quest++) {
            if (quest->state == QUEST_NEEDS_PAGE)
                TRY(take_page(search, quest, error));
            else if (quest->state == QUEST_HAS_CANDIDATE)
                TRY(take_entry(quest, error));
        }
    }
}

embc_status finder_read(struct finder *finder, const struct ordered *order, size_t count,
                        struct row_read *rows, embc_error *error) {
    pthread_mutex_lock(&finder->lock);
    struct lineup *lineup = finder->lineup;
    lineup->readers++;
    pthread_mutex_unlock(&finder->lock);

    struct search search;
    search.cache = finder->cache;
    search.lineup = lineup;
    search.end = search.quests + count;
    for (size_t i = 0; i < count; i++)
        search.quests[i] = (struct quest){.row = &rows[order[i].place],
                                          .key = entry_key_of(order[i].table, order[i].key)};
    embc_status status = run_search(&search, error);

    pthread_mutex_lock(&finder->lock);
    if (--lineup->readers == 0 && lineup != finder->lineup)
        pthread_cond_signal(&finder->unread);
    pthread_mutex_unlock(&finder->lock);
    return status;
}
