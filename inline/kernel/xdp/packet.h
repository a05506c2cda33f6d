/* Reads a frame's headers, and turns it into a reply. */

#define VLAN_TAGS 2
#define MORE_FRAGMENTS 0x2000
#define FRAGMENT_OFFSET 0x1FFF
#define DONT_FRAGMENT 0x4000
#define HOP_LIMIT 64
#define ICMP_HEADER 8
#define TCP_FLAGS_AT 13
#define MAPPED 0xFFFF00000000ULL

enum { ICMP = 1, TCP = 6, UDP = 17, ICMPV6 = 58 };
enum { FIN = 0x01, SYN = 0x02, RST = 0x04, ACK = 0x10 };

/* As in `wire.address`: two halves in host order, with IPv4 under ::ffff:0:0/96. */
struct address {
    __u64 high, low;
};

struct packet {
    struct address source, destination;
    __u32 sequence;
    __u16 source_port, port; /* 0 in a later fragment; ICMP's type is its port */
    __u16 length;            /* of the IP datagram */
    __u16 ip_at;
    __u8 version, protocol, flags;
    bool is_fragment, is_later_fragment, is_error;
};

static __always_inline struct address address_of(const struct in6_addr *ip)
{
    const __u64 *halves = (const void *)ip;
    return (struct address){bpf_be64_to_cpu(halves[0]), bpf_be64_to_cpu(halves[1])};
}

/* Returns what follows the header, or NULL if that is not a plain one of the packet's version. */
static __always_inline void *read_ip(struct frame frame, void *header, struct packet *packet)
{
    struct iphdr *ip = header;
    struct ipv6hdr *ipv6 = header;
    if (packet->version == 4 && FITS(ip, frame) && ip->ihl == 5) {
        packet->protocol = ip->protocol;
        packet->length = bpf_ntohs(ip->tot_len);
        packet->source.low = MAPPED | bpf_ntohl(ip->saddr);
        packet->destination.low = MAPPED | bpf_ntohl(ip->daddr);
        packet->is_fragment = ip->frag_off & bpf_htons(MORE_FRAGMENTS | FRAGMENT_OFFSET);
        packet->is_later_fragment = ip->frag_off & bpf_htons(FRAGMENT_OFFSET);
        return ip + 1;
    }
    if (packet->version == 6 && FITS(ipv6, frame)) {
        packet->protocol = ipv6->nexthdr;
        packet->length = sizeof *ipv6 + bpf_ntohs(ipv6->payload_len);
        packet->source = address_of(&ipv6->saddr);
        packet->destination = address_of(&ipv6->daddr);
        return ipv6 + 1;
    }
    return NULL;
}

static __always_inline bool has_ports(const struct packet *packet)
{
    return packet->protocol == TCP || packet->protocol == UDP;
}

static __always_inline __u32 ip_size(const struct packet *packet)
{
    return packet->version == 4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr);
}

/* Only pings and errors, since the other types keep a link working. */
static __always_inline bool read_icmp(__u8 type, struct packet *packet)
{
    packet->port = type;
    if (packet->version == 4) {
        packet->is_error = type == 3 || type == 11 || type == 12;
        return packet->protocol == ICMP && (packet->is_error || type == 8);
    }
    packet->is_error = type >= 1 && type <= 4;
    return packet->protocol == ICMPV6 && (packet->is_error || type == 128);
}

/* False for what is left to the chains. */
static __always_inline bool read_packet(struct frame frame, struct packet *packet)
{
    struct ethhdr *ethernet = START(frame);
    if (!FITS(ethernet, frame))
        return false;
    __be16 *type = (__be16 *)(ethernet + 1) - 1;
    packet->ip_at = sizeof *ethernet;
    for (int tag = 0; tag < VLAN_TAGS && !frame.is_tc; tag++) {
        if (*type != bpf_htons(ETH_P_8021Q) && *type != bpf_htons(ETH_P_8021AD))
            break;
        type += 2;
        packet->ip_at += 4;
        if (!FITS(type, frame))
            return false;
    }
    packet->version = *type == bpf_htons(ETH_P_IP) ? 4 : *type == bpf_htons(ETH_P_IPV6) ? 6 : 0;

    struct udphdr *udp = read_ip(frame, type + 1, packet);
    struct tcphdr *tcp = (void *)udp;
    if (udp && packet->is_later_fragment)
        return packet->protocol == UDP;
    if (!udp || !FITS(udp, frame))
        return false;
    if (!has_ports(packet))
        return read_icmp(*(__u8 *)udp, packet);
    packet->source_port = bpf_ntohs(udp->source);
    packet->port = bpf_ntohs(udp->dest);
    if (packet->protocol == TCP && FITS(tcp, frame)) {
        packet->sequence = bpf_ntohl(tcp->seq);
        packet->flags = ((__u8 *)tcp)[TCP_FLAGS_AT];
        return true;
    }
    return packet->protocol == UDP;
}

static __always_inline __u32 sum_of(void *bytes, __u32 size, __u32 sum)
{
    return bpf_csum_diff(NULL, 0, bytes, size, sum);
}

static __always_inline __sum16 checksum_of(__u32 sum)
{
    sum = (sum & 0xFFFF) + (sum >> 16);
    return ~(sum + (sum >> 16));
}

/* Makes the frame a reply to its sender, with the same VLAN tags. The segment has `size` bytes, and zeros
   after them up to `room`. */
static __always_inline enum verdict send_back(struct frame frame, const struct packet *packet, void *segment,
                                              __u64 size, __u32 room, __sum16 *checksum)
{
    __u32 own_sum = sum_of(segment, room, 0), pseudo_sum = bpf_htons(packet->protocol + size);
    __u32 at = packet->ip_at;
    if (packet->version == 4) {
        struct iphdr ip = {
            .version = 4,
            .ihl = 5,
            .tot_len = bpf_htons(sizeof ip + size),
            .frag_off = bpf_htons(DONT_FRAGMENT),
            .ttl = HOP_LIMIT,
            .protocol = packet->protocol,
            .saddr = bpf_htonl(packet->destination.low),
            .daddr = bpf_htonl(packet->source.low),
        };
        ip.check = checksum_of(sum_of(&ip, sizeof ip, 0));
        pseudo_sum = sum_of(&ip.saddr, 2 * sizeof ip.saddr, pseudo_sum);
        store_bytes(frame, at, &ip, sizeof ip);
        at += sizeof ip;
    } else {
        struct ipv6hdr ip = {
            .version = 6,
            .payload_len = bpf_htons(size),
            .nexthdr = packet->protocol,
            .hop_limit = HOP_LIMIT,
        };
        load_bytes(frame, at + offsetof(struct ipv6hdr, daddr), &ip.saddr, sizeof ip.saddr);
        load_bytes(frame, at + offsetof(struct ipv6hdr, saddr), &ip.daddr, sizeof ip.daddr);
        pseudo_sum = sum_of(&ip.saddr, 2 * sizeof ip.saddr, pseudo_sum);
        store_bytes(frame, at, &ip, sizeof ip);
        at += sizeof ip;
    }
    *checksum = frame.is_tc ? 0xFFFF : checksum_of(sum_of(&pseudo_sum, sizeof pseudo_sum, own_sum));
    if (packet->protocol == UDP && !*checksum)
        *checksum = 0xFFFF;

    struct ethhdr *ethernet = START(frame);
    if (!FITS(ethernet, frame))
        return DISCARD;
    struct ethhdr came = *ethernet;
    __builtin_memcpy(ethernet->h_dest, came.h_source, ETH_ALEN);
    __builtin_memcpy(ethernet->h_source, came.h_dest, ETH_ALEN);
    if (store_bytes(frame, at, segment, bounded(size, room)) || cut_to(frame, at + size))
        return DISCARD;
    /* A packet from a virtual machine leaves its segment's sum to the card, and only this helper knows. */
    if (frame.is_tc) {
        __u64 never_zero = packet->protocol == UDP ? BPF_F_MARK_MANGLED_0 : 0;
        at += (void *)checksum - segment;
        bpf_l4_csum_replace(SKB(frame), at, 0, own_sum, never_zero);
        bpf_l4_csum_replace(SKB(frame), at, 0, pseudo_sum, never_zero | BPF_F_PSEUDO_HDR);
    }
    return SEND_BACK;
}
