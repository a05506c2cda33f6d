/* The memory of dropped SYNs. The workers map the same cells, so this must agree with `wire.hashing` and
   with `engine.tcp`'s `syn_cache`, `challenge` and `admission`, which explain it. */

#define WAYS 4
#define UNIT_BITS 24
#define TIMES 0xFFFFFF
#define LIFETIME (13 * SECOND / 2)
#define SOONEST_REPEAT (3 * SECOND / 4)
#define MAX_AMOUNT 60000

enum { TRIES = 0x07, ONE_EARLY = 0x08, EARLY = 0x38, CHALLENGED = 0x40, ANSWERED = 0x80 };

struct bucket {
    __u64 cells[WAYS];
};

struct entry {
    __u64 notes; /* 0 if nothing is remembered */
    __u64 seen_at;
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __type(key, __u32);
    __type(value, struct bucket);
} syn_cache SEC(".maps");

static __always_inline __u64 mix(__u64 state, __u64 value)
{
    state = (state ^ value) * 0x9E3779B97F4A7C15;
    state = (state ^ state >> 32) * 0x6A09E667F3BCC909;
    return state ^ state >> 29;
}

static __always_inline __u64 port_key(__u64 source_key, __u16 port)
{
    return mix(source_key, port | 1ULL << 32);
}

static __always_inline __u32 challenge_number(const struct settings *settings, __u64 source_key,
                                              __u32 sequence)
{
    __u64 hashed = mix(mix(source_key ^ settings->inner_secret, sequence), settings->outer_secret);
    return sequence - 1 - ((hashed >> 32) * MAX_AMOUNT >> 32);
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

static __always_inline struct entry look(const struct settings *settings, __u64 key, __u64 now)
{
    struct bucket *bucket = bucket_of(settings, key);
    for (int way = 0; bucket && way < WAYS; way++) {
        __u64 cell = bucket->cells[way];
        if (cell >> 32 == key >> 33) {
            __u64 seen_at = ((now >> UNIT_BITS) - age_of(cell, now)) << UNIT_BITS;
            return (struct entry){now - seen_at <= LIFETIME ? cell & 0xFF : 0, seen_at};
        }
    }
    return (struct entry){};
}

static __always_inline void note(const struct settings *settings, __u64 key, struct entry entry, __u64 now)
{
    struct bucket *bucket = bucket_of(settings, key);
    if (!bucket)
        return;
    __u64 *chosen = bucket->cells, greatest = 0;
    for (int way = 0; way < WAYS; way++) {
        __u64 cell = bucket->cells[way], age = cell ? age_of(cell, now) : TIMES;
        if (cell >> 32 == key >> 33)
            age = TIMES + 1;
        if (age > greatest)
            chosen = &bucket->cells[way], greatest = age;
    }
    *chosen = key >> 33 << 32 | (entry.seen_at >> UNIT_BITS & TIMES) << 8 | entry.notes;
}
