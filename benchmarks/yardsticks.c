/* What Inline's loop is measured against, and a sender fast enough to outrun it. Neither loop parses. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <linux/netfilter.h>
#include <libnetfilter_queue/libnetfilter_queue.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { BATCH = 64, SLOT = 66624 };

struct listener {
    struct nfq_handle *handle;
    struct nfq_q_handle *queue;
    const char *accepts; /* one byte for each packet, used round and round */
    long cycle, seen;
};

static char slots[BATCH][SLOT];

static int next_verdict(struct listener *self) {
    return self->accepts[self->seen++ % self->cycle] ? NF_ACCEPT : NF_DROP;
}

static int answer(struct nfq_q_handle *queue, struct nfgenmsg *header, struct nfq_data *packet, void *self) {
    return nfq_set_verdict(queue, ntohl(nfq_get_msg_packet_hdr(packet)->packet_id), next_verdict(self), 0, NULL);
}

struct listener *listen_on(int number, int length, int whole, const char *accepts, long cycle) {
    struct listener *self = calloc(1, sizeof *self);
    *self = (struct listener){.handle = nfq_open(), .accepts = accepts, .cycle = cycle};
    if (!self->handle || !(self->queue = nfq_create_queue(self->handle, number, answer, self)))
        return NULL;
    nfq_set_mode(self->queue, NFQNL_COPY_PACKET, whole ? 65535 : 2048);
    nfq_set_queue_maxlen(self->queue, length);
    nfq_set_queue_flags(self->queue, NFQA_CFG_F_GSO, whole ? 0 : NFQA_CFG_F_GSO);
    nfnl_rcvbufsiz(nfq_nfnlh(self->handle), length * 2048);
    return self;
}

void stop(struct listener *self) {
    nfq_close(self->handle);
    free(self);
}

/* The C yardstick: libnetfilter_queue, with one read and one verdict for each packet. */
long drain_singly(struct listener *self) {
    long size;
    while ((size = recv(nfq_fd(self->handle), slots[0], SLOT, MSG_DONTWAIT)) > 0)
        nfq_handle_packet(self->handle, slots[0], size);
    return self->seen;
}

/* The batch floor: one read and one send for each batch, and one message for each run of a verdict. */
long drain_in_batches(struct listener *self) {
    struct verdict {
        struct nlmsghdr header;
        struct nfgenmsg queue;
        struct nlattr attribute;
        struct nfqnl_msg_verdict_hdr value;
    } verdicts[BATCH];
    struct iovec spans[BATCH];
    struct mmsghdr messages[BATCH];
    for (int i = 0; i < BATCH; i++) {
        spans[i] = (struct iovec){slots[i], SLOT};
        messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &spans[i], .msg_iovlen = 1}};
    }
    int count, fd = nfq_fd(self->handle);
    while ((count = recvmmsg(fd, messages, BATCH, MSG_DONTWAIT, NULL)) > 0) {
        int runs = 0;
        for (int i = 0; i < count; i++) {
            struct nfgenmsg *queue = NLMSG_DATA(slots[i]);
            struct nfqnl_msg_packet_hdr *packet = (void *)((char *)(queue + 1) + NLA_HDRLEN);
            uint32_t verdict = htonl(next_verdict(self));
            if (runs == 0 || verdicts[runs - 1].value.verdict != verdict)
                runs++;
            verdicts[runs - 1] = (struct verdict){
                {sizeof(struct verdict), NFNL_SUBSYS_QUEUE << 8 | NFQNL_MSG_VERDICT_BATCH, NLM_F_REQUEST},
                *queue,
                {NLA_HDRLEN + sizeof(struct nfqnl_msg_verdict_hdr), NFQA_VERDICT_HDR},
                {verdict, packet->packet_id}};
        }
        send(fd, verdicts, runs * sizeof(struct verdict), 0);
    }
    return self->seen;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Makes a SYN a new one: its port goes up and its sequence number down, so that its checksum stays. */
static void renew(char *frame) {
    enum { PORT_AT = 34, SEQUENCE_AT = 38 };
    uint16_t *port = (void *)(frame + PORT_AT), *sequence = (void *)(frame + SEQUENCE_AT);
    *port = *port % 0xFFFF + 1;
    *sequence = (*sequence + 0xFFFE) % 0xFFFF;
}

/* Sends `count` frames of one size round and round on a bound packet socket, and returns how many left.
   With `tries`, they are SYNs. A round then lasts a second, and each is renewed after so many rounds. */
long offer(int fd, char *frames, int size, int count, int tries, double rate, double duration) {
    enum { BURST = 16 };
    struct iovec spans[BURST];
    struct mmsghdr messages[BURST];
    long sent = 0, round = 0, before_round = 0;
    for (double start = seconds(), now = start; now - start < duration; now = seconds()) {
        double early = (sent + BURST) / rate - (now - start);
        if (early > 0) {
            usleep(1 + 1e6 * early);
            continue;
        }
        if (tries && now - start >= round + 1)
            round++, before_round = sent;
        for (int i = 0; i < BURST; i++) {
            long at = (sent - before_round + i) % count;
            if (tries && (round + at) % tries == 0)
                renew(frames + at * size);
            spans[i] = (struct iovec){frames + at * size, size};
            messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &spans[i], .msg_iovlen = 1}};
        }
        int left = sendmmsg(fd, messages, BURST, 0);
        sent += left > 0 ? left : 0;
    }
    return sent;
}

/* Sends the same frames, each only once an earlier one has been answered, and returns how many were. The
   socket must receive the answers. It goes on from frame `*next`. */
long converse(int fd, char *frames, int size, int count, long *next, double duration) {
    enum { WINDOW = 32, PATIENCE_MS = 100 };
    long answered = 0, waiting = 0;
    for (double start = seconds(); waiting || seconds() - start < duration;) {
        for (; waiting < WINDOW && seconds() - start < duration; waiting++)
            send(fd, frames + (*next)++ % count * size, size, 0);
        if (poll(&(struct pollfd){fd, POLLIN}, 1, PATIENCE_MS) < 1)
            waiting = 0;
        for (; waiting && recv(fd, slots[0], SLOT, MSG_DONTWAIT) > 0; waiting--)
            answered++;
    }
    return answered;
}
