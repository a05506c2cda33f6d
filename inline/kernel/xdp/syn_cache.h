/* The memory of dropped SYNs. The workers map the same cells, so this must agree with `wire.hashing` and
   with `engine.tcp`'s `syn_cache`, `challenge` and `admission`, which explain it. */

#define CELLS 8
#define UNIT_BITS 24
#define TIMES 0xFFFFFF
#define LIFETIME (13 * SECOND / 2)
#define SOONEST_REPEAT (3 * SECOND / 4)
#define NEAREST (1ULL << 20)
#define FARTHEST (1ULL << 30)
#define MAX_COUNT 7
#define MARK 1

enum { CHALLENGED = 0x40, ANSWERED = 0x80 };

struct bucket {
    __u64 cells[CELLS];
};

struct dropped_syn {
    __u64 tries; /* 0 if it is not remembered */
    __u64 tried_at, early_repeats, flags;
};

MAP(syn_cache, ARRAY, BPF_F_MMAPABLE, __u32, struct bucket);

static __always_inline __u64 mix(__u64 state, __u64 value)
{
    state = (state ^ value) * 0x9E3779B97F4A7C15;
    state = (state ^ state >> 32) * 0x6A09E667F3BCC909;
    return state ^ state >> 29;
}

static __always_inline __u64 key_of(const struct settings *settings, struct address address)
{
    return mix(mix(settings->seed, address.high), address.low);
}

static __always_inline __u64 port_key(__u64 source_key, __u16 port)
{
    return mix(source_key, port | 1ULL << 32);
}

static __always_inline __u32 distance(const struct settings *settings, __u64 source_key)
{
    __u64 hashed = mix(mix(source_key, settings->inner_secret), settings->outer_secret);
    return NEAREST + ((hashed >> 32) * (FARTHEST - NEAREST) >> 32);
}

static __always_inline struct bucket *bucket_of(const struct settings *settings, __u64 key)
{
    __u32 index = key & (settings->buckets - 1);
    return bpf_map_lookup_elem(&syn_cache, &index);
}

static __always_inline __u64 age_of(__u64 cell, __u64 now)
{
    return ((now >> UNIT_BITS) - (cell >> 8)) & TIMES;
}

static __always_inline __u64 find(const struct settings *settings, __u64 key, __u64 now)
{
    struct bucket *bucket = bucket_of(settings, key);
    for (int at = 0; bucket && at < CELLS; at++) {
        __u64 cell = bucket->cells[at];
        if (cell >> 32 == key >> 33)
            return age_of(cell, now) << UNIT_BITS <= LIFETIME ? cell : 0;
    }
    return 0;
}

static __always_inline void store(const struct settings *settings, __u64 key, __u64 low_byte, __u64 when,
                                  __u64 now)
{
    struct bucket *bucket = bucket_of(settings, key);
    if (!bucket)
        return;
    __u64 *chosen = bucket->cells, greatest = 0;
    for (int at = 0; at < CELLS; at++) {
        __u64 cell = bucket->cells[at], age = cell ? age_of(cell, now) : TIMES;
        if (cell >> 32 == key >> 33)
            age = TIMES + 1;
        if (age > greatest)
            chosen = &bucket->cells[at], greatest = age;
    }
    *chosen = key >> 33 << 32 | (when >> UNIT_BITS & TIMES) << 8 | low_byte;
}

static __always_inline struct dropped_syn recall(const struct settings *settings, __u64 key, __u64 now)
{
    __u64 cell = find(settings, key, now), tried_at = ((now >> UNIT_BITS) - age_of(cell, now)) << UNIT_BITS;
    return (struct dropped_syn){cell & MAX_COUNT, tried_at, cell >> 3 & MAX_COUNT,
                                cell & (CHALLENGED | ANSWERED)};
}

/* A challenged SYN is also kept by its number and IP version alone. */
static __always_inline void keep(const struct settings *settings, __u64 source_key, __u8 version,
                                 __u32 sequence, struct dropped_syn syn, __u64 now)
{
    __u64 low_byte = syn.flags | syn.early_repeats << 3 | syn.tries;
    store(settings, mix(source_key, sequence), low_byte, syn.tried_at, now);
    if (syn.flags & CHALLENGED)
        store(settings, mix(settings->seed ^ version, sequence), low_byte, syn.tried_at, now);
}
