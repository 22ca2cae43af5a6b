#include "kernels/host_buffer.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The seals keep a client from shrinking the file, which would fault the daemon. Sets errno. */
static char *map_sealed(int descriptor, size_t bytes) {
    if (ftruncate(descriptor, (off_t)bytes) != 0 ||
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return NULL;
    char *host = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (host == MAP_FAILED)
        return NULL;
    madvise(host, bytes, MADV_HUGEPAGE);
    return host;
}

static embc_status create_shared(struct buffer *buffer, embc_error *error) {
    if (fault_strikes(FAULT_ALLOC))
        return FAIL_NO_MEMORY(error, "a shared buffer");
    int descriptor = memfd_create("embcache", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    buffer->host = descriptor < 0 ? NULL : map_sealed(descriptor, buffer->bytes);
    if (buffer->host) {
        buffer->descriptor = descriptor;
        return EMBC_OK;
    }
    int cause = errno;
    if (descriptor >= 0)
        close(descriptor);
    embc_status status = cause == EMFILE || cause == ENFILE ? EMBC_LIMIT : EMBC_NO_MEMORY;
    return FAIL(error, status, "cannot make a shared buffer of %s: %s",
                size_text(buffer->bytes).text, strerror(cause));
}

embc_status host_buffer_create(enum buffer_kind kind, size_t bytes, struct buffer *buffer,
                               embc_error *error) {
    *buffer = (struct buffer){.kind = kind, .descriptor = -1};
    if (bytes > INT64_MAX / 2)
        return FAIL_NO_MEMORY(error, "a buffer");
    buffer->bytes = round_up(max_u64(bytes, 1), (uint64_t)sysconf(_SC_PAGESIZE));
    if (kind == BUFFER_HOST)
        return create_shared(buffer, error);
    buffer->host = memory_map(buffer->bytes);
    return buffer->host ? EMBC_OK : FAIL_NO_MEMORY(error, "a staging buffer");
}

void host_buffer_destroy(struct buffer *buffer) {
    if (buffer->kind == BUFFER_STAGING)
        memory_unmap(buffer->host, buffer->bytes);
    else if (buffer->host)
        munmap(buffer->host, buffer->bytes);
    if (buffer->descriptor >= 0)
        close(buffer->descriptor);
    *buffer = (struct buffer){.kind = buffer->kind, .descriptor = -1};
}
