/* A frame, as XDP or tc shows it. Each program's `is_tc` is a constant, so it keeps only its own half. */

struct frame {
    void *context;
    bool is_tc;
};

enum verdict { PASS_ON, DISCARD, SEND_BACK };

#define XDP(frame) ((struct xdp_md *)(frame).context)
#define SKB(frame) ((struct __sk_buff *)(frame).context)
#define START(frame) ((void *)(long)((frame).is_tc ? SKB(frame)->data : XDP(frame)->data))
#define END_OF(frame) ((void *)(long)((frame).is_tc ? SKB(frame)->data_end : XDP(frame)->data_end))
#define FITS(header, frame) ((void *)((header) + 1) <= END_OF(frame))

/* A size that is already from 1 to `most`. Linux 6.1's verifier forgets a check if the compiler has put the
   value on the stack before it, so this one is out of the compiler's hands. */
static __always_inline __u64 bounded(__u64 size, __u64 most)
{
    asm volatile("if %0 <= %1 goto +1; %0 = %1; if %0 >= 1 goto +1; %0 = 1" : "+&r"(size) : "r"(most));
    return size;
}

/* These three return 0, or an error. */
static __always_inline long load_bytes(struct frame frame, __u32 at, void *to, __u64 size)
{
    return frame.is_tc ? bpf_skb_load_bytes(SKB(frame), at, to, size)
                       : bpf_xdp_load_bytes(XDP(frame), at, to, size);
}

static __always_inline long store_bytes(struct frame frame, __u32 at, void *from, __u64 size)
{
    return frame.is_tc ? bpf_skb_store_bytes(SKB(frame), at, from, size, 0)
                       : bpf_xdp_store_bytes(XDP(frame), at, from, size);
}

static __always_inline long cut_to(struct frame frame, __u32 size)
{
    if (!frame.is_tc)
        return bpf_xdp_adjust_tail(XDP(frame), size - bpf_xdp_get_buff_len(XDP(frame)));
    return size == SKB(frame)->len ? 0 : bpf_skb_change_tail(SKB(frame), size, 0);
}

/* IPsec hands a decrypted packet to tc again. Its request left encrypted, and so must any reply. */
static __always_inline bool was_encrypted(struct frame frame)
{
    struct bpf_xfrm_state state;
    return frame.is_tc && !bpf_skb_get_xfrm_state(SKB(frame), 0, &state, sizeof state, 0);
}
