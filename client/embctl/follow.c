/* follow. The model's record of what it has imported says where it stands in the folder, so it goes
 * on from there after any crash. A link that does not import, as when it is half copied, changes
 * nothing and is tried again. */
#include "client/embctl/commands.h"
#include "client/embctl/rounds.h"
#include "client/files/chain.h"
#include "client/lib/history.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>

/* Some adjacent links of one shard. */
struct link_span {
    const struct link_name *begin, *end;
};

struct follower {
    struct rounds rounds;
    embc_link *imported;
    size_t imported_count;
    bool uncommitted;
};

/* One chain, as the follower stands to it. */
struct chain_view {
    struct link_span all;
    uint32_t shards;
    const struct link_name *served; /* shard 0's link that the model has, if it is in this chain */
    struct link_span *due;          /* [shards]: the links to import next */
};

/* ---- Choosing links ---- */

static bool is_imported(const struct follower *follower, const struct link_name *link) {
    embc_link own = {0};
    for (size_t i = 0; i < follower->imported_count; i++) {
        const embc_link *mark = &follower->imported[i];
        if (mark->step_count != link->step)
            continue;
        if (!own.source && embc_link_of(link_path(follower->rounds.folder, link).text, &own, NULL))
            return false;
        if (mark->source == own.source && mark->history == own.history &&
            mark->sequence == own.sequence)
            return true;
    }
    return false;
}

/* The last of a shard's links that the model has, or NULL. */
static const struct link_name *find_imported(const struct follower *follower,
                                             struct link_span own) {
    while (own.end > own.begin)
        if (is_imported(follower, --own.end))
            return own.end;
    return NULL;
}

/* Gives each shard the links that follow the model's without a gap, or else those from the start.
 */
static void find_due(const struct follower *follower, struct chain_view *chain) {
    for (const struct link_name *link = chain->all.begin; link < chain->all.end; link++) {
        struct link_span *own = &chain->due[link->shard];
        *own = (struct link_span){own->begin ? own->begin : link, link + 1};
    }
    bool inside = true;
    for (uint32_t shard = 0; inside && shard < chain->shards; shard++)
        inside = find_imported(follower, chain->due[shard]);
    for (uint32_t shard = 0; shard < chain->shards; shard++) {
        struct link_span *due = &chain->due[shard];
        const struct link_name *had = inside ? find_imported(follower, *due) : NULL;
        const struct link_name *link = due->begin = had ? had + 1 : due->begin;
        for (uint64_t index = had ? had->index + 1 : 0; link < due->end && link->index == index;
             index++)
            link++;
        due->end = link;
        chain->served = shard ? chain->served : had;
    }
}

/* Whether the link is a delta that the model has passed already. A full export does not count,
 * since a trainer that is restored publishes an earlier state again. */
static bool is_behind(const struct follower *follower, const struct link_name *link,
                      const embc_link *mark) {
    embc_link own;
    return link->index && link->step <= mark->step_count &&
           !embc_link_of(link_path(follower->rounds.folder, link).text, &own, NULL) &&
           own.source == mark->source && own.history == mark->history &&
           own.sequence < mark->sequence;
}

/* The link that the model has may be missing or unreadable for now. Beginning the chain again would
 * then take the model back. */
static embc_status check_none_lost(const struct follower *follower, struct link_span all,
                                   embc_error *error) {
    for (const struct link_name *link = all.begin; link < all.end; link++) {
        bool after_gap =
            link > all.begin && link[-1].shard == link->shard && link[-1].index + 1 < link->index;
        bool is_last = link + 1 == all.end || link[1].shard != link->shard;
        for (size_t i = 0; i < follower->imported_count; i++) {
            uint64_t step = follower->imported[i].step_count;
            if (is_last && is_behind(follower, link, &follower->imported[i]))
                return FAIL(error, EMBC_NOT_FOUND, "the link after %s is missing",
                            link_path(follower->rounds.folder, link).text);
            if (after_gap && link[-1].step <= step && step <= link->step)
                return FAIL(error, EMBC_NOT_FOUND, "the link before %s is missing",
                            link_path(follower->rounds.folder, link).text);
            if (link->step == step)
                TRY(embc_link_of(link_path(follower->rounds.folder, link).text, &(embc_link){0},
                                 error));
        }
    }
    return EMBC_OK;
}

/* The step of the shard that is furthest in the newest chain. */
static uint64_t newest_step(const struct link_list *links) {
    uint64_t step = 0;
    for (size_t i = 0; i < links->count; i++)
        if (links->items[i].chain == links->items[links->count - 1].chain)
            step = max_u64(step, links->items[i].step);
    return step;
}

static const struct link_name *link_at_step(struct link_span span, uint64_t step) {
    while (span.begin < span.end && span.begin->step != step)
        span.begin++;
    return span.begin < span.end ? span.begin : NULL;
}

/* Ends each shard's due links at the first step that all have. False if there is none. */
static bool stop_at_common_step(struct chain_view *chain) {
    for (const struct link_name *link = chain->due->begin; link < chain->due->end; link++) {
        uint32_t shard = 0;
        while (shard < chain->shards && link_at_step(chain->due[shard], link->step))
            shard++;
        if (shard < chain->shards)
            continue;
        while (shard-- > 0)
            chain->due[shard].end = link_at_step(chain->due[shard], link->step) + 1;
        return true;
    }
    return false;
}

/* ---- Importing ---- */

static embc_status import_paths(struct follower *follower, const struct chain_view *chain,
                                char **paths, embc_error *error) {
    struct rounds *rounds = &follower->rounds;
    const embc_import_options options = {.progress = run_progress, .context = rounds->run};
    const embc_option named[] = {
        {"replace", EMBC_OPTION_COUNT, .count = !chain->served},
        {"also", EMBC_OPTION_POINTER, .pointer = paths + 1},
        {"without", EMBC_OPTION_TEXT, .text = chain->shards > 1 ? SHARD_LABELS : NULL}};
    embc_transfer moved;
    TRY(embc_import_with(rounds->run->client, paths[0], &options, named, COUNT_OF(named), &moved,
                         error));
    const struct link_name *link = chain->due->end - 1;
    uint64_t newest = newest_step(&rounds->links);
    rounds_report(rounds, "Serving", link, !chain->served, &moved,
                  newest - min_u64(newest, link->step));
    follower->uncommitted = rounds->again = true;
    return EMBC_OK;
}

static embc_status import_due(struct follower *follower, const struct chain_view *chain,
                              embc_error *error) {
    char **paths = calloc((size_t)(chain->all.end - chain->all.begin) + 1, sizeof *paths);
    size_t count = 0;
    bool listed = paths;
    for (const struct link_span *due = chain->due; due < chain->due + chain->shards; due++)
        for (const struct link_name *link = due->begin; listed && link < due->end; link++)
            listed = (paths[count++] = strdup(link_path(follower->rounds.folder, link).text));
    embc_status status = listed ? import_paths(follower, chain, paths, error)
                                : FAIL_NO_MEMORY(error, "the list of links");
    while (count)
        free(paths[--count]);
    free(paths);
    return status;
}

/* The model keeps one place for each source, so it could follow only one of two such shards. */
static embc_status check_sources(const struct follower *follower, const struct chain_view *chain,
                                 embc_error *error) {
    embc_link *firsts = calloc(chain->shards, sizeof *firsts);
    embc_status status = firsts ? EMBC_OK : FAIL_NO_MEMORY(error, "the list of links");
    for (uint32_t shard = 0; !status && shard < chain->shards; shard++) {
        struct link_path path = link_path(follower->rounds.folder, chain->due[shard].begin);
        status = embc_link_of(path.text, &firsts[shard], error);
        for (uint32_t other = 0; !status && other < shard; other++)
            if (firsts[other].source == firsts[shard].source)
                status = FAIL(error, EMBC_CONFLICT,
                              "%s: shards %u and %u are from one model, or from forks of one, and "
                              "each shard needs a model of its own",
                              path.text, other, shard);
    }
    free(firsts);
    return status;
}

/* Deltas that the model refuses, as when only one shard has replaced a table, may still be imported
 * together with all the links before them. */
static embc_status advance(struct follower *follower, struct chain_view *chain, embc_error *error) {
    if (chain->served) {
        embc_status status = import_due(follower, chain, error);
        if (status != EMBC_CONFLICT)
            return status;
        for (struct link_span *due = chain->due; due < chain->due + chain->shards; due++) {
            while (due->begin > chain->all.begin && due->begin[-1].shard == due->begin->shard)
                due->begin--;
            if (due->begin->index)
                return status;
        }
        chain->served = NULL;
    }
    TRY(check_sources(follower, chain, error));
    return import_due(follower, chain, error);
}

/* `*inside` says whether the model may be in this chain, so that older ones are of no use. */
static embc_status follow_chain(struct follower *follower, struct link_span all, bool *inside,
                                embc_error *error) {
    struct rounds *rounds = &follower->rounds;
    struct chain_view chain = {all, all.begin->shards,
                               .due = calloc(all.begin->shards, sizeof *chain.due)};
    if (!chain.due)
        return FAIL_NO_MEMORY(error, "the list of links");
    find_due(follower, &chain);
    embc_status status = chain.served ? EMBC_OK : check_none_lost(follower, all, error);
    *inside = chain.served || status;
    if (chain.served) {
        rounds->has_link = true;
        rounds->link = *chain.served;
        if (all.end == rounds->links.items + rounds->links.count &&
            newest_step(&rounds->links) <= chain.served->step &&
            (chain.shards > 1 || chain.served + 1 == all.end))
            rounds->current_ms = unix_ms_now();
    }
    if (!status && stop_at_common_step(&chain))
        status = advance(follower, &chain, error);
    free(chain.due);
    return status;
}

/* While the newest chain cannot be begun, the model goes on along an older one. */
static embc_status follow_chains(struct follower *follower, embc_error *error) {
    struct rounds *rounds = &follower->rounds;
    embc_status first_failure = EMBC_OK;
    embc_error later;
    bool inside = false;
    for (size_t end = rounds->links.count, begin; end && !inside && !rounds->again; end = begin) {
        const struct link_name *links = rounds->links.items, *last = &links[end - 1];
        for (begin = end - 1; begin && links[begin - 1].chain == last->chain &&
                              links[begin - 1].shards == last->shards;)
            begin--;
        embc_status status = follow_chain(follower, (struct link_span){links + begin, links + end},
                                          &inside, first_failure ? &later : error);
        first_failure = first_failure ? first_failure : status;
    }
    return rounds->again ? EMBC_OK : first_failure;
}

/* ---- A round ---- */

/* Whether its rows came with their stamps from an export, and it has not been trained since. */
static bool is_copy(const embc_table_info *table, const struct import_marks *marks) {
    for (uint32_t i = 0; i < marks->count; i++) {
        const struct import_mark *mark = &marks->items[i];
        if (mark->table == mark_table(table->name) && (mark->flags & MARK_STAMPED) &&
            mark->step >= table->step)
            return true;
    }
    return false;
}

/* Following the wrong model would remove its rows. With --replace, the follower then ignores what
 * the model has imported, and so begins with a full export. */
static embc_status check_disposable(struct follower *follower, embc_error *error) {
    struct run *run = follower->rounds.run;
    if (follower->rounds.has_link)
        return EMBC_OK;
    struct reply model;
    embc_table_info *tables = NULL;
    size_t count = 0;
    TRY(history_fetch(run->client, 0, NULL, &model, error));
    embc_status status = embc_tables(run->client, &tables, &count, error);
    for (size_t i = 0; !status && i < count; i++) {
        if (!tables[i].rows || is_copy(&tables[i], &model.history.marks))
            continue;
        follower->imported_count = 0;
        if ((follower->rounds.fatal = !run->arguments.given[OPTION_REPLACE]))
            status = FAIL(error, EMBC_CONFLICT,
                          "table \"%s\" of model \"%s\" has rows of its own, which following would "
                          "remove; name a new model with --model, or add --replace",
                          tables[i].name, run->model);
    }
    free(tables);
    reply_clear(&model);
    return status;
}

static embc_status follow_round(struct rounds *rounds, embc_error *error) {
    struct follower *follower = CONTAINER_OF(rounds, struct follower, rounds);
    struct run *run = rounds->run;
    TRY(embc_imported(run->client, &follower->imported, &follower->imported_count, error));
    embc_status status = check_disposable(follower, error);
    if (!status)
        status = follow_chains(follower, error);
    free(follower->imported);
    if (follower->uncommitted && !rounds->again) {
        TRY(embc_commit(run->client, NULL, error));
        follower->uncommitted = false;
    }
    if (!status && !rounds->has_link)
        return FAIL(error, EMBC_NOT_FOUND, "%s has no full export%s yet", rounds->folder,
                    rounds->links.count && rounds->links.items->shards > 1
                        ? " of every shard, with a step that all have,"
                        : "");
    return status;
}

embc_status command_follow(struct run *run, embc_error *error) {
    const struct arguments *arguments = &run->arguments;
    struct follower follower = {
        .rounds = {.run = run,
                   .folder = arguments->operands[0],
                   .reach = REACH_NEW_MODEL,
                   .period = arguments->given[OPTION_EVERY] ? arguments->every : 0.1,
                   .perform = follow_round}};
    return rounds_run(&follower.rounds, error);
}
