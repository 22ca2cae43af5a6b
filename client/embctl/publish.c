/* publish. It keeps nothing but the folder, so it goes on from there after any crash. A link is
 * written under another name, and renamed once it is durable. */
#include "client/embctl/commands.h"
#include "client/embctl/rounds.h"
#include "client/files/manifest.h"
#include "client/files/source.h"
#include "client/lib/client.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Without --chain, a chain ends once its deltas outweigh its full export, within these bounds. */
enum { FEWEST_DELTAS = 16, MOST_DELTAS = 1000 };
enum { LONGEST_STRIDE = 16 }; /* in multiples of --every-steps */

struct publisher {
    struct rounds rounds;
    uint32_t shard, shards;
    enum packing packing; /* from --dtype */
    bool state;           /* it publishes optimizer state too */
    char draft[PATH_MAX]; /* where it writes a link, and where it moves one to delete it */
    embc_link last_state; /* that of its last link, or zeros if that cannot be read */
    bool refused;         /* no delta can follow that link */
    uint64_t awaited_step, missed_step; /* or 0 */

    /* The sizes of its links in one chain, so far as they have been added up. */
    uint64_t weighed_chain, weighed_links, full_bytes, delta_bytes;
};

static bool is_own(const struct publisher *publisher, const struct link_name *link) {
    return link->shard == publisher->shard && link->shards == publisher->shards;
}

/* Its last link in a chain before this one, or NULL. */
static const struct link_name *last_own(const struct publisher *publisher, uint64_t before_chain) {
    const struct link_list *links = &publisher->rounds.links;
    for (size_t i = links->count; i-- > 0;)
        if (is_own(publisher, &links->items[i]) && links->items[i].chain < before_chain)
            return &links->items[i];
    return NULL;
}

/* ---- Files ---- */

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *where) {
    (void)about, (void)kind, (void)where;
    return remove(path);
}

static embc_status remove_draft(const struct publisher *publisher, embc_error *error) {
    if (nftw(publisher->draft, remove_entry, 4, FTW_DEPTH | FTW_PHYS) && errno != ENOENT)
        return file_blame(publisher->draft, file_failure("remove", error), error);
    return EMBC_OK;
}

/* Whether each shard has a link of this one's chain and step. It must be shard 0's. */
static bool all_shards_meet(const struct link_list *links, const struct link_name *first) {
    uint32_t met = 0;
    for (const struct link_name *link = first;
         link < links->items + links->count && link->chain == first->chain; link++)
        met += link->shards == first->shards && link->shard == met && link->step == first->step;
    return met == first->shards;
}

/* The newest chain before this one that a follower can begin, or 0. */
static uint64_t last_servable(const struct link_list *links, uint64_t before_chain) {
    for (size_t i = links->count; i-- > 0;) {
        const struct link_name *link = &links->items[i];
        if (link->chain < before_chain && !link->shard && all_shards_meet(links, link))
            return link->chain;
    }
    return 0;
}

/* A follower that is behind starts from the newest full export. The chain before that stays for
 * those that are reading it, or that still wait for the newest to be copied. Among shards, that may
 * be one which the others never joined, so the last that they did stays too. */
static embc_status prune(const struct publisher *publisher, uint64_t chain, embc_error *error) {
    const struct rounds *rounds = &publisher->rounds;
    const struct link_name *kept = last_own(publisher, chain), *link = rounds->links.items;
    uint64_t servable = last_servable(&rounds->links, chain);
    for (; kept && link->chain < kept->chain; link++) {
        if (link->chain == servable ||
            (!is_own(publisher, link) && (link->shards == publisher->shards || publisher->shard)))
            continue;
        struct link_path path = link_path(rounds->folder, link);
        if (rename(path.text, publisher->draft))
            return file_blame(path.text, file_failure("remove", error), error);
        TRY(remove_draft(publisher, error));
    }
    return EMBC_OK;
}

static uint64_t tree_bytes; /* nftw() passes no context */

static int add_size(const char *path, const struct stat *about, int kind, struct FTW *where) {
    (void)path, (void)where;
    tree_bytes += kind == FTW_F ? (uint64_t)about->st_size : 0;
    return 0;
}

/* ---- Choosing the next link ---- */

/* A chain with a link missing is of no use to a new follower. */
static bool has_gap(const struct publisher *publisher, const struct link_name *last) {
    const struct link_name *first = last;
    while (first > publisher->rounds.links.items && is_own(publisher, first - 1) &&
           first[-1].chain == last->chain && first[-1].index + 1 == first->index)
        first--;
    return first->index > 0;
}

/* For a chain with no gap. */
static bool is_long(struct publisher *publisher, const struct link_name *last) {
    const struct rounds *rounds = &publisher->rounds;
    const struct link_name *first = last - last->index;
    if (rounds->run->arguments.given[OPTION_CHAIN])
        return last->index >= rounds->run->arguments.chain;
    if (publisher->weighed_chain != last->chain)
        publisher->weighed_links = publisher->full_bytes = publisher->delta_bytes = 0;
    for (publisher->weighed_chain = last->chain; publisher->weighed_links <= last->index;) {
        const struct link_name *link = first + publisher->weighed_links++;
        tree_bytes = 0;
        nftw(link_path(rounds->folder, link).text, add_size, 4, FTW_PHYS);
        *(link->index ? &publisher->delta_bytes : &publisher->full_bytes) += tree_bytes;
    }
    return last->index >= MOST_DELTAS ||
           (last->index >= FEWEST_DELTAS && publisher->delta_bytes >= publisher->full_bytes);
}

enum form { FORM_SAME, FORM_OTHER, FORM_UNREADABLE };

/* A delta in another form would leave a follower with some rows in each. */
static enum form form_of(const struct publisher *publisher, const struct link_name *link) {
    struct link_path folder = link_path(publisher->rounds.folder, link);
    struct manifest manifest = {0};
    enum form form = manifest_read(folder.text, &manifest, NULL) ? FORM_UNREADABLE : FORM_SAME;
    if (form == FORM_SAME && manifest.count) {
        char path[PATH_MAX];
        struct row_source source = {0};
        if (file_path(path, folder.text, manifest.entries->file, NULL) ||
            source_open(path, NULL, &source, NULL))
            form = FORM_UNREADABLE;
        else if (source.shard.packing != publisher->packing ||
                 source.shard.state != publisher->state)
            form = FORM_OTHER;
        source_close(&source);
    }
    manifest_free(&manifest);
    return form;
}

static uint64_t new_chain(const struct link_list *links) {
    return links->count ? links->items[links->count - 1].chain + 1 : 1;
}

/* A shard joins the chain that another has begun. `*changed` is false if there is nothing to do. */
static embc_status choose_link(struct publisher *publisher, const struct link_name *last,
                               struct link_name *next, bool *changed, embc_error *error) {
    const struct rounds *rounds = &publisher->rounds;
    const struct link_list *links = &rounds->links;
    const struct link_name *newest = links->count ? &links->items[links->count - 1] : NULL;
    embc_link now, *then = &publisher->last_state;
    TRY(embc_position(rounds->run->client, &now, error));
    if (!last || embc_link_of(link_path(rounds->folder, last).text, then, NULL))
        *then = (embc_link){0};
    bool same_history = then->source == now.source && then->history == now.history;
    *next = (struct link_name){
        .chain = new_chain(links), .shard = publisher->shard, .shards = publisher->shards};
    *changed = true;
    if (last && newest && last->chain == newest->chain) {
        enum form form = form_of(publisher, last);
        bool moved = !same_history || now.changed || now.sequence != then->sequence;
        bool broken = has_gap(publisher, last) || form == FORM_UNREADABLE;
        /* A follower goes by the state, and would take the new link for the one that it has. */
        if (!moved && form == FORM_OTHER)
            return FAIL(error, EMBC_CONFLICT,
                        "%s has these rows with another --dtype or --weights-only; name a new "
                        "folder, or wait until the model changes",
                        rounds->folder);
        *changed = moved || broken;
        if (then->source && (same_history || publisher->shards == 1) && !publisher->refused &&
            !broken && form == FORM_SAME && !is_long(publisher, last)) {
            next->chain = last->chain;
            next->index = last->index + 1;
        }
    } else if (newest && publisher->shards > 1 && newest->shards == publisher->shards) {
        next->chain = newest->chain;
    }
    return EMBC_OK;
}

/* Whether another shard has come this far in the chain. */
static bool has_reached(const struct link_list *links, uint64_t chain, uint64_t step) {
    for (size_t i = 0; i < links->count; i++)
        if (links->items[i].chain == chain && links->items[i].step >= step)
            return true;
    return false;
}

/* Only the draft shows whether a delta could be made, and whether the model has a new history.
 *
 * After a restore or a restart, a shard must begin a chain itself: the others' links may be of
 * steps that have been undone. One with no earlier link cannot tell, so it joins only ahead of
 * them. */
static embc_status place_draft(struct publisher *publisher, const struct link_name *last,
                               struct link_name *next, embc_error *error) {
    const struct link_list *links = &publisher->rounds.links;
    embc_link own;
    TRY(embc_link_of(publisher->draft, &own, error));
    next->step = own.step_count;
    bool doubtful = publisher->shards > 1 && (last ? own.history != publisher->last_state.history
                                                   : has_reached(links, next->chain, next->step));
    publisher->refused = doubtful && own.is_delta;
    if (doubtful || (next->index && !own.is_delta)) {
        next->chain = new_chain(links);
        next->index = 0;
    }
    return EMBC_OK;
}

/* ---- Agreed steps ---- */

/* A shard that has missed steps goes on to a rounder one, so that the slow ones still meet. */
static uint64_t next_agreed_step(const struct rounds *rounds, uint64_t now) {
    uint64_t stride = rounds->run->arguments.every_steps;
    uint64_t passed = rounds->has_link ? now - min_u64(now, rounds->link.step) : 0;
    for (unsigned times = 1; times < LONGEST_STRIDE && stride <= passed; times *= 2)
        stride *= 2;
    return round_up(now + 1, stride);
}

static embc_status hold_at(const struct run *run, uint64_t step, uint64_t *now, embc_error *error) {
    return request_handle(run->client, &(struct request){.type = MESSAGE_HOLD, .handle = step}, now,
                          error);
}

/* Once `*reached`, the daemon holds the model at `*step` until the export has begun. */
static embc_status await_step(struct publisher *publisher, const struct link_name *parent,
                              uint64_t *step, bool *reached, embc_error *error) {
    const struct run *run = publisher->rounds.run;
    uint64_t now, every = run->arguments.every_steps;
    TRY(embc_step_count(run->client, &now, error));
    if (publisher->awaited_step < max_u64(now, 1) ||
        (publisher->awaited_step - now) / every > LONGEST_STRIDE)
        publisher->awaited_step = next_agreed_step(&publisher->rounds, now);
    bool due =
        now % every == 0 && now != publisher->missed_step && (!parent || parent->step != now);
    *step = due ? now : publisher->awaited_step;
    TRY(hold_at(run, *step, &now, error));
    *reached = now == *step;
    if (now > *step)
        publisher->missed_step = *step;
    if (now >= publisher->awaited_step)
        publisher->awaited_step = 0;
    return EMBC_OK;
}

/* ---- A round ---- */

/* A job that was resized may have kept the arguments for its old size. */
static embc_status check_label(const struct publisher *publisher, embc_error *error) {
    static const char prefix[] = SHARD_LABELS "shard ";
    const struct run *run = publisher->rounds.run;
    char own[64];
    snprintf(own, sizeof own, "%s%u of %u", prefix, publisher->shard, publisher->shards);
    embc_table_info *tables;
    size_t count;
    TRY(embc_tables(run->client, &tables, &count, error));
    embc_status status = EMBC_OK;
    for (size_t i = 0; i < count; i++)
        if (strncmp(tables[i].name, prefix, strlen(prefix)) == 0 &&
            strcmp(tables[i].name, own) != 0)
            status = FAIL(error, EMBC_CONFLICT, "model \"%s\" holds %s, and --shard is %u/%u",
                          run->model, tables[i].name + strlen(SHARD_LABELS), publisher->shard,
                          publisher->shards);
    free(tables);
    return status;
}

static embc_status publish_link(struct publisher *publisher, const struct link_name *last,
                                struct link_name *next, const uint64_t *agreed, embc_error *error) {
    struct rounds *rounds = &publisher->rounds;
    if (rounds->run->arguments.given[OPTION_SHARD])
        TRY(check_label(publisher, error));
    struct link_path after;
    if (next->index)
        after = link_path(rounds->folder, last);
    embc_transfer moved;
    next->unix_ms = unix_ms_now();
    embc_status status = export_as_asked(rounds->run, publisher->draft, NULL,
                                         next->index ? after.text : NULL, true, &moved, error);
    rounds->fatal = status == EMBC_INVALID;
    TRY(status);
    TRY(place_draft(publisher, last, next, error));
    if (publisher->refused || (agreed && next->step != *agreed)) {
        rounds->again = true;
        return EMBC_OK;
    }
    struct link_path path = link_path(rounds->folder, next);
    if (rename(publisher->draft, path.text))
        return file_blame(path.text, file_failure("create", error), error);
    TRY(file_blame(rounds->folder, file_sync_path(rounds->folder, error), error));
    uint64_t now = next->step;
    embc_step_count(rounds->run->client, &now, NULL);
    rounds_report(rounds, "Published", next, !next->index, &moved, now - min_u64(now, next->step));
    return prune(publisher, next->chain, error);
}

static embc_status publish_round(struct rounds *rounds, embc_error *error) {
    struct publisher *publisher = CONTAINER_OF(rounds, struct publisher, rounds);
    const struct link_name *last = last_own(publisher, UINT64_MAX);
    struct link_name next;
    bool changed, reached = true;
    uint64_t step;
    bool by_steps = rounds->run->arguments.given[OPTION_EVERY_STEPS];
    TRY(remove_draft(publisher, error));
    TRY(choose_link(publisher, last, &next, &changed, error));
    if (!changed) {
        rounds->has_link = true;
        rounds->link = *last;
        rounds->current_ms = unix_ms_now();
        if (!by_steps || rounds->run->arguments.given[OPTION_ONCE])
            return EMBC_OK;
    }
    if (by_steps)
        TRY(await_step(publisher, next.index || !changed ? last : NULL, &step, &reached, error));
    rounds->again = !reached;
    if (!reached)
        return EMBC_OK;
    embc_status status = publish_link(publisher, last, &next, by_steps ? &step : NULL, error);
    if (status && by_steps) /* the export may have failed before it took its view */
        hold_at(rounds->run, 0, NULL, NULL);
    return status;
}

/* ---- The command ---- */

static embc_status parse_shard(struct run *run, struct publisher *publisher, embc_error *error) {
    const char *const *given = run->arguments.given;
    if (given[OPTION_EVERY] && given[OPTION_EVERY_STEPS])
        return MISUSE(run, error, "publish takes either --every or --every-steps");
    if (run->arguments.every_steps > MAX_STEP)
        return MISUSE(run, error, "--every-steps takes 2^62 at most");
    if (!given[OPTION_SHARD])
        return EMBC_OK;
    char *end;
    uint64_t shard = strtoull(given[OPTION_SHARD], &end, 10);
    uint64_t shards = end > given[OPTION_SHARD] && *end == '/' ? strtoull(end + 1, &end, 10) : 0;
    if (*end || shard >= shards || shards > MOST_SHARDS)
        return MISUSE(run, error, "--shard takes I/N, with I from 0 to N - 1, not \"%s\"",
                      given[OPTION_SHARD]);
    if (!given[OPTION_EVERY_STEPS])
        return MISUSE(run, error, "shards publish at agreed steps, so --shard needs --every-steps");
    publisher->shard = (uint32_t)shard;
    publisher->shards = (uint32_t)shards;
    return EMBC_OK;
}

/* The lock lasts until the process ends. */
static embc_status claim_folder(struct publisher *publisher, embc_error *error) {
    const char *folder = publisher->rounds.folder;
    char name[64], path[PATH_MAX];
    snprintf(name, sizeof name, ".draft-%u", publisher->shard);
    TRY(file_path(publisher->draft, folder, name, error));
    snprintf(name, sizeof name, ".lock-%u", publisher->shard);
    TRY(file_path(path, folder, name, error));
    TRY(file_make_folder(folder, &(bool){false}, error));
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock >= 0 && !flock(lock, LOCK_EX | LOCK_NB))
        return EMBC_OK;
    if (errno == EWOULDBLOCK)
        return FAIL(error, EMBC_CONFLICT, "another embctl is publishing into %s", folder);
    return file_blame(path, file_failure("lock", error), error);
}

embc_status command_publish(struct run *run, embc_error *error) {
    const struct arguments *arguments = &run->arguments;
    double period = arguments->given[OPTION_EVERY] ? arguments->every : 10;
    struct publisher publisher = {
        .rounds = {.run = run,
                   .folder = arguments->operands[0],
                   .reach = REACH_MODEL,
                   .period = arguments->given[OPTION_EVERY_STEPS] ? 0 : period,
                   .perform = publish_round},
        .shards = 1,
        .state = !arguments->given[OPTION_WEIGHTS_ONLY]};
    TRY(parse_shard(run, &publisher, error));
    TRY(packing_choose(arguments->given[OPTION_DTYPE], publisher.state, &publisher.packing, error));
    TRY(claim_folder(&publisher, error));
    return rounds_run(&publisher.rounds, error);
}
