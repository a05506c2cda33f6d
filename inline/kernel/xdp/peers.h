/* Tells an unsolicited packet from an answer without asking conntrack, which takes CAP_SYS_ADMIN where that
   is a module.

   Conntrack takes a packet for an answer only if something has left for its sender. So the program at tc's
   egress marks each address that is sent anything, and `peers.py` marks those of the flows that conntrack
   already holds. A mark is the time, in a cell that the address shares with others. Nothing is ever evicted,
   and a collision only sends a packet on to the chains. */

#define PEER_CELLS (1 << 20)
#define PEER_UNIT_BITS 30 /* about a second */
#define PEER_UNITS 180

struct peers {
    __u16 cells[PEER_CELLS];
};

MAP(peers, ARRAY, BPF_F_MMAPABLE, __u32, struct peers);

static __always_inline __u16 *peer_cell(const struct settings *settings, struct address address)
{
    struct peers *all = bpf_map_lookup_elem(&peers, &ONLY);
    return all ? &all->cells[key_of(settings, address) & (PEER_CELLS - 1)] : NULL;
}

/* A mark is odd, so that 0 is none. That, and the daemon's finer clock, can put it two units ahead. */
static __always_inline bool is_peer(const struct settings *settings, struct address address, __u64 now)
{
    __u16 *cell = peer_cell(settings, address);
    return !cell || (*cell && (__u16)((now >> PEER_UNIT_BITS) + 2 - *cell) <= PEER_UNITS);
}

static __always_inline bool is_unsolicited(struct frame frame, const struct settings *settings,
                                           const struct packet *packet, __u64 now)
{
    struct packet quoted = {.version = packet->version};
    if (packet->is_error) {
        void *header = START(frame) + (packet->ip_at & 0x1F) + ip_size(packet) + ICMP_HEADER;
        if (!read_ip(frame, header, &quoted) || quoted.protocol != UDP)
            return false;
    }
    /* Other TCP may belong to a connection that conntrack has lost, or answer a challenge. */
    if (packet->protocol == TCP && (packet->flags & (SYN | ACK | RST)) != (SYN | ACK))
        return false;
    /* Clients of NTP, IKE and SIP call from the server's own port, and behind DNAT there may be several. */
    if (packet->protocol == UDP && packet->port == packet->source_port)
        return false;
    if (!has_ports(packet) && !packet->is_error)
        return true;
    struct address sender = packet->source;
    if (packet->is_error)
        sender = quoted.destination;
    return now < settings->peers_known_until && !is_peer(settings, sender, now);
}

/* Whether an answer that `is_unsolicited` looks at could follow. This also reads links with no Ethernet. */
static __always_inline bool invites_answer(struct __sk_buff *skb, struct address *to)
{
    union {
        struct iphdr ip;
        struct ipv6hdr ipv6;
    } header;
    __u32 size = sizeof header.ipv6;
    __u8 protocol, flags;
    if (skb->protocol == bpf_htons(ETH_P_IP)) {
        if (bpf_skb_load_bytes_relative(skb, 0, &header, sizeof header.ip, BPF_HDR_START_NET))
            return false;
        *to = (struct address){0, MAPPED | bpf_ntohl(header.ip.daddr)};
        protocol = header.ip.protocol, size = 4 * header.ip.ihl;
    } else if (skb->protocol == bpf_htons(ETH_P_IPV6)) {
        if (bpf_skb_load_bytes_relative(skb, 0, &header, sizeof header.ipv6, BPF_HDR_START_NET))
            return false;
        *to = address_of(&header.ipv6.daddr);
        protocol = header.ipv6.nexthdr;
    } else {
        return false;
    }
    if (protocol != TCP)
        return protocol != ICMP && protocol != ICMPV6;
    return bpf_skb_load_bytes_relative(skb, size + TCP_FLAGS_AT, &flags, 1, BPF_HDR_START_NET) ||
           (flags & (SYN | ACK)) == SYN;
}

SEC("tc")
int inline_egress(struct __sk_buff *skb)
{
    const struct settings *settings = bpf_map_lookup_elem(&the_settings, &ONLY);
    struct address to;
    if (settings && invites_answer(skb, &to)) {
        __u16 *cell = peer_cell(settings, to), mark = bpf_ktime_get_coarse_ns() >> PEER_UNIT_BITS | 1;
        if (cell && *cell != mark)
            *cell = mark;
    }
    return TC_ACT_UNSPEC;
}
