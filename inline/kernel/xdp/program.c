/* Drops, as they arrive, packets that the chains or a worker would drop anyway.

   It has no policy of its own. `layout.py` writes the structures below, and while the maps are empty every
   packet passes. To pass a packet is always safe, because it then meets the chains, so whatever is in doubt
   passes. Each entry has a deadline, on the monotonic clock.

   One body serves tc's ingress and XDP. */

#include <stdbool.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define SECOND 1000000000ULL
#define MAX_ROWS 64
#define QUERY_WORDS 16
#define SLIP_COUNTERS 65536
#define SAMPLED_BYTES 128
#define SHORTEST_HEADERS (ETH_HLEN + sizeof(struct iphdr) + sizeof(struct udphdr))
#define TRIES_APART 3 /* the second try, the third, and all later ones */

#define MAP(name, kind, flags, key_type, value_type) \
    struct {                                         \
        __uint(type, BPF_MAP_TYPE_##kind);           \
        __uint(map_flags, flags);                    \
        __type(key, key_type);                       \
        __type(value, value_type);                   \
    } name SEC(".maps")

struct settings {
    __u64 attended_until; /* tc may keep the program when the daemon has gone */
    __u64 peers_known_until;
    __u64 seed, inner_secret, outer_secret, buckets;
    __u64 challenges_per_second, first_syns_per_second, queries_per_second, samples_per_second;
    __u8 tcp_ports[65536 / 8]; /* a bit for each that is protected */
};

static const __u32 ONLY = 0;
MAP(the_settings, ARRAY, BPF_F_MMAPABLE, __u32, struct settings);

#include "frame.h"
#include "packet.h"
#include "syn_cache.h"
#include "peers.h"

struct prefix {
    __u32 length; /* in bits, counting those of the version */
    __u32 version;
    __be64 high, low;
};

struct endpoint {
    struct address address;
    __u32 version, port;
};

struct lease {
    __u64 until;
    __u32 dropped, answered; /* its counters */
};

struct service_key {
    __u32 length;
    __u16 version, port; /* 0 for every port that has no entry of its own */
    __be64 high, low;
};

struct service {
    struct lease lease;
    __u32 may_challenge, repeats_per_second;
};

struct question_key {
    __u32 length, unused;
    struct endpoint server;
    __be64 high, low; /* the client's address */
};

struct question {
    struct lease lease;
    __u64 booked_until;
    __u32 size;
    __u16 slips_one_in;
    bool slips_by_client;
    __u64 mask[QUERY_WORDS], query[QUERY_WORDS], slip[QUERY_WORDS];
};

struct range {
    __u16 first, last;
};

enum action { END, PASS, DROP, DROP_UNSOLICITED };

/* A filter, or a part of one. */
struct row {
    struct address to, to_mask, source, source_mask;
    __u64 until;
    __u32 counter;
    struct range ports, source_ports, length;
    __u8 action, version, protocol, flags_set, flags_clear;
};

struct count {
    __u64 packets, bytes;
};

struct sample {
    __u64 at;
    __u32 counter, weight, size;
    __u8 bytes[SAMPLED_BYTES];
};

#define BLOCKED 0 /* the counter of all blocks */

MAP(blocked, LPM_TRIE, BPF_F_NO_PREALLOC, struct prefix, __u64);
MAP(spared, LPM_TRIE, BPF_F_NO_PREALLOC, struct prefix, __u64);
MAP(known_good, LRU_HASH, 0, __u64, __u64);
MAP(services, LPM_TRIE, BPF_F_NO_PREALLOC, struct service_key, struct service);
MAP(questions, LPM_TRIE, BPF_F_NO_PREALLOC, struct question_key, struct question);
MAP(slip_counters, ARRAY, 0, __u32, __u32);
/* All the rows are one value, so that they are replaced in one step. */
MAP(filters, HASH, BPF_F_NO_PREALLOC, __u32, struct row[MAX_ROWS]);
MAP(counters, PERCPU_ARRAY, 0, __u32, struct count);
MAP(repeats_booked, ARRAY, 0, __u32, __u64[TRIES_APART]); /* by a lease's first counter */
MAP(unsampled, PERCPU_ARRAY, 0, __u32, __u32);

struct {
    __uint(type, BPF_MAP_TYPE_QUEUE);
    __type(value, struct sample);
} samples SEC(".maps");

/* Cores race for these, which lets a few more through and does no harm. */
__u64 samples_booked, challenges_booked, first_syns_booked;

/* As `engine.gcra`, with a burst of a quarter of a second. */
static __always_inline bool allows(__u64 *booked_until, __u64 per_second, __u64 now)
{
    __u64 booked = *booked_until > now ? *booked_until : now;
    if (!per_second || booked - now >= SECOND / 4)
        return false;
    *booked_until = booked + SECOND / per_second;
    return true;
}

static __always_inline void count(__u32 counter, const struct packet *packet)
{
    struct count *count = bpf_map_lookup_elem(&counters, &counter);
    if (count) {
        count->packets++;
        count->bytes += packet->length;
    }
}

/* A copy stands for all that this core has dropped since the last one. */
static __always_inline void sample(struct frame frame, const struct settings *own,
                                   const struct packet *packet, __u32 counter, __u64 now)
{
    __u32 *weight = bpf_map_lookup_elem(&unsampled, &ONLY);
    if (!weight)
        return;
    ++*weight;
    if (!allows(&samples_booked, own->samples_per_second, now))
        return;
    struct sample copy = {.at = now, .counter = counter, .weight = *weight};
    __u32 *word = START(frame) + (packet->ip_at & 0x1F);
    for (; copy.size < SAMPLED_BYTES && FITS(word, frame); copy.size += sizeof *word)
        *(__u32 *)(copy.bytes + copy.size) = *word++;
    bpf_map_push_elem(&samples, &copy, BPF_EXIST);
    *weight = 0;
}

static __always_inline __u64 *listing(void *list, const struct packet *packet)
{
    struct address source = packet->source;
    struct prefix key = {32 + 128, packet->version, bpf_cpu_to_be64(source.high),
                         bpf_cpu_to_be64(source.low)};
    return bpf_map_lookup_elem(list, &key);
}

static __always_inline bool holds(struct range range, __u16 value)
{
    return range.first <= value && value <= range.last;
}

static __always_inline bool is_blocked(const struct packet *packet, __u64 now)
{
    __u64 *until = listing(&blocked, packet);
    struct range dhcp = packet->version == 4 ? (struct range){67, 68} : (struct range){546, 547};
    bool is_dhcp = packet->protocol == UDP && holds(dhcp, packet->port) && holds(dhcp, packet->source_port);
    /* The chains know which of these belong to an SSH session of this host's, and drop the rest. */
    bool is_in_session = packet->protocol == TCP && (packet->flags & (SYN | ACK)) == ACK;
    return until && !is_dhcp && !is_in_session && !packet->is_error && now < *until &&
           !listing(&spared, packet);
}

static __always_inline bool is_within(struct address address, struct address network, struct address mask)
{
    return !(((address.high ^ network.high) & mask.high) | ((address.low ^ network.low) & mask.low));
}

/* Not static, so that the verifier checks it once, and not once for each row. */
__noinline int fits(const struct row *row, const struct packet *packet)
{
    return row && packet && row->version == packet->version &&
           is_within(packet->destination, row->to, row->to_mask) &&
           (!row->protocol || row->protocol == packet->protocol) &&
           holds(row->source_ports, packet->source_port) && holds(row->ports, packet->port) &&
           is_within(packet->source, row->source, row->source_mask) && holds(row->length, packet->length) &&
           (packet->flags & (row->flags_set | row->flags_clear)) == row->flags_set;
}

/* The first row that fits decides. */
static __always_inline bool is_filtered(struct frame frame, const struct settings *own,
                                        const struct packet *packet, __u64 now)
{
    const struct row *row = bpf_map_lookup_elem(&filters, &ONLY);
    for (int left = MAX_ROWS; row && left && row->action != END; left--, row++) {
        if (!fits(row, packet))
            continue;
        __u32 counter = row->counter;
        if (row->action == PASS || now >= row->until || listing(&spared, packet))
            return false;
        if (row->action == DROP_UNSOLICITED && !is_unsolicited(frame, own, packet, now))
            return false;
        count(counter, packet);
        sample(frame, own, packet, counter, now);
        return true;
    }
    return false;
}

/* The client repeats its SYN sooner than a worker could note its answer. */
static __always_inline void note_answer(const struct settings *settings, __u64 source_key,
                                        const struct packet *reset, __u64 now)
{
    __u32 sequence = reset->sequence + distance(settings, source_key);
    struct dropped_syn syn = recall(settings, mix(source_key, sequence), now);
    if (syn.flags & CHALLENGED) {
        syn.flags |= ANSWERED;
        keep(settings, source_key, reset->version, sequence, syn, now);
        store(settings, port_key(source_key, reset->source_port), MARK, now, now);
    }
}

static __always_inline bool is_proven(__u64 key, __u64 now)
{
    __u64 *until = bpf_map_lookup_elem(&known_good, &key);
    return until && now < *until;
}

/* What `wire.tcp_reply` builds. */
static __always_inline enum verdict send_challenge(struct frame frame, const struct packet *syn,
                                                   __u32 number)
{
    struct tcphdr reply = {
        .source = bpf_htons(syn->port),
        .dest = bpf_htons(syn->source_port),
        .seq = bpf_htonl(~number),
        .ack_seq = bpf_htonl(number),
        .doff = sizeof reply / 4,
        .ack = 1,
        .window = 0xFFFF,
    };
    return send_back(frame, syn, &reply, sizeof reply, sizeof reply, &reply.check);
}

static __always_inline struct service *service_for(const struct settings *own, const struct packet *packet)
{
    struct service_key key = {
        .length = 8 * (sizeof key - sizeof key.length),
        .version = packet->version,
        .port = packet->port,
        .high = bpf_cpu_to_be64(packet->destination.high),
        .low = bpf_cpu_to_be64(packet->destination.low),
    };
    struct service *service = bpf_map_lookup_elem(&services, &key);
    if (service || !(own->tcp_ports[packet->port / 8] >> packet->port % 8 & 1))
        return service;
    key.port = 0;
    return bpf_map_lookup_elem(&services, &key);
}

/* The refusals of `admission`. A SYN with any claim to a way in goes on to the worker. */
static __always_inline enum verdict judge_tcp(struct frame frame, const struct settings *own,
                                              const struct packet *packet)
{
    struct service *service = service_for(own, packet);
    if (!service)
        return PASS_ON;
    __u64 now = bpf_ktime_get_ns(); /* the workers' own clock, since they share the cache */
    if (now >= service->lease.until)
        return PASS_ON;
    __u64 source_key = key_of(own, packet->source);
    if (packet->flags & RST) {
        note_answer(own, source_key, packet, now);
        return PASS_ON;
    }
    struct address client = {packet->source.high, packet->version == 4 ? packet->source.low : 0};
    if (is_proven(key_of(own, client), now) || listing(&spared, packet))
        return PASS_ON;

    struct dropped_syn syn = recall(own, mix(source_key, packet->sequence), now);
    if (!syn.tries) {
        if (find(own, port_key(source_key, packet->source_port), now))
            return PASS_ON;
        syn = recall(own, mix(own->seed ^ packet->version, packet->sequence), now);
    }
    if (syn.flags & ANSWERED)
        return PASS_ON;
    bool is_early = syn.tries && now - syn.tried_at < SOONEST_REPEAT, is_repeat = syn.tries && !is_early;
    if (is_early)
        syn.early_repeats += syn.early_repeats < MAX_COUNT;
    else
        syn.tries += syn.tries < MAX_COUNT, syn.tried_at = now;
    if (is_repeat) {
        __u64 *booked = bpf_map_lookup_elem(&repeats_booked, &service->lease.dropped);
        if (!booked || !service->may_challenge)
            return PASS_ON;
        if (allows(booked + (syn.tries == 2 ? 0 : syn.tries == 3 ? 1 : 2), service->repeats_per_second, now))
            return PASS_ON;
    } else if (allows(&first_syns_booked, own->first_syns_per_second, now)) {
        return PASS_ON;
    }

    bool has_ignored_one = syn.flags & CHALLENGED && syn.tries % 2 && syn.tries < MAX_COUNT;
    bool challenges =
        service->may_challenge &&
        (is_repeat ? !has_ignored_one : allows(&challenges_booked, own->challenges_per_second, now));
    syn.flags |= challenges ? CHALLENGED : 0;
    keep(own, source_key, packet->version, packet->sequence, syn, now);
    count(challenges ? service->lease.answered : service->lease.dropped, packet);
    sample(frame, own, packet, service->lease.dropped, now);
    return challenges ? send_challenge(frame, packet, packet->sequence - distance(own, source_key))
                      : DISCARD;
}

/* A copy of a query that a worker is intercepting. */
static __always_inline enum verdict judge_udp(struct frame frame, const struct settings *own,
                                              const struct packet *packet, struct question *question,
                                              __u64 now)
{
    struct {
        struct udphdr header;
        __u64 words[QUERY_WORDS];
    } udp = {};
    __u64 size = sizeof udp.header + question->size, differences = 0;
    if (size > sizeof udp || packet->length != ip_size(packet) + size ||
        load_bytes(frame, packet->ip_at + ip_size(packet), &udp, bounded(size, sizeof udp)))
        return PASS_ON;
    for (int i = 0; i < QUERY_WORDS; i++) {
        differences |= (udp.words[i] ^ question->query[i]) & question->mask[i];
        udp.words[i] = (udp.words[i] & ~question->mask[i]) | (question->slip[i] & question->mask[i]);
    }
    if (differences || now >= question->lease.until)
        return PASS_ON;
    __u64 source_key = key_of(own, packet->source);
    if (is_proven(source_key, now) || listing(&spared, packet) ||
        allows(&question->booked_until, own->queries_per_second, now))
        return PASS_ON;

    __u32 index = question->slips_by_client ? (source_key + question->lease.dropped) % SLIP_COUNTERS
                                            : question->lease.dropped;
    __u32 *turn = bpf_map_lookup_elem(&slip_counters, &index);
    bool slips = turn && question->slips_one_in && ((*turn)++ + index) % question->slips_one_in == 0;
    count(slips ? question->lease.answered : question->lease.dropped, packet);
    udp.header = (struct udphdr){bpf_htons(packet->port), bpf_htons(packet->source_port), bpf_htons(size)};
    return slips ? send_back(frame, packet, &udp, size, sizeof udp, &udp.header.check) : DISCARD;
}

static __always_inline struct question *question_for(const struct packet *packet)
{
    struct question_key key = {
        .length = 8 * (sizeof key - sizeof key.length),
        .server = {packet->destination, packet->version, packet->port},
        .high = bpf_cpu_to_be64(packet->source.high),
        .low = bpf_cpu_to_be64(packet->source.low),
    };
    return bpf_map_lookup_elem(&questions, &key);
}

static __always_inline enum verdict judge(struct frame frame)
{
    const struct settings *own = bpf_map_lookup_elem(&the_settings, &ONLY);
    struct packet packet = {};
    __u64 now = bpf_ktime_get_coarse_ns();
    if (!own || now >= own->attended_until || !read_packet(frame, &packet) || was_encrypted(frame))
        return PASS_ON;
    if (is_blocked(&packet, now)) {
        count(BLOCKED, &packet);
        return DISCARD;
    }
    if (packet.is_fragment)
        return PASS_ON;
    if (is_filtered(frame, own, &packet, now))
        return DISCARD;
    if (packet.protocol == UDP) {
        struct question *question = question_for(&packet);
        return question ? judge_udp(frame, own, &packet, question, now) : PASS_ON;
    }
    bool is_syn = (packet.flags & (SYN | ACK)) == SYN;
    return is_syn || packet.flags & RST ? judge_tcp(frame, own, &packet) : PASS_ON;
}

SEC("xdp.frags")
int inline_xdp(struct xdp_md *context)
{
    enum verdict verdict = judge((struct frame){context, false});
    return verdict == PASS_ON ? XDP_PASS : verdict == DISCARD ? XDP_DROP : XDP_TX;
}

/* A frame with a VLAN tag comes here again on the VLAN's own interface, unless it is bridged. One for another
   MAC address never meets the chains, and one that GRO has joined is of a flow and not of a flood. */
SEC("tc")
int inline_ingress(struct __sk_buff *skb)
{
    if (skb->vlan_present || skb->pkt_type != PACKET_HOST || skb->gso_size)
        return TC_ACT_UNSPEC;
    struct frame frame = {skb, true};
    /* Some drivers leave all but the Ethernet header in pages. */
    if (START(frame) + SHORTEST_HEADERS > END_OF(frame) && skb->len >= SHORTEST_HEADERS)
        bpf_skb_pull_data(skb, skb->len < SAMPLED_BYTES ? skb->len : SAMPLED_BYTES);
    enum verdict verdict = judge(frame);
    if (verdict == SEND_BACK)
        return bpf_redirect(skb->ifindex, 0);
    return verdict == DISCARD ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}
