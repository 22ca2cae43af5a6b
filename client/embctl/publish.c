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

/* One with a link missing is of no use to a new follower, so it is long enough too. */
static bool is_long(struct publisher *publisher, const struct link_name *last) {
    const struct rounds *rounds = &publisher->rounds;
    const struct link_name *first = last;
    while (first > rounds->links.items && is_own(publisher, first - 1) &&
           first[-1].chain == last->chain && first[-1].index + 1 == first->index)
        first--;
    if (first->index)
        return true;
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

/* A delta in another form would leave a follower with some rows in each. */
static bool has_same_form(const struct rounds *rounds, const struct link_name *link) {
    const char *const *given = rounds->run->arguments.given;
    struct link_path folder = link_path(rounds->folder, link);
    struct manifest manifest = {0};
    bool same = !manifest_read(folder.text, &manifest, NULL);
    if (same && manifest.count) {
        char path[PATH_MAX];
        struct row_source source = {0};
        enum packing packing;
        same = !packing_choose(given[OPTION_DTYPE], false, &packing, NULL) &&
               !file_path(path, folder.text, manifest.entries->file, NULL) &&
               !source_open(path, NULL, &source, NULL) && source.shard.packing == packing &&
               source.shard.state == !given[OPTION_WEIGHTS_ONLY];
        source_close(&source);
    }
    manifest_free(&manifest);
    return same;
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
        *changed = !same_history || now.changed || now.sequence != then->sequence;
        if (then->source && (same_history || publisher->shards == 1) && !publisher->refused &&
            !is_long(publisher, last) && has_same_form(rounds, last)) {
            next->chain = last->chain;
            next->index = last->index + 1;
        }
    } else if (newest && publisher->shards > 1 && newest->shards == publisher->shards) {
        next->chain = newest->chain;
    }
    return EMBC_OK;
}

/* After a restore or a restart, a shard must begin a chain itself: the others' links may be of
 * steps that have been undone. The model shows its new history only once it has been exported. */
static embc_status leave_undone_chain(struct publisher *publisher, struct link_name *next,
                                      embc_error *error) {
    embc_link own;
    TRY(embc_link_of(publisher->draft, &own, error));
    if (own.history != publisher->last_state.history) {
        publisher->refused = next->index > 0;
        next->chain = new_chain(&publisher->rounds.links);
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

static embc_status write_draft(struct publisher *publisher, const struct link_name *parent,
                               embc_transfer *moved, embc_error *error) {
    struct run *run = publisher->rounds.run;
    struct link_path after;
    if (parent)
        after = link_path(publisher->rounds.folder, parent);
    embc_status status =
        export_as_asked(run, publisher->draft, NULL, parent ? after.text : NULL, moved, error);
    publisher->refused = parent && (status == EMBC_CONFLICT || status == EMBC_INVALID);
    publisher->rounds.fatal = !parent && status == EMBC_INVALID;
    return status;
}

static embc_status publish_link(struct publisher *publisher, const struct link_name *last,
                                struct link_name *next, const uint64_t *agreed, embc_error *error) {
    struct rounds *rounds = &publisher->rounds;
    embc_transfer moved;
    next->unix_ms = unix_ms_now();
    embc_status status = write_draft(publisher, next->index ? last : NULL, &moved, error);
    if (!status && last && publisher->shards > 1)
        status = leave_undone_chain(publisher, next, error);
    if (publisher->refused || (!status && agreed && moved.step_count != *agreed)) {
        rounds->again = true;
        return EMBC_OK;
    }
    TRY(status);
    next->step = moved.step_count;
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
    }
    if (by_steps)
        TRY(await_step(publisher, next.index || !changed ? last : NULL, &step, &reached, error));
    rounds->again = !reached;
    if (!reached || (!changed && !by_steps))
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
        .shards = 1};
    TRY(parse_shard(run, &publisher, error));
    TRY(claim_folder(&publisher, error));
    return rounds_run(&publisher.rounds, error);
}
