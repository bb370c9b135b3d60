// Cuts a DualKV layout into tiles and orders them, on the host. The time is that of sorting the tiles,
// plus one word per key for the backward pass (and one per tile and query block if deterministic).
#include "cuda/ops.cuh"
#include "dualkv.cuh"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <tuple>
#include <vector>

namespace gk::dualkv {
namespace {

constexpr int MAX_TOKENS = 1 << 30;     // leaves room to round token indices up in 32 bits
constexpr int MAX_PACKED_HEADS = 8;     // up to here a tile wastes at most 3 of its rows
constexpr int64_t L2_BYTES = 16 << 20;  // what K and V can count on keeping in L2
constexpr int SWEEPS_PER_PROCESSOR = 3; // enough for the short sweeps to even out the long ones
constexpr int MIN_SWEEP_STEPS = 16;     // below this, a sweep's loads and stores outweigh its products
constexpr int MAX_SWEEP_STEPS = 512;    // longer sweeps drift apart, and stop sharing queries in L2
constexpr size_t ARRAY_ALIGN = 256;

// Hands out aligned offsets into one allocation.
struct Offsets {
    size_t bytes = 0;
    template <typename V> void place(Array<V> &array, size_t count) {
        array.offset = bytes;
        bytes += ceil_div(count * sizeof(V), ARRAY_ALIGN) * ARRAY_ALIGN;
    }
};

// Collects a header and its arrays into the plan's data.
template <typename Header> class Writer {
    Offsets offsets_{ceil_div(sizeof(Header), ARRAY_ALIGN) * ARRAY_ALIGN};
    std::vector<std::tuple<size_t, const void *, size_t>> pieces_;

  public:
    template <typename V> void add(Array<const V> &array, const std::vector<V> &values) {
        offsets_.place(array, values.size());
        if (!values.empty()) pieces_.emplace_back(array.offset, values.data(), values.size() * sizeof(V));
    }

    void finish(gk_dualkv_plan *plan, const Header &header, size_t scratch_bytes) const {
        char *data = static_cast<char *>(calloc(offsets_.bytes, 1));
        if (data == nullptr) throw std::bad_alloc();
        memcpy(data, &header, sizeof header);
        for (auto [offset, from, bytes] : pieces_) memcpy(data + offset, from, bytes);
        *plan = {data, offsets_.bytes, scratch_bytes};
    }
};

int largest_divisor(int n, int64_t at_most) {
    int divisor = static_cast<int>(std::clamp<int64_t>(at_most, 1, n));
    while (n % divisor != 0) divisor--;
    return divisor;
}

bool is_general(const gk_dualkv_shape &shape) { return shape.window > 0 || !is_plain_size(shape.head_dim); }

// Cuts the tile's chain after the keys that its first query sees, copying the spans that are left.
void cut_chain(QueryTile &tile, std::vector<Span> &spans, int window, int step) {
    Span &own = tile.keys;
    own.begin = std::max(own.begin, tile.first + 1 - window);
    tile.steps = ceil_div(own.end - own.begin, step);
    int left = window - 1 - (tile.first - own.begin), next = own.next;
    own.next = left > 0 && next >= 0 ? static_cast<int>(spans.size()) : -1;
    while (left > 0 && next >= 0) {
        if (spans.size() > MAX_TOKENS) throw std::bad_alloc();
        Span span = spans[next];
        span.begin = std::max(span.begin, span.end - left);
        left -= span.end - span.begin, next = span.next;
        span.next = left > 0 && next >= 0 ? static_cast<int>(spans.size()) + 1 : -1;
        tile.steps += ceil_div(span.end - span.begin, step);
        spans.push_back(span);
    }
}

gk_status plan_forward(gk_context *ctx, gk_dualkv_plan *plan, const gk_dualkv_shape &shape) {
    ForwardPlan header = {};
    header.general = is_general(shape), header.window = shape.window;
    header.hopper = on_hopper(ctx) && !header.general;
    const int group = shape.q_heads / shape.kv_heads;
    const int keys = header.general ? general_tiles(shape.head_dim).step_keys : step_keys(header.hopper);
    header.packed_heads = largest_divisor(group, MAX_PACKED_HEADS);
    header.row_to_token = ceil_div(1 << 16, header.packed_heads);
    header.tile_tokens = general_tiles(shape.head_dim).rows / header.packed_heads;

    std::vector<Span> spans(shape.segment_count);
    std::vector<int> chain_steps(shape.segment_count);
    std::vector<QueryTile> tiles;
    for (int s = 0; s < shape.segment_count; s++) {
        const gk_segment &segment = shape.segments[s];
        Span span = {segment.start, segment.start + segment.length, segment.parent};
        if (segment.parent >= 0) {
            const Span &above = spans[segment.parent];
            if (above.end == span.begin) span.begin = above.begin;
            if (above.end == segment.start || above.begin == above.end) span.next = above.next;
        }
        int steps_above = span.next < 0 ? 0 : chain_steps[span.next];
        spans[s] = span;
        chain_steps[s] = steps_above + ceil_div(span.end - span.begin, keys);
        if (s < shape.lenders) continue;
        for (int first = segment.start; first < span.end; first += header.tile_tokens) {
            int end = std::min(first + header.tile_tokens, span.end);
            tiles.push_back({first, steps_above + ceil_div(end - span.begin, keys), {span.begin, end, span.next}});
            if (shape.window) cut_chain(tiles.back(), spans, shape.window, keys);
        }
    }
    std::stable_sort(tiles.begin(), tiles.end(), [](auto &a, auto &b) { return a.steps > b.steps; });

    int packs = shape.q_heads / header.packed_heads;
    if (tiles.size() * packs > MAX_TOKENS) return gk_fail(ctx, GK_UNSUPPORTED, "layout has too many tiles");
    int64_t head_bytes = int64_t{4} * std::max(shape.tokens, 1) * shape.head_dim;
    header.packs_together = largest_divisor(shape.kv_heads, L2_BYTES / head_bytes) * group / header.packed_heads;
    header.tile_count = static_cast<int>(tiles.size());
    header.item_count = header.tile_count * packs;

    Writer<ForwardPlan> writer;
    writer.add(header.tiles, tiles);
    writer.add(header.spans, spans);
    writer.finish(plan, header, header.hopper ? sizeof(uint32_t) : 0);
    return GK_OK;
}

// For each key tile in turn, the runs of query blocks that see any of its keys. Without a window there is one.
std::vector<Sweep> whole_sweeps(const gk_dualkv_shape &shape, int tile_keys, int queries) {
    std::vector<Sweep> runs, whole;
    const gk_segment *const last = shape.segments + shape.segment_count;
    for (const gk_segment *own = shape.segments; own < last; own++) {
        const int end = own->start + own->length;
        for (int key = own->start; key < end; key += tile_keys - key % tile_keys) {
            const int tile = key / tile_keys;
            auto add = [&](int first, int64_t past) {
                if (first < past)
                    runs.push_back({tile, 0, first / queries, ceil_div(static_cast<int>(past), queries), -1, 0});
            };
            if (!shape.window) add(key, own->subtree_end);
            const int last_key = std::min(end, (tile + 1) * tile_keys) - 1;
            const int64_t past = int64_t{own->position} + last_key - own->start + shape.window;
            for (const gk_segment *s = own; shape.window && s < last && s->start < own->subtree_end; s++)
                add(std::max(s->start, key), s->start + std::min<int64_t>(s->length, past - s->position));
        }
    }
    auto place = [](const Sweep &s) { return std::pair(s.key_tile, s.first_block); };
    if (shape.window) std::sort(runs.begin(), runs.end(), [&](auto &a, auto &b) { return place(a) < place(b); });
    for (const Sweep &run : runs) {
        if (whole.empty() || whole.back().key_tile != run.key_tile || whole.back().end_block < run.first_block)
            whole.push_back(run);
        whole.back().end_block = std::max(whole.back().end_block, run.end_block);
    }
    return whole;
}

// The most query blocks in one sweep.
int sweep_limit(const gk_context *ctx, const gk_dualkv_shape &shape, const std::vector<Sweep> &whole) {
    int64_t steps = 0;
    for (const Sweep &sweep : whole) steps += int64_t{sweep.end_block - sweep.first_block} * shape.q_heads;
    // Cutting for L2's sake stops where the slots would take half as much memory as dQ's sums.
    int64_t slots = std::max<int64_t>(1, static_cast<int64_t>(whole.size()) * shape.q_heads / 4);
    int64_t cached = std::max<int64_t>(MAX_SWEEP_STEPS, steps / slots);
    int64_t balanced = steps / (int64_t{SWEEPS_PER_PROCESSOR} * ctx->processors);
    int64_t limit = std::max<int64_t>(MIN_SWEEP_STEPS, std::min(cached, balanced));
    return static_cast<int>(ceil_div<int64_t>(limit, shape.q_heads / shape.kv_heads));
}

// Sweeps that end on the same block start there together and read the same queries, so they stay
// adjacent. Such families go longest first, which leaves the short ones to fill the chip at the end.
// Of two equal neighbours the earlier reaches their common blocks first, so it also gets the earlier turn.
void order_sweeps(std::vector<Sweep> &sweeps, int block_count) {
    std::vector<int64_t> blocks(block_count + 1), members(block_count + 1);
    for (const Sweep &sweep : sweeps) {
        blocks[sweep.end_block] += sweep.end_block - sweep.first_block;
        members[sweep.end_block]++;
    }
    for (int end = 0; end <= block_count; end++) blocks[end] /= std::max<int64_t>(members[end], 1);
    auto rank = [&](const Sweep &s) { return std::tuple(-blocks[s.end_block], s.end_block, s.kv_head, s.key_tile); };
    std::sort(sweeps.begin(), sweeps.end(), [&](auto &a, auto &b) { return rank(a) < rank(b); });
}

// Sweeps add to a block's dQ in their starting order. So one only ever waits for sweeps that have
// started, and the earliest unfinished one waits for none: there is no deadlock on any number of blocks.
// Every KV head has the same order, and shares the turns of head 0.
std::vector<uint32_t> assign_turns(std::vector<Sweep> &sweeps, int block_count, int tile_count) {
    std::vector<uint32_t> turns, added(block_count);
    std::vector<int> latest(tile_count);
    for (Sweep &sweep : sweeps) {
        if (sweep.kv_head == 0) {
            if (turns.size() > MAX_TOKENS) throw std::bad_alloc();
            latest[sweep.key_tile] = static_cast<int>(turns.size());
            for (int block = sweep.first_block; block < sweep.end_block; block++) turns.push_back(added[block]++);
        }
        sweep.turns = latest[sweep.key_tile]; // a family holds a tile once a head, and head 0 comes first
    }
    return turns;
}

gk_status plan_backward(gk_context *ctx, gk_dualkv_plan *plan, const gk_dualkv_shape &shape) {
    BackwardPlan header = {};
    header.general = is_general(shape), header.window = shape.window;
    header.hopper = on_hopper(ctx) && !header.general;
    header.deterministic = shape.deterministic;
    header.group = shape.q_heads / shape.kv_heads;
    const int queries = header.block_queries =
        header.general ? general_tiles(shape.head_dim).step_queries : step_queries(header.hopper, shape.head_dim);
    const int keys = header.general ? general_tiles(shape.head_dim).keys : TILE_KEYS,
              tile_count = ceil_div(shape.tokens, keys);
    const int width = header.general ? gk_head_slices(shape.head_dim) * GK_NARROW_HEAD : shape.head_dim;
    header.block_count = ceil_div(shape.tokens, queries);

    std::vector<uint32_t> reach(static_cast<size_t>(tile_count) * keys);
    std::vector<int32_t> positions(shape.window ? reach.size() : 0);
    for (int s = 0; s < shape.segment_count; s++) {
        const gk_segment &segment = shape.segments[s];
        for (int key = segment.start; key < segment.start + segment.length; key++) {
            reach[key] = segment.subtree_end - key;
            if (shape.window) positions[key] = segment.position + key - segment.start;
        }
    }

    const std::vector<Sweep> whole = whole_sweeps(shape, keys, queries);
    int limit = sweep_limit(ctx, shape, whole), partial_count = 0;
    std::vector<Sweep> sweeps;
    std::vector<Split> splits;
    for (auto begin = whole.begin(), past = begin; begin < whole.end(); begin = past) {
        const int tile = begin->key_tile;
        int parts = 0;
        for (; past < whole.end() && past->key_tile == tile; past++)
            parts += ceil_div(past->end_block - past->first_block, limit);
        for (int head = 0; head < shape.kv_heads; head++) {
            if (parts > 1) splits.push_back({tile, head, partial_count, parts});
            for (auto run = begin; run < past; run++) {
                for (int end = run->end_block; end > run->first_block; end -= limit)
                    sweeps.push_back({tile, head, std::max(end - limit, run->first_block), end,
                                      parts > 1 ? partial_count++ : -1, 0});
            }
        }
    }
    order_sweeps(sweeps, header.block_count);
    std::vector<uint32_t> turns;
    if (shape.deterministic) turns = assign_turns(sweeps, header.block_count, tile_count);
    header.sweep_count = static_cast<int>(sweeps.size());
    header.split_count = static_cast<int>(splits.size());

    Offsets scratch;
    size_t blocks = static_cast<size_t>(shape.q_heads) * header.block_count;
    scratch.place(header.ticket, 1);
    scratch.place(header.added, blocks);
    scratch.place(header.stats, blocks * 2 * queries);
    scratch.place(header.dq, blocks * queries * width);
    scratch.place(header.partials, static_cast<size_t>(partial_count) * 2 * keys * width);

    Writer<BackwardPlan> writer;
    writer.add(header.sweeps, sweeps);
    writer.add(header.splits, splits);
    writer.add(header.reach, reach);
    writer.add(header.positions, positions);
    writer.add(header.turns, turns);
    writer.finish(plan, header, scratch.bytes);
    return GK_OK;
}

} // namespace
} // namespace gk::dualkv

gk_status gk::dualkv_plan(gk_context *ctx, gk_dualkv_plan *plan, const gk_dualkv_shape *shape) {
    using namespace dualkv;
    if (shape->tokens > MAX_TOKENS) {
        return gk_fail(ctx, GK_UNSUPPORTED, "layout has %d tokens; a GPU takes %d", shape->tokens, MAX_TOKENS);
    }
    try {
        return shape->backward ? plan_backward(ctx, plan, *shape) : plan_forward(ctx, plan, *shape);
    } catch (const std::bad_alloc &) {
        return gk_fail(ctx, GK_NO_MEMORY, "no host memory for the attention plan of %d tokens", shape->tokens);
    }
}
