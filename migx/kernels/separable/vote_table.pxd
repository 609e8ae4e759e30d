"""A hash table that sums weights by key. It is a sparse set: its memory needs no initialization."""

from libc.stdint cimport UINT64_MAX, uint64_t

from migx.kernels.runtime.tensor cimport allocate_from_arena

cdef enum:
    MIN_SLOT_BITS = 7  # so that the few keys of a small window rarely collide

cdef struct Vote:
    uint64_t key, slot
    double score

cdef struct VoteTable:
    uint64_t count
    int slot_bits
    uint64_t* slots  # an index into `votes`, valid only if that vote refers back to the slot
    Vote* votes


cdef inline void allocate_vote_table(VoteTable* table, char** arena, Py_ssize_t max_key_count) noexcept nogil:
    table.count, table.slot_bits = 0, MIN_SLOT_BITS
    while <Py_ssize_t>1 << table.slot_bits < 2 * max_key_count:
        table.slot_bits += 1
    table.slots = <uint64_t*>allocate_from_arena(arena, sizeof(uint64_t) << table.slot_bits)
    table.votes = <Vote*>allocate_from_arena(arena, max_key_count * sizeof(Vote))


cdef inline uint64_t compute_slot(const VoteTable* table, uint64_t key) noexcept nogil:
    """Multiply twice: after one multiplication, the multiples of some strides share their high bits."""
    key *= 0x9E3779B97F4A7C15ULL
    return (key ^ key >> 32) * 0x9E3779B97F4A7C15ULL >> (64 - table.slot_bits)


cdef inline void add_vote(VoteTable* table, uint64_t key, double weight) noexcept nogil:
    cdef uint64_t slot = compute_slot(table, key)
    while table.slots[slot] < table.count and table.votes[table.slots[slot]].slot == slot:
        if table.votes[table.slots[slot]].key == key:
            table.votes[table.slots[slot]].score += weight
            return
        slot = (slot + 1) & ((<uint64_t>1 << table.slot_bits) - 1)
    table.slots[slot], table.votes[table.count] = table.count, Vote(key, slot, weight)
    table.count += 1


cdef inline uint64_t select_winner(const VoteTable* table, double tolerance) noexcept nogil:
    """Return the lowest key whose score is within `tolerance` of the highest, which must be positive."""
    cdef uint64_t i, winner = UINT64_MAX
    cdef double max_score = 0
    for i in range(table.count):
        max_score = max(table.votes[i].score, max_score)
    for i in range(table.count):
        winner = min(winner, table.votes[i].key | -<uint64_t>(table.votes[i].score < max_score - tolerance))
    return winner
