#include "daemon/server/outbox.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

struct attachment {
    size_t offset; /* of the frame whose first byte carries it */
    int descriptor;
};

static struct attachment *attachments_of(const struct outbox *outbox, size_t *count) {
    *count = outbox->attachments.size / sizeof(struct attachment);
    return (struct attachment *)outbox->attachments.bytes;
}

static embc_status append(struct outbox *outbox, const struct reply *reply, int descriptor,
                          embc_error *error) {
    struct attachment attachment = {outbox->frames.size, descriptor};
    struct byte_buffer *list = &outbox->attachments;
    if (descriptor >= 0 && !byte_buffer_reserve(list, sizeof attachment))
        return FAIL_NO_MEMORY(error, "a reply");
    TRY(reply_encode(reply, &outbox->frames, error));
    if (descriptor >= 0) {
        memcpy(list->bytes + list->size, &attachment, sizeof attachment);
        list->size += sizeof attachment;
    }
    return EMBC_OK;
}

bool outbox_add(struct outbox *outbox, const struct reply *reply, int descriptor) {
    embc_error error;
    if (!append(outbox, reply, descriptor, &error) || reply->progress)
        return true;
    if (descriptor >= 0)
        close(descriptor);
    struct reply refusal = {
        .id = reply->id, .type = reply->type, .status = error.status, .message = error.message};
    return !append(outbox, &refusal, -1, NULL);
}

static ssize_t send_bytes(int socket, void *bytes, size_t size, int descriptor) {
    if (descriptor < 0)
        return send(socket, bytes, size, MSG_NOSIGNAL);
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof descriptor)];
    } control = {.space = {0}};
    struct iovec part = {bytes, size};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    control.header.cmsg_len = CMSG_LEN(sizeof descriptor);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    return sendmsg(socket, &message, MSG_NOSIGNAL);
}

static bool may_attach(struct outbox *outbox, int socket, uint32_t most_unread) {
    int unread_bytes = 0;
    if (outbox->unread_descriptors >= most_unread &&
        (ioctl(socket, SIOCOUTQ, &unread_bytes) != 0 || unread_bytes == 0))
        outbox->unread_descriptors = 0;
    return outbox->unread_descriptors < most_unread;
}

enum outbox_outcome outbox_send(struct outbox *outbox, int socket, uint32_t most_unread) {
    while (outbox->sent < outbox->frames.size) {
        size_t count;
        struct attachment *next = attachments_of(outbox, &count);
        bool attached = count && next->offset == outbox->sent;
        if (attached && !may_attach(outbox, socket, most_unread))
            return OUTBOX_HELD;
        size_t end = count > attached ? next[attached].offset : outbox->frames.size;
        ssize_t taken = send_bytes(socket, outbox->frames.bytes + outbox->sent, end - outbox->sent,
                                   attached ? next->descriptor : -1);
        if (taken < 0 && errno == ETOOMANYREFS)
            return OUTBOX_HELD;
        if (taken < 0)
            return errno == EAGAIN || errno == EINTR ? OUTBOX_FLOWING : OUTBOX_BROKEN;
        outbox->sent += (size_t)taken;
        if (attached) {
            close(next->descriptor);
            outbox->unread_descriptors++;
            outbox->attachments.size -= sizeof *next;
            memmove(next, next + 1, outbox->attachments.size);
        }
    }
    outbox->frames.size = outbox->sent = 0;
    return OUTBOX_FLOWING;
}

void outbox_clear(struct outbox *outbox) {
    size_t count;
    const struct attachment *attachments = attachments_of(outbox, &count);
    for (size_t i = 0; i < count; i++)
        close(attachments[i].descriptor);
    free(outbox->attachments.bytes);
    free(outbox->frames.bytes);
    *outbox = (struct outbox){.unread_descriptors = outbox->unread_descriptors};
}
